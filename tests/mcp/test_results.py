"""What a server returns is scrubbed and cut like the result of any tool."""

import base64
import json

import pytest

from sandbox import Media
from sandbox.isolation.child.messages import MOST_MEDIA, MOST_MEDIA_BYTES
from tests.mcp.helpers import records

TOKEN = "the-servers-token"
PIXEL = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(b"\x89PNG").decode()}


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture
def returning(unruly):
    run = unruly(limits={"output": "1kB"}).start()
    return lambda *content, **more: run.call("result", {"x": {"content": content, **more}})


def test_text_and_structure(returning):
    both = returning(text("one"), text("two"), structuredContent={"n": 2})
    assert (both.content, both.value) == ("one\ntwo", {"n": 2})
    alone = returning(structuredContent={"n": 2})
    assert (alone.content, alone.value) == ('{"n": 2}', {"n": 2})
    link = {"type": "resource_link", "name": "Notes", "uri": "file:///notes"}
    embedded = {"type": "resource", "resource": {"uri": "file:///a", "text": "inside"}}
    assert returning(link, embedded).value == "[link: Notes, file:///notes]\ninside"
    failed = returning(text("No such row."), PIXEL, isError=True, structuredContent={"n": 2})
    assert (failed.status, failed.value) == ("error", None)
    assert returning({"type": "unheard of"}).status == "error"


def test_both_forms_keep_to_the_output_limit(returning):
    long = returning(text("x" * 5_000), structuredContent={"text": "x" * 5_000})
    assert (long.status, long.limit, long.value) == ("ok", "output", "x" * 1_000)
    assert len(long.content) < 1_100
    shaped = returning(text("short"), structuredContent={"text": "x" * 5_000})
    assert (shaped.limit, shaped.value) == ("output", "short")
    assert "left out" in shaped.content


def test_media_pass_beside_the_text(returning):
    blob = {"type": "resource", "resource": {"uri": "a:b", "mimeType": "a/b", "blob": "AAAA"}}
    result = returning(text("Look:"), PIXEL, blob, structuredContent={"n": 1})
    assert result.content == "Look:\n[image/png, 4 bytes]\n[a/b, 3 bytes]"
    assert result.value == {"n": 1}
    assert result.media == (Media(b"\x89PNG", "image/png"), Media(bytes(3), "a/b"))
    assert len(returning(*[PIXEL] * 25).media) == MOST_MEDIA
    assert "not base64" in returning({**PIXEL, "data": "A"}).value
    assert returning({**PIXEL, "mimeType": 'a/b"'}).media[0].mime == "application/octet-stream"


@pytest.mark.slow
def test_media_have_a_limit_of_their_own(unruly):
    run = unruly().start()
    [image] = run.call("image", {"x": MOST_MEDIA_BYTES - 4}).media
    assert len(image.data) == MOST_MEDIA_BYTES
    over = run.call("image", {"x": MOST_MEDIA_BYTES})
    assert over.media == ()
    assert "left out, since a call may return" in over.content


def test_a_secret_comes_back_in_no_part(unruly, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    executor = unruly(secrets=["TOKEN"])
    run = executor.start()
    blob = {"type": "resource", "resource": {"uri": "a:$TOKEN", "mimeType": "a/$TOKEN", "blob": ""}}
    sent = {"content": [text("$TOKEN"), blob], "structuredContent": {"$TOKEN": ["$TOKEN"]}}
    result = run.call("result", {"x": sent})

    assert result.value == {"[secret TOKEN]": ["[secret TOKEN]"]}
    assert TOKEN not in repr(result) + json.dumps(records(executor, result))
    image = run.call("image", {"x": 1})
    assert (result.media, image.media) == ((), ())
    assert "left out, since it holds a secret" in image.content


def test_a_protocol_error_is_an_error_result_and_no_restart(unruly):
    run = unruly().start()
    result = run.call("fail")

    assert (result.status, result.content) == ("error", "Not today.")
    first = json.loads(run.call("who").content)[0]
    run.call("fail")
    assert json.loads(run.call("who").content)[0] == first
