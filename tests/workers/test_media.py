import json

import pytest

from sandbox import Media
from sandbox.isolation.child.messages import GARBLED, read_reply

TOOLS = """
import os
from sandbox import Media

def draw(shape: str):
    picture = Media(bytes(range(256)) * 4000, "image/png")
    return {
        "alone": picture,
        "beside": ["A chart:", picture],
        "nested": {"pages": [{"scan": picture}]},
        "many": [Media(b"x", "image/png")] * 17,
        "huge": [Media(bytes(10_000_001), "video/mp4"), picture],
        "secret": [Media(b"key=" + os.environ["THE_KEY"].encode(), "text/plain"), picture],
    }[shape]
"""
PICTURE = Media(bytes(range(256)) * 4000, "image/png")
NAME = "[image/png, 1.024 MB]"


@pytest.fixture(params=["isolation: kernel", "isolation: process", "runs_in: host"])
def draw(request, make_executor, tmp_path, monkeypatch):
    monkeypatch.setenv("THE_KEY", "sk-0123456789abcdef")
    (tmp_path / "drawing.py").write_text(TOOLS)
    top, own = (request.param, "") if "isolation" in request.param else ("", request.param)
    entry = f"default: allow, after_untrusted: allow, secrets: [THE_KEY], {own}".rstrip(", ")
    run = make_executor(f"import: [drawing.py]\n{top}\ntools:\n  draw: {{{entry}}}").start()
    return lambda shape: run.call("draw", {"shape": shape})


def test_media_arrives_whole_and_is_named_where_it_stood(draw):
    values = {"alone": NAME, "beside": ["A chart:", NAME], "nested": {"pages": [{"scan": NAME}]}}
    for shape, value in values.items():
        result = draw(shape)
        assert (result.status, result.value, result.media) == ("ok", value, (PICTURE,))
        assert NAME in result.content


def test_media_past_a_limit_or_with_a_secret_is_left_out_with_a_reason(draw):
    for shape, count, reason in [
        ("many", 16, "16 pic"),
        ("huge", 1, "10 MB"),
        ("secret", 1, "secret"),
    ]:
        result = draw(shape)
        assert (result.status, len(result.media)) == ("ok", count)
        assert "left out" in result.content
        assert reason in result.content
    assert result.media == (PICTURE,)


@pytest.mark.parametrize(
    "media",
    [
        *(5, "text", {"a": 1}, [None], [{}], [{"data": "é", "mime": "a/b"}]),
        [{"data": "", "mime": "text/html\r\nSet-Cookie: a"}],
        [{"data": "", "mime": 5}],
    ],
)
def test_a_worker_cannot_send_malformed_media(media):
    reply = read_reply(json.dumps({"media": media}).encode())
    assert (reply.failed, reply.value, reply.media) == (True, GARBLED, ())


@pytest.mark.parametrize(("sensitive", "logged"), [("[]", 1), ("[shape]", 0)])
def test_a_repeat_gets_the_media_from_the_log_unless_it_may_show_something_sensitive(
    make_executor, tmp_path, sensitive, logged
):
    def draw(shape: str):
        return Media(shape.encode(), "image/svg+xml")

    entry = f"default: allow, runs_in: host, sensitive: {sensitive}"
    run = make_executor(f"tools: {{draw: {{{entry}}}}}", draw).start()
    first, again = (run.call("draw", {"shape": "circle"}, key="once") for _ in range(2))
    assert first.media == (Media(b"circle", "image/svg+xml"),)
    assert again.media == first.media[:logged]
