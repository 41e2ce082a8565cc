"""Turns a server's result, which is hostile, into an outcome like any other tool's."""

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from sandbox.isolation.backend import Ending
from sandbox.isolation.child.messages import ToolReply
from sandbox.models import Json, JsonObject, Outcome, Status
from sandbox.text import size

MOST_MEDIA = 5_000_000  # bytes of images, audio and files in one result
MOST_ATTACHED = 20
# With any of those, a result's value is {MEDIA: [MCP content blocks], STRUCTURED: ...}.
MEDIA, STRUCTURED = "mcp_media", "mcp_structured"

_MEDIA_TYPE = re.compile(r"[\w.+-]{1,60}/[\w.+-]{1,100}", re.ASCII)
_NO_STRUCTURE = "\n[The structured form of this result was over its limit, and is left out.]"

Interpret = Callable[[Ending], Outcome]


@dataclass(slots=True)
class Answered(Ending):
    result: JsonObject | None = None  # in the protocol's form
    note: str = ""  # for the model, after the result


def read_result(ending: Ending, interpret: Interpret, scrub: Callable[[str], str]) -> Outcome:
    """Text and structured content each pass `interpret`, as the replies of a worker do."""
    if not isinstance(ending, Answered) or ending.result is None:
        return interpret(ending)
    failed = bool(ending.result.get("isError"))

    def as_reply(value: Json) -> Outcome:
        return interpret(replace(ending, reply=ToolReply(value, failed=failed)))

    blocks = _Blocks(scrub)
    text = "\n".join(map(blocks.read, ending.result["content"]))
    structured = ending.result.get("structuredContent")
    outcome = as_reply(structured if structured is not None and not text else text)
    if structured is not None and not failed:
        shaped = as_reply(structured) if text else outcome
        structured = shaped.value if shaped.status is Status.OK and not shaped.limit else None
        if structured is not None:
            outcome = replace(outcome, value=structured)
        elif text and not outcome.limit:
            outcome = replace(outcome, content=outcome.content + _NO_STRUCTURE, limit="output")
    outcome = replace(outcome, content=outcome.content + ending.note)
    if outcome.status is not Status.OK:
        return outcome
    if blocks.media or (isinstance(structured, dict) and MEDIA in structured):
        outcome = replace(outcome, value={MEDIA: blocks.media, STRUCTURED: structured})
    return replace(outcome, limit="output") if blocks.is_cut else outcome


class _Blocks:
    def __init__(self, scrub: Callable[[str], str]) -> None:
        self.media: list[JsonObject] = []
        self.is_cut = False
        self._scrub = scrub
        self._room = MOST_MEDIA

    def read(self, block: JsonObject) -> str:
        """The block's text, or a line that stands for it."""
        kind, body = block["type"], block.get("resource", block)
        if kind == "resource_link":
            return f"[link: {body['name']}, {body['uri']}]"
        if "text" in body:
            return str(body["text"])
        media_type = body.get("mimeType", "").partition(";")[0]
        if not _MEDIA_TYPE.fullmatch(media_type) or self._scrub(media_type) != media_type:
            media_type = "application/octet-stream"
        try:
            raw = base64.b64decode(body.get("data", body.get("blob")))
        except ValueError:
            return f"[{kind}, left out: it is not base64]"
        label = f"{kind}: {media_type}, {size(len(raw))}"
        if len(raw) > self._room or len(self.media) >= MOST_ATTACHED:
            self.is_cut = True
            limit = f"{size(MOST_MEDIA)} in {MOST_ATTACHED} parts"
            return f"[{label}, left out: a result may hold {limit}]"
        if self._scrub(inside := raw.decode(errors="replace")) != inside:
            return f"[{label}, left out: it holds a secret]"
        self._room -= len(raw)
        data = base64.b64encode(raw).decode()
        if kind == "resource":
            uri = self._scrub(body["uri"]).replace("\0", "")[:2_000]
            resource = {"uri": uri, "mimeType": media_type, "blob": data}
            self.media.append({"type": kind, "resource": resource})
        else:
            self.media.append({"type": kind, "mimeType": media_type, "data": data})
        return f"[{label}]"
