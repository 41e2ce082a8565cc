"""Step 2 of the gate: check arguments against a JSON Schema, and fill in its defaults."""

import copy
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from sandbox.calls import Json, JsonObject
from sandbox.errors import InvalidArguments
from sandbox.text import did_you_mean
from sandbox.tools import patterns
from sandbox.tools.arguments import Location, field_name

_SHOWN_ERRORS = 5
_ADMITS_MORE = ("additionalProperties", "unevaluatedProperties", "patternProperties")
_COMBINES = frozenset(("$ref", "allOf", "anyOf", "oneOf", "if"))
_OPTIONS: dict[str, Any] = {
    "offline": True,
    "validate_formats": True,
    "mask": "the value",
    "keywords": {"pattern": patterns.Pattern},
    "pattern_options": jsonschema_rs.RegexOptions(),  # linear time, for patternProperties
}

Part = tuple[str, JsonObject]  # a subschema, after its JSON pointer


class Validator:
    """Raises ValueError for a schema that is not valid."""

    def __init__(self, schema: JsonObject, defaults: JsonObject) -> None:
        self._schema = schema
        self._defaults = defaults
        self._whole = jsonschema_rs.validator_for(schema, **_OPTIONS)

    def validate(self, arguments: JsonObject) -> JsonObject:
        patterns.clock.reset()
        problems = [] if self._whole.is_valid(arguments) else self._problems(arguments)
        if not problems:
            arguments = self._complete(arguments, [("#", self._schema)], ())
        # Checked apart, since a pattern that gave up would count as a pass under `not`.
        if patterns.clock.overrun:
            problems = [f"A value took too long to match {patterns.clock.overrun}. Shorten it."]
        if problems:
            raise InvalidArguments(" ".join(problems))
        for name, default in self._defaults.items():
            if name not in arguments:
                arguments[name] = copy.deepcopy(default)
        return arguments

    def _problems(self, arguments: JsonObject) -> list[str]:
        errors = islice(self._whole.iter_errors(arguments), _SHOWN_ERRORS)
        problems = [
            f"{field_name(error.instance_path)}: " * bool(error.instance_path)
            + f"{_expected(error)[:400]}."
            for error in errors
        ]
        return problems or ["The arguments do not fit the schema."]

    def _complete(self, value: Json, parts: list[Part], at: Location) -> Json:
        """Fill in defaults and refuse undeclared names, at every depth."""
        if not parts or not isinstance(value, dict | list | float):
            return value
        parts = [found for part in parts for found in self._applying(part, value, set())]
        if isinstance(value, dict):
            return self._complete_object(value, parts, at)
        if isinstance(value, list):
            return [self._complete(v, _items(parts, i), (*at, i)) for i, v in enumerate(value)]
        # JSON Schema takes 3.0 for an integer, which `range` would not.
        whole = any(_wants_integer(schema) for _, schema in parts)
        if whole and abs(value) > 2**53:
            raise InvalidArguments(f"{field_name(at)}: write the integer in full, within 64 bits.")
        return int(value) if whole else value

    def _complete_object(self, value: JsonObject, parts: list[Part], at: Location) -> JsonObject:
        declared: dict[str, list[Part]] = {}
        for pointer, schema in parts:
            for name, child in schema.get("properties", {}).items():
                step = name.replace("~", "~0").replace("/", "~1")
                found = declared.setdefault(name, [])
                found += _part(f"{pointer}/properties/{step}", child)
        # Below the top, an object that declares nothing is free-form.
        is_open = (at and not declared) or any(admits_more(schema) for _, schema in parts)
        extra = [
            part
            for pointer, schema in parts
            for part in _part(f"{pointer}/additionalProperties", schema.get("additionalProperties"))
        ]
        completed = {}
        for name, item in value.items():
            if name not in declared and not is_open:
                raise InvalidArguments(
                    f"{field_name((*at, name))} is not an argument of this tool."
                    f"{did_you_mean(name, declared)} It takes: {', '.join(declared) or 'nothing'}."
                )
            completed[name] = self._complete(item, declared.get(name, extra), (*at, name))
        for name, children in declared.items():
            if name not in completed:
                for default in self._default(children, (*at, name)):
                    completed[name] = default
        return completed

    def _default(self, parts: list[Part], at: Location) -> list[Json]:
        """The default in a list of one, or an empty list."""
        for _, schema in parts:
            if "default" in schema:
                return [self._complete(copy.deepcopy(schema["default"]), parts, at)]
        for _, schema in parts:
            for _, target in self._referenced(schema):
                if "default" in target:
                    return [copy.deepcopy(target["default"])]
        return []

    def _applying(self, part: Part, value: Json, seen: set[str]) -> Iterator[Part]:
        """`part`, and the subschemas that it applies to this same value."""
        pointer, schema = part
        if pointer in seen:
            return
        seen.add(pointer)
        yield part
        if _COMBINES.isdisjoint(schema):
            return
        found = self._referenced(schema)
        for keyword in ("allOf", "anyOf", "oneOf"):
            for index, branch in enumerate(schema.get(keyword, ())):
                where = f"{pointer}/{keyword}/{index}"
                if keyword == "allOf" or self._branches[where].is_valid(value):
                    found += _part(where, branch)
        if "if" in schema:
            keyword = "then" if self._branches[f"{pointer}/if"].is_valid(value) else "else"
            found += _part(f"{pointer}/{keyword}", schema.get(keyword))
        for child in found:
            yield from self._applying(child, value, seen)

    def _referenced(self, schema: JsonObject) -> list[Part]:
        pointer = unquote(schema.get("$ref", ""))
        if pointer != "#" and not pointer.startswith("#/"):
            return []
        target: Json = self._schema
        for step in pointer.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
        return _part(pointer, target)

    @cached_property
    def _branches(self) -> jsonschema_rs.ValidatorMap:
        options = {name: value for name, value in _OPTIONS.items() if name != "offline"}
        # Building the whole validator has already shown that nothing needs fetching.
        return jsonschema_rs.validator_map_for(self._schema, **options)


def admits_more(schema: JsonObject) -> bool:
    """Whether the schema itself says that it takes names beyond its `properties`."""
    return any(schema.get(keyword, False) is not False for keyword in _ADMITS_MORE)


def _part(pointer: str, schema: Json) -> list[Part]:
    return [(pointer, schema)] if isinstance(schema, dict) else []


def _items(parts: list[Part], index: int) -> list[Part]:
    found = []
    for pointer, schema in parts:
        if index < len(schema.get("prefixItems", ())):
            found += _part(f"{pointer}/prefixItems/{index}", schema["prefixItems"][index])
        else:
            found += _part(f"{pointer}/items", schema.get("items"))
    return found


def _wants_integer(schema: JsonObject) -> bool:
    types = schema.get("type", ())
    return bool(types == "integer" or ("integer" in types and "number" not in types))


def _expected(error: jsonschema_rs.ValidationError) -> str:
    """The library's message, but for unions and enums, where it leaves out what would fit."""
    kind: Any = error.kind
    if kind.name == "enum":
        return f"expected one of {', '.join(map(repr, kind.options))}"
    if kind.name in ("anyOf", "oneOf") and all(getattr(kind, "context", None) or [None]):
        firsts = (branch[0] for branch in kind.context)
        return "; or ".join(
            _expected(first)
            if first.instance_path == error.instance_path
            else f"{field_name(first.instance_path)}: {_expected(first)}"
            for first in firsts
        )
    return str(error.message).encode(errors="replace").decode()
