"""The forms in which providers send tool calls, and expect schemas and answers."""

import json
import logging
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from sandbox.models import JsonObject, Result, Status, ToolCall

CUT_OFF = "{"  # stands for arguments that a reply ended in, so that the gate refuses them
# The values of `finish_reason` with which a server gives a reply up, though the model has not.
GIVEN_UP = (
    *("abort", "aborted", "error", "function_call_filter"),
    *("insufficient_system_resource", "repetition"),
)

_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)
_CALL_FIELDS = "name toolName tool_name args arguments input parameters".split()
# These have such fields too, but the provider runs them, or they are answers.
_NOT_OURS = (
    *("mcp_call", "mcp_approval_request", "tool_search_call", "function_call_output"),
    *("server_tool_use", "mcp_tool_use", "server_tool_call"),
)

log = logging.getLogger("sandbox")


class _CustomCall(ToolCall):
    """A free-text call of the Responses API, whose answer has a type of its own."""

    __slots__ = ()


class _ToolUse(ToolCall):
    """A call in Anthropic's Messages API."""

    __slots__ = ()


def read_tool_calls(items: object) -> list[ToolCall]:
    """Read a reply's calls, or the whole message, as SDK objects or dicts. Never raises.

    Items that are not calls, such as reasoning, are passed over. A call that cannot be read still
    counts, with no name, so that the gate refuses it and the model gets an answer.
    """
    if items is None:
        return []
    listed = items if isinstance(items, list | tuple | Iterator) else [items]
    return [call for whole in listed for item in _parts(whole) if (call := _read(item))]


def tool_message(call: ToolCall, result: Result) -> JsonObject:
    """The answer to `call`, in the form of the API that it came from."""
    call_id = call.provider_id or ""
    if isinstance(call, _ToolUse):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": result.content}
        return {**block, "is_error": result.status is not Status.OK}
    if call.api == "chat":
        return {"role": "tool", "tool_call_id": call_id, "content": result.content}
    kind = "custom_tool_call_output" if isinstance(call, _CustomCall) else "function_call_output"
    return {"type": kind, "call_id": call_id, "output": result.content}


def shown_names(names: Collection[str]) -> dict[str, str]:
    """What the model calls each tool. Providers take no dots, and at most 64 characters."""
    plain = {name: name.replace(".", "_") for name in names}
    counts = Counter(plain.values())
    return {
        name: shown
        if len(shown) <= 64 and (shown == name or counts[shown] == 1)
        else f"{shown[:55]}_{zlib.crc32(name.encode()):08x}"
        for name, shown in plain.items()
    }


def responses_schemas(schemas: Iterable[JsonObject]) -> list[JsonObject]:
    """Turn tool schemas from the Chat Completions form into that of the Responses API."""
    # Strict mode would make the model send every optional argument.
    return [{"type": "function", "strict": False, **schema["function"]} for schema in schemas]


def bare_reason(finish_reason: object) -> str:
    """Gemini adds the cause, as in "content_filter: RECITATION"."""
    return str(finish_reason or "").partition(":")[0]


def is_cut_short(finish_reason: object) -> bool:
    return bare_reason(finish_reason) in ("length", "content_filter", *GIVEN_UP)


def _parts(item: object) -> list[object]:
    """What may be calls in a whole response or message. Anything else stands for itself."""
    if isinstance(output := _field(item, "output"), list) and not _field(item, "type"):
        return output
    if isinstance(choices := _field(item, "choices"), list) and choices:
        item = _field(choices[0], "message")
    if _field(item, "role") != "assistant" and _field(item, "type") not in ("message", "ai"):
        return [item]
    # LangChain keeps the calls that did not parse apart, and repeats all in `content`.
    for names in (("tool_calls", "invalid_tool_calls"), ("content",)):
        lists = [found for name in names if isinstance(found := _field(item, name), list)]
        if parts := [part for found in lists for part in found if not isinstance(part, str)]:
            return parts
    return []


def _read(item: object) -> ToolCall | None:
    kind = _field(item, "type")
    if kind in ("function_call", "custom_tool_call"):
        form = ToolCall if kind == "function_call" else _CustomCall
        is_whole = _field(item, "status") != "incomplete"
        arguments = _arguments(item) if is_whole else CUT_OFF
        return form(_name(item), arguments, _text(item, "call_id"), "responses")
    if body := _field(item, "function") or _field(item, "custom"):
        return ToolCall(_name(body), _arguments(body), _text(item, "id"))
    if kind == "tool_use":
        return _ToolUse(_name(item), _field(item, "input"), _text(item, "id"))
    if kind in (None, "tool_call", "invalid_tool_call") and _field(item, "args") is not None:
        return ToolCall(_name(item), _field(item, "args"), _text(item, "id"))  # LangChain's
    has_call_fields = any(_field(item, name) is not None for name in _CALL_FIELDS)
    if kind in _NOT_OURS or not (has_call_fields or kind in (None, "", "function", "custom")):
        return None
    log.warning("A tool call is in no form that is known here, so it is refused.")
    return ToolCall("", None, _text(item, "id") or _text(item, "call_id"))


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
