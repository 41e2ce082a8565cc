"""Walks JSON values: all their leaves, or those in named fields."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sandbox.calls import Json


@dataclass(frozen=True, slots=True)
class Source:
    """The event that a value came from."""

    position: int
    asked_with: frozenset[str] = frozenset()  # the words in the arguments of its call


def leaves(value: Json, *, with_keys: bool = False) -> Iterator[str]:
    """Every text and number, as text. Empty text, null and booleans name nothing."""
    if isinstance(value, dict):
        value = [*value, *value.values()] if with_keys else list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, with_keys=with_keys)
    elif isinstance(value, float) and value.is_integer():
        yield str(int(value))
    elif value is not None and value != "" and not isinstance(value, bool):
        yield str(value)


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


def structured(result: Json) -> Json:
    """Many tools return their records as JSON text."""
    if isinstance(result, str) and result.lstrip().startswith(("{", "[")):
        try:
            return json.loads(result)
        except (ValueError, RecursionError):
            pass
    return result
