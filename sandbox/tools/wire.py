"""The forms in which providers send tool calls, and expect schemas and answers."""

import json
import logging
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sandbox.models import JsonObject, Media, Result, Status, ToolCall

APIS = ("chat", "responses", "anthropic")
PDF = "application/pdf"
CUT_OFF = "{"  # stands for arguments that a reply ended in, so that the gate refuses them
# The values of `finish_reason` with which a server gives a reply up, though the model has not.
GIVEN_UP = (
    *("abort", "aborted", "error", "function_call_filter"),
    *("insufficient_system_resource", "repetition"),
)

_READABLE = ("image/png", "image/jpeg", "image/gif", "image/webp", PDF)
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
    return [call for whole in listed for call in _calls_in(whole)]


def tool_messages(calls: Sequence[ToolCall], results: Sequence[Result]) -> list[JsonObject]:
    """One answer for each call, in the form of the API that it came from.

    Chat Completions takes pictures only from the user, so there one such message follows.
    """
    pairs = list(zip(calls, results, strict=True))
    parts: list[JsonObject] = []
    for number, (call, result) in enumerate(pairs, 1):
        if result.media and _api_of(call) == "chat" and (media := readable_media(result)):
            label = f"Result {number} above came with the following. It is not from the user."
            parts += _with_text("chat", label, media)
    answers = [tool_message(*pair) for pair in pairs]
    return [*answers, {"role": "user", "content": parts}] if parts else answers


def tool_message(call: ToolCall, result: Result) -> JsonObject:
    api, call_id = _api_of(call), call.provider_id or ""
    if api == "chat":
        return {"role": "tool", "tool_call_id": call_id, "content": result.content}
    media = readable_media(result)
    content = _with_text(api, result.content, media) if media else result.content
    if api == "anthropic":
        block = {"type": "tool_result", "tool_use_id": call_id, "content": content}
        if result.status is Status.OK:
            return {**block, "is_error": False}
        return {**block, "content": content or "The call failed.", "is_error": True}  # never empty
    kind = "custom_tool_call_output" if isinstance(call, _CustomCall) else "function_call_output"
    return {"type": kind, "call_id": call_id, "output": content}


def readable_media(result: Result) -> list[Media]:
    """The kinds that every provider takes. Of any other, the model reads only the text's line."""
    return [media for media in result.media if media.mime in _READABLE and media.data]


def data_url(media: Media) -> str:
    return f"data:{media.mime};base64,{media.to_json()['data']}"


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


def schemas_for(api: str, schemas: list[JsonObject]) -> list[JsonObject]:
    """Turn tool schemas from the Chat Completions form into that of `api`."""
    if api not in APIS:
        raise ValueError(f"api is {', '.join(APIS[:-1])} or {APIS[-1]}, not {api!r}.")
    if api != "anthropic":
        return schemas if api == "chat" else responses_schemas(schemas)
    return [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in (schema["function"] for schema in schemas)
    ]


def responses_schemas(schemas: Iterable[JsonObject]) -> list[JsonObject]:
    # Strict mode would make the model send every optional argument.
    return [{"type": "function", "strict": False, **schema["function"]} for schema in schemas]


def bare_reason(finish_reason: object) -> str:
    """Gemini adds the cause, as in "content_filter: RECITATION"."""
    return str(finish_reason or "").partition(":")[0]


def is_cut_short(finish_reason: object) -> bool:
    """In the words of OpenAI, of Anthropic or of another server."""
    reasons = ("length", "content_filter", "max_tokens", "model_context_window_exceeded", "refusal")
    return bare_reason(finish_reason) in (*reasons, *GIVEN_UP)


def _api_of(call: ToolCall) -> str:
    return "anthropic" if isinstance(call, _ToolUse) else call.api


def _with_text(api: str, text: str, media: list[Media]) -> list[JsonObject]:
    words = {"type": "input_text" if api == "responses" else "text", "text": text}
    return [words] * bool(text.strip()) + [_media_part(api, each) for each in media]


def _media_part(api: str, media: Media) -> JsonObject:
    if api == "anthropic":
        source = {"type": "base64", "media_type": media.mime, "data": media.to_json()["data"]}
        return {"type": "document" if media.mime == PDF else "image", "source": source}
    url = data_url(media)
    if media.mime == PDF:
        file = {"filename": "result.pdf", "file_data": url}
        return {"type": "file", "file": file} if api == "chat" else {"type": "input_file", **file}
    if api == "chat":
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "input_image", "image_url": url}


def _calls_in(whole: object) -> list[ToolCall]:
    """A reply that was cut short may end in a call that only looks whole."""
    parts = _parts(whole)
    calls = [call for item in parts if (call := _read(item))]
    if calls and parts[0] is not whole:
        choices = _field(whole, "choices")
        holder = choices[0] if isinstance(choices, list) and choices else whole
        ending = _field(holder, "response_metadata") or holder  # LangChain keeps it apart
        if is_cut_short(_field(ending, "finish_reason") or _field(ending, "stop_reason")):
            calls[-1] = replace(calls[-1], arguments=CUT_OFF)
    return calls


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
