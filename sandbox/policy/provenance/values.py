"""Walks JSON values: all their leaves, or those in named fields."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sandbox.models import Json, JsonObject
from sandbox.output import CUT

MAX_VALUE = 4096  # characters: nothing longer is a destination or link that someone vouched for


@dataclass(frozen=True, slots=True)
class Source:
    """The event that a value came from."""

    position: int
    asked_with: frozenset[str] = frozenset()  # the words in the arguments of its call


def leaves(value: Json, *, with_keys: bool = False) -> Iterator[str]:
    """Every text and number, as text. Empty text, null and booleans name nothing."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            if value:
                yield value
        elif isinstance(value, dict):
            waiting += reversed([*value, *value.values()] if with_keys else value.values())
        elif isinstance(value, list | tuple):
            waiting += reversed(value)
        elif value is not None and not isinstance(value, bool):
            yield str(int(value) if isinstance(value, float) and value.is_integer() else value)


def split(value: Json, fields: Sequence[str]) -> tuple[list[Json], list[Json]]:
    """The parts of `value` in the named fields, and the rest.

    A field is a key, or `outer.inner`. It applies to each item of a list, and `*` is any key.
    """
    if "*" in fields:
        return [value], []
    if not fields or not isinstance(value, dict | list):
        return [], [value]
    named: list[Json] = []
    rest: list[Json] = []
    steps = [field.partition(".") for field in fields]
    for key, item in value.items() if isinstance(value, dict) else ((None, v) for v in value):
        deeper = [inner or "*" for outer, _, inner in steps if outer in (key, "*")]
        inside, outside = split(item, fields if key is None else deeper)
        named += inside
        rest += [key, *outside]
    return named, rest


def declared_fields(schema: JsonObject, argument: str) -> set[str]:
    """The keys that a tool's schema names inside one argument."""
    found: set[str] = set()
    parts = [schema.get("properties", {}).get(argument), *map(schema.get, ("$defs", "definitions"))]
    while parts:
        part = parts.pop()
        if isinstance(part, dict):
            if isinstance(fields := part.get("properties"), dict):
                found.update(fields)
            parts += part.values()
        elif isinstance(part, list):
            parts += part
    return found


def structured(result: Json) -> Json:
    """Many tools return their records as JSON text."""
    if isinstance(result, str) and result.lstrip().startswith(("{", "[")):
        try:
            return json.loads(result)
        except ValueError, RecursionError:
            pass
    return result


def between_cuts(text: str) -> list[str]:
    """The pieces of a cut text, less the word at each cut: bob@example.co may have been .com."""
    pieces = text.split(CUT)
    for index in range(1, len(pieces)):
        pieces[index - 1] = _without_first_word(pieces[index - 1][::-1])[::-1]
        pieces[index] = _without_first_word(pieces[index])
    return pieces


def _without_first_word(text: str) -> str:
    return re.sub(r'\A[^\s\0"]+', "", text)
