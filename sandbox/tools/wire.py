"""The forms in which providers send tool calls, and expect schemas and answers."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from sandbox.models import JsonObject, Result, ToolCall

CUT_OFF = "{"  # stands for arguments that a reply ended in, so that the gate refuses them
# The values of `finish_reason` with which a server gives a reply up, though the model has not.
GIVEN_UP = (
    *("abort", "aborted", "error", "function_call_filter"),
    *("insufficient_system_resource", "repetition"),
)

_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)


class _CustomCall(ToolCall):
    """A free-text call of the Responses API, whose answer has a type of its own."""

    __slots__ = ()


def read_tool_calls(items: object) -> list[ToolCall]:
    """Read `message.tool_calls` or `response.output`, as SDK objects or dicts. Never raises.

    Output items that are not calls, such as reasoning, are passed over. A call that cannot be
    read still counts, with no name, so that the gate refuses it and the model gets an answer.
    """
    if items is None:
        return []
    listed = items if isinstance(items, list | tuple) else [items]
    return [call for item in listed if (call := _read(item)) is not None]


def tool_message(call: ToolCall, result: Result) -> JsonObject:
    """The answer to `call`, in the form of the API that it came from."""
    call_id = call.provider_id or ""
    if call.api == "chat":
        return {"role": "tool", "tool_call_id": call_id, "content": result.content}
    kind = "custom_tool_call_output" if isinstance(call, _CustomCall) else "function_call_output"
    return {"type": kind, "call_id": call_id, "output": result.content}


def responses_schemas(schemas: Iterable[JsonObject]) -> list[JsonObject]:
    """Turn tool schemas from the Chat Completions form into that of the Responses API."""
    # Strict mode would make the model send every optional argument.
    return [{"type": "function", "strict": False, **schema["function"]} for schema in schemas]


def bare_reason(finish_reason: object) -> str:
    """Gemini adds the cause, as in "content_filter: RECITATION"."""
    return str(finish_reason or "").partition(":")[0]


def is_cut_short(finish_reason: object) -> bool:
    return bare_reason(finish_reason) in ("length", "content_filter", *GIVEN_UP)


def _read(item: object) -> ToolCall | None:
    kind = _field(item, "type")
    if kind in ("function_call", "custom_tool_call"):
        form = ToolCall if kind == "function_call" else _CustomCall
        is_whole = _field(item, "status") != "incomplete"
        arguments = _arguments(item) if is_whole else CUT_OFF
        return form(_name(item), arguments, _text(item, "call_id"), "responses")
    body = _field(item, "function") or _field(item, "custom")
    if body is None and kind not in (None, "", "function", "custom"):
        return None
    return ToolCall(_name(body), _arguments(body), _text(item, "id"))


def _field(item: object, name: str) -> Any:
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def _text(item: object, name: str) -> str | None:
    value = _field(item, name)
    return value if isinstance(value, str) else None


def _name(body: object) -> str:
    return _text(body, "name") or ""


def _arguments(body: object) -> object:
    """Take off one wrapping that has only one reading. What is inside is never repaired."""
    raw = _field(body, "arguments")
    if raw is None:
        raw = _field(body, "input")
    if not isinstance(raw, str) or raw.startswith("{"):
        return raw
    text = raw.strip()
    if text == "null":
        return None
    if fenced := _FENCED.fullmatch(text):
        return fenced[1]
    if text.startswith('"'):  # encoded twice
        with suppress(ValueError):
            return json.loads(text)
    return raw
