"""A request's arguments as form fields, and back."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from sandbox.errors import InvalidArguments
from sandbox.models import Json, JsonObject
from sandbox.text import visible
from sandbox.tools.arguments import parse
from sandbox.web.console.rendering import as_json
from sandbox.web.problems import Problem


@dataclass(frozen=True, slots=True)
class Field:
    key: str  # in the form; never the argument's name, which a model may have chosen
    name: str
    text: str
    is_json: bool


def fields(arguments: JsonObject, form: Mapping[str, str]) -> list[Field]:
    """With what has been typed into `form` so far."""
    found = []
    for position, (name, value) in enumerate(arguments.items()):
        key = f"argument{position}"
        # A text box would hide or change an invisible character, so such text is edited as JSON.
        plain = isinstance(value, str) and visible(value) == value
        found.append(Field(key, name, form.get(key, value if plain else _json(value)), not plain))
    return found


def edited(arguments: JsonObject, form: Mapping[str, str]) -> JsonObject:
    changed = {}
    for field in fields(arguments, form):
        if not field.is_json:
            changed[field.name] = field.text
        elif field.text.strip():
            changed[field.name] = _value(field)
    return changed


def _json(value: Json) -> str:
    text = as_json(value, indent=2)
    return text if visible(text) == text else json.dumps(value, indent=2)


def _value(field: Field) -> Json:
    try:
        [value] = parse(f'{{"value": {field.text}}}').values()
    except (InvalidArguments, ValueError):
        raise Problem(
            422, f'`{field.name[:60]}` must be one JSON value, such as 12, true, "text" or [1, 2].'
        ) from None
    return value
