"""Turns a server's result, which is hostile, into an outcome like any other tool's."""

import base64
from collections.abc import Callable
from dataclasses import dataclass, replace

from sandbox.isolation.backend import Ending
from sandbox.isolation.child.messages import ToolReply, admit
from sandbox.models import JsonObject, Media, Outcome, Status

_NO_STRUCTURE = "\n[The structured form of this result was over its limit, and is left out.]"


@dataclass(slots=True)
class Answered(Ending):
    result: JsonObject | None = None  # in the protocol's form


def read_result(ending: Ending, interpret: Callable[[Ending], Outcome]) -> Outcome:
    """Text and structured content each pass `interpret`, as the replies of a worker do."""
    if not isinstance(ending, Answered) or ending.result is None:
        return interpret(ending)
    failed, structured = bool(ending.result.get("isError")), ending.result.get("structuredContent")
    media: list[Media] = []
    text = "\n".join(_read_block(block, media) for block in ending.result["content"])
    value = structured if structured is not None and not text else text
    outcome = interpret(replace(ending, reply=ToolReply(value, failed=failed, media=media)))
    if structured is None or failed or not text:
        return outcome
    shaped = interpret(Ending(ToolReply(structured)))
    if shaped.status is Status.OK and not shaped.limit:
        return replace(outcome, value=shaped.value)
    if outcome.limit:
        return outcome
    return replace(outcome, content=outcome.content + _NO_STRUCTURE, limit="output")


def _read_block(block: JsonObject, media: list[Media]) -> str:
    """The block's text, or a line that stands for what it adds to `media`."""
    body = block.get("resource", block)
    if block["type"] == "resource_link":
        return f"[link: {body['name']}, {body['uri']}]"
    if "text" in body:
        return str(body["text"])
    try:
        data = base64.b64decode(body.get("data", body.get("blob")))
    except ValueError:
        return f"[{block['type']}: left out, since it is not base64]"
    try:
        return admit(Media(data, body.get("mimeType", "").partition(";")[0].strip()), media)
    except ValueError:
        return admit(Media(data, "application/octet-stream"), media)
