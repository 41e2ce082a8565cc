"""Makes a model's reply fit to be sent back, so that one bad reply cannot end a conversation."""

import json
import re
import secrets
from dataclasses import replace

from sandbox.errors import InvalidArguments
from sandbox.models import Json, JsonObject, ToolCall
from sandbox.tools.arguments import parse
from sandbox.tools.wire import CUT_OFF, read_tool_calls


def sendable(value: Json) -> Json:
    """A copy without lone surrogates and NaN, which the SDK cannot encode."""
    text = json.dumps(value, ensure_ascii=False)
    whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return json.loads(whole, parse_constant=lambda _: None)


def without_nulls(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}


def text_of(content: Json) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content or ())


def tidy_call(
    item: JsonObject, body: JsonObject, id_field: str, used_ids: set[str], *, cut_off: bool
) -> ToolCall:
    """Return the call for the gate, and mend `item` for the history.

    `body` is the part of `item` that holds the name and arguments. `cut_off` says that the
    reply ended in this call.
    """
    call_id = sendable(item.get(id_field))
    if not call_id or not isinstance(call_id, str) or call_id in used_ids:
        call_id = secrets.token_hex(5)[:9]  # the only length that Mistral's templates accept
    item[id_field] = call_id
    used_ids.add(call_id)

    arguments = body.get("arguments", "")
    if not isinstance(arguments, str):  # as text, it can be stored whatever it holds
        body["arguments"] = json.dumps(arguments, ensure_ascii=False)
    (call,) = read_tool_calls([item])
    whole = _if_whole(call.arguments)
    if cut_off and whole:  # it only looks whole: empty, a placeholder, or closed by the server
        call, whole = replace(call, arguments=CUT_OFF), None
    body["name"] = re.sub(r"[^\w-]", "_", call.name[:64], flags=re.ASCII) or "_"
    body["arguments"] = whole or "{}"  # servers refuse a history that holds broken arguments
    return call


def _if_whole(raw: object) -> str | None:
    try:
        parsed = parse(raw)
    except InvalidArguments:
        return None
    return raw if parsed and isinstance(raw, str) else json.dumps(parsed, ensure_ascii=False)
