"""Says where arguments miss their schema, and what would fit."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import jsonschema_rs

from sandbox.models import Json
from sandbox.tools.arguments import Location, field_name
from sandbox.tools.structure import Part, Structure, items, members

_SHOWN = 5
# The library lists every way in which every branch fails, which for a recursive union doubles
# with each level. So it is asked only about a small piece of the arguments.
_SMALL_DEPTH, _SMALL_SIZE = 4, 2_000
_EXAMPLES = {
    "date": "2030-01-31",
    "date-time": "2030-01-31T09:30:00+01:00",
    "time": "09:30:00+01:00",
    "duration": "PT1H30M",
}


def explain(structure: Structure, arguments: Json) -> str:
    parts, value = [structure.root], arguments
    at: Location = ()
    while not _is_small(value):
        applying = structure.applying(parts, value, fitting=False)
        for step, child, candidates in _children(applying, value):
            if candidates and not any(
                structure.validator(p).is_valid(child) for p, _ in candidates
            ):
                parts, value, at = candidates, child, (*at, step)
                break
        else:
            advice = "Check its type, its length, and which properties it must and may have"
            return f"{field_name(at)}: this does not fit the schema. {advice}."
    errors = islice(structure.validator(parts[0][0]).iter_errors(value), _SHOWN)
    return " ".join(f"{_expected(error, at, named=True)[:500]}." for error in errors)


def _children(parts: list[Part], value: Json) -> Iterator[tuple[str | int, Json, list[Part]]]:
    if isinstance(value, list):
        yield from ((index, item, items(parts, index)) for index, item in enumerate(value))
    else:
        declared, others = members(parts)
        yield from ((name, item, declared.get(name, others)) for name, item in value.items())


def _is_small(value: Json) -> bool:
    level, size = [value], 0
    for _ in range(_SMALL_DEPTH + 1):
        containers = [held for held in level if isinstance(held, dict | list)]
        size += sum(map(len, containers))
        if size > _SMALL_SIZE:
            return False
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    return not level


def _expected(error: jsonschema_rs.ValidationError, at: Location, *, named: bool) -> str:
    """The library's message, but where that leaves out what would fit."""
    kind: Any = error.kind
    if kind.name == "enum":
        text = f"expected one of {', '.join(map(repr, kind.options))}"
    elif kind.name == "format" and kind.format in _EXAMPLES:
        text = f"expected a {kind.format}, such as {_EXAMPLES[kind.format]}"
    elif kind.name in ("anyOf", "oneOf") and all(getattr(kind, "context", None) or [None]):
        text = "; or ".join(
            _expected(first, at, named=first.instance_path != error.instance_path)
            for first, *_ in kind.context
        )
    else:
        text = str(error.message).encode(errors="replace").decode()
    where = (*at, *error.instance_path)
    return f"{field_name(where)}: {text}" if named and where else text
