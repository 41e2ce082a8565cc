"""Says what is wrong with a schema, or with arguments that miss it. `jsonschema` finds out.

That package is slow to import, so this module is loaded only when there is something to check.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import jsonschema_rs
from jsonschema import Draft202012Validator, FormatChecker, SchemaError, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from sandbox.models import Json, JsonObject
from sandbox.tools.arguments import Location, field_name
from sandbox.tools.structure import Structure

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
# The library's own messages quote the value, which may be sensitive.
_EXPECTED = {
    "type": "a value of type {}",
    "const": "{}",
    "pattern": "text that matches {}",
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "more than {}",
    "exclusiveMaximum": "less than {}",
    "multipleOf": "a multiple of {}",
    "minLength": "at least {} characters",
    "maxLength": "at most {} characters",
    "minItems": "at least {} items",
    "maxItems": "at most {} items",
    "uniqueItems": "no item twice",
}
_NAME_ONLY_KEYS = ("required", "dependentRequired", "additionalProperties", "unevaluatedProperties")


def check_schema(schema: JsonObject) -> None:
    """Raises ValueError."""
    try:
        Draft202012Validator.check_schema(schema, format_checker=FormatChecker(()))
    except SchemaError as error:
        where = ".".join(map(str, error.absolute_path)) or "the top"
        raise ValueError(f"its schema is not valid at {where}: {error.message[:300]}") from None


def explain(structure: Structure, arguments: Json) -> str:
    shape, value, errors = structure.shape("#"), arguments, []
    at: Location = ()
    while not _is_small(value):
        whole = shape.of(value, fitting=False)
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            inner = (
                whole.item(step) if isinstance(step, int) else whole.members.get(step, whole.others)
            )
            if inner.given and not any(inner.verdicts(child)):
                shape, value, at = inner, child, (*at, step)
                break
        else:
            break
    else:
        with suppress(RecursionError, Unresolvable):
            errors = list(islice(errors_in(structure, shape.given[0], value), _SHOWN))
    return " ".join(f"{_expected(error, at, named=True)[:500]}." for error in errors) or (
        f"{field_name(at)}: this does not fit the schema. Check its type, its length, and which "
        "properties it must and may have."
    )


def errors_in(structure: Structure, pointer: str, value: Json) -> Iterator[ValidationError]:
    keywords: dict[str, Any] = {
        name: _quickly(name, structure.options) for name in ("pattern", "format", "multipleOf")
    }
    if any("patternProperties" in part for part in structure.parts.values()):
        # These would match the model's keys with `re`, which has no deadline.
        unsafe = ("patternProperties", "additionalProperties", "unevaluatedProperties")
        keywords |= dict.fromkeys(unsafe, lambda *_: ())
    plain = validators.extend(Draft202012Validator, keywords)  # type: ignore[no-untyped-call]
    validator = plain(structure.schema, registry=Registry())
    yield from validator.descend(
        value, structure.parts[pointer], resolver=structure.resolver_at(pointer)
    )


def _quickly(keyword: str, options: dict[str, Any]) -> Any:
    """Leaves a keyword to the quick validator, which has deadlines, all formats and decimals."""

    def check(_: object, wanted: Json, value: Json, __: object) -> Iterator[ValidationError]:
        if not jsonschema_rs.validator_for({keyword: wanted}, **options).is_valid(value):
            yield ValidationError(keyword)

    return check


def _is_small(value: Json) -> bool:
    level, size = [value], 0
    for _ in range(_SMALL_DEPTH + 1):
        containers = [held for held in level if isinstance(held, dict | list)]
        size += sum(map(len, containers))
        if size > _SMALL_SIZE:
            return False
        level = [v for c in containers for v in (c.values() if isinstance(c, dict) else c)]
    return not level


def _expected(error: Any, at: Location, *, named: bool) -> str:
    keyword, wanted = error.validator, error.validator_value
    if error.context:
        firsts = {inner.relative_schema_path[0]: inner for inner in reversed(error.context)}
        reasons = (_expected(e, at, named=bool(e.relative_path)) for _, e in sorted(firsts.items()))
        text = "; or ".join(reasons)
    elif keyword == "enum":
        text = f"expected one of {', '.join(map(repr, wanted))}"
    elif keyword == "format":
        text = f"expected a {wanted}" + (
            f", such as {_EXAMPLES[wanted]}" if wanted in _EXAMPLES else ""
        )
    elif keyword in _NAME_ONLY_KEYS:
        text = error.message
    elif keyword is None:
        text = "no value is allowed here"
    else:
        spelled = wanted if keyword == "pattern" else json.dumps(wanted, ensure_ascii=False)
        text = "expected " + _EXPECTED.get(keyword, f"a value that fits {keyword}: {{}}").format(
            spelled
        )
    where = (*at, *error.absolute_path)
    return f"{field_name(where)}: {text}" if named and where else text
