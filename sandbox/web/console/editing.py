"""A request's arguments as form fields, and back."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from sandbox.approvals import ApprovalRequest
from sandbox.errors import InvalidArguments
from sandbox.models import Json, JsonObject
from sandbox.text import visible
from sandbox.tools.arguments import parse
from sandbox.web.console.rendering import as_json
from sandbox.web.problems import Problem

# Emoji and several scripts need these invisible characters, and a text box keeps them.
_JOINERS = re.compile("[\u200c\u200d]")
_UNUSUAL = re.compile(r"[^\n -~]")


@dataclass(frozen=True, slots=True)
class Field:
    key: str  # in the form; never the argument's name, which a model may have chosen
    name: str
    text: str
    is_json: bool
    is_line: bool  # text that had no line break
    is_typed: bool


def fields(request: ApprovalRequest, form: Mapping[str, str]) -> list[Field]:
    """With what has been typed into `form` so far, or else into an edit that was sent back."""
    found = _fields(request.arguments, form)
    if form or not request.returned:
        return found
    typed = request.returned.arguments
    return _fields(
        request.arguments,
        {
            each.key: _text(typed[each.name], each.is_json) if each.name in typed else ""
            for each in found
            if typed.get(each.name) != request.arguments[each.name]
        },
    )


def edited(arguments: JsonObject, form: Mapping[str, str]) -> JsonObject:
    changed = {}
    for field in _fields(arguments, form):
        if field.is_line and "\n" not in field.text.strip("\n"):
            changed[field.name] = field.text.strip("\n")  # as pasting often adds
        elif not field.is_json:
            changed[field.name] = field.text
        elif field.text.strip():
            changed[field.name] = _value(field)
    return changed


def _fields(arguments: JsonObject, form: Mapping[str, str]) -> list[Field]:
    found = []
    for position, (name, value) in enumerate(arguments.items()):
        key = f"argument{position}"
        # A text box would hide or change an invisible character, so such text is edited as JSON.
        plain = isinstance(value, str) and _is_plain(value)
        text = form[key] if key in form else _text(value, not plain)
        found.append(Field(key, name, text, not plain, plain and "\n" not in value, key in form))
    return found


def _is_plain(text: str) -> bool:
    text = _JOINERS.sub("", text)
    return visible(text) == text


def _text(value: Json, is_json: bool) -> str:
    """JSON has its invisible characters escaped, and no others."""
    if isinstance(value, str) and not is_json:
        return value
    text = as_json(value, indent=2)
    return _UNUSUAL.sub(lambda m: m[0] if _is_plain(m[0]) else json.dumps(m[0])[1:-1], text)


def _value(field: Field) -> Json:
    try:
        [value] = parse(f'{{"value": {field.text}}}').values()
    except InvalidArguments, ValueError:
        advice = 'must be one JSON value, such as 12, true, "text" or [1, 2].'
        raise Problem(422, f"`{field.name[:60]}` {advice}", field.name) from None
    return value
