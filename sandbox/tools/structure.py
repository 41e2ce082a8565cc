"""Finds the parts of a JSON Schema that apply to a value, and to what the value holds."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import quote

import jsonschema_rs
from pydantic_core import SchemaValidator

from sandbox.models import Json, JsonObject
from sandbox.tools import patterns

_ADMITS_MORE = ("additionalProperties", "unevaluatedProperties", "patternProperties")
_OPTIONS: dict[str, Any] = {
    "validate_formats": True,
    "offline": True,
    "keywords": {"pattern": patterns.Pattern},
    "pattern_options": jsonschema_rs.RegexOptions(),  # linear time, for patternProperties
}


def _as_pydantic_reads(kind: str, start: str) -> Callable[[str], bool]:
    """`start` keeps out other readings, such as a number of seconds, which rules would misread."""
    validator = SchemaValidator({"type": kind})
    return lambda text: bool(re.match(start, text)) and validator.isinstance_python(text)


# Where the schema comes from type hints, a time needs no zone and no seconds, as in Python.
_PYDANTICS_FORMATS = {
    "date-time": _as_pydantic_reads("datetime", r"\d{4}-"),
    "time": _as_pydantic_reads("time", r"\d\d:"),
    "duration": _as_pydantic_reads("timedelta", r"-?P"),
}


class Structure:
    """A schema, with its parts by JSON pointer. Raises ValueError if it cannot be compiled."""

    def __init__(self, schema: JsonObject, is_generated: bool = False) -> None:
        self.schema = schema
        self.options: dict[str, Any] = _OPTIONS | (
            {"formats": _PYDANTICS_FORMATS} if is_generated else {}
        )
        self.is_valid = jsonschema_rs.validator_for(schema, **self.options).is_valid
        self.parts = dict(_objects("#", schema))
        self.shape = lru_cache(1024)(lambda *pointers: Shape(self, pointers))

    def lacks(self, path: Sequence[str]) -> tuple[str, list[str]] | None:
        """The first step of a path that no value can have, and the names that it could be."""
        shapes = [self.shape("#")]
        for step in path:
            for shape in shapes:
                whole = shape.of({}, fitting=False)
                inner = [whole, *whole.items]
                shapes += [each for each in inner if each.parts and each not in shapes]
            members = [pair for shape in shapes for pair in shape.members.items()]
            if not members or any(shape.admits_more for shape in shapes):
                return None
            if not (shapes := [shape for name, shape in members if step in (name, "*")]):
                return step, list(dict(members))
        return None

    def fits(self, pointer: str, value: Json) -> bool:
        return self._validators[pointer].is_valid(value)

    def referenced(self, pointer: str) -> list[str]:
        """Where a part's `$ref` leads, which depends on each `$id` above it."""
        if not isinstance(reference := self.parts[pointer].get("$ref"), str):
            return []
        from referencing.exceptions import Unresolvable

        try:
            target = self.resolver_at(pointer).lookup(reference).contents
        except Unresolvable:  # a meta-schema, which the validators know by themselves
            return []
        return [self._pointers[id(target)]] if isinstance(target, dict) else []

    def resolver_at(self, pointer: str) -> Any:
        return self._resolver.lookup(f"#{quote(pointer[1:])}").resolver

    @cached_property
    def _resolver(self) -> Any:
        from referencing import Registry
        from referencing.jsonschema import DRAFT202012

        root = DRAFT202012.create_resource(self.schema)
        return Registry().resolver_with_root(root)  # an empty registry fetches nothing

    @cached_property
    def _pointers(self) -> dict[int, str]:
        return {id(part): pointer for pointer, part in self.parts.items()}

    @cached_property
    def _validators(self) -> jsonschema_rs.ValidatorMap:
        return jsonschema_rs.validator_map_for(self.schema, **self.options)


class Shape:
    """The parts that apply to one value: those `given`, and those of their `$ref` and `allOf`."""

    def __init__(self, structure: Structure, given: Iterable[str]) -> None:
        self._structure = structure
        self.given = [pointer for pointer in given if pointer in structure.parts]
        self.parts: dict[str, JsonObject] = {}
        waiting = list(self.given)
        for pointer in waiting:
            if pointer in structure.parts and pointer not in self.parts:
                self.parts[pointer] = structure.parts[pointer]
                waiting += [*structure.referenced(pointer), *self._listed(pointer, "allOf")]
        schemas = self.parts.values()
        self.admits_more = any(map(admits_more, schemas))
        self.wants_integer = any(map(_wants_integer, schemas))
        self.defaults = [schema["default"] for schema in schemas if "default" in schema]
        self._branches = [
            b for p in self.parts for k in ("anyOf", "oneOf") for b in self._listed(p, k)
        ]
        self._conditions = [pointer for pointer, schema in self.parts.items() if "if" in schema]
        self.has_branches = bool(self._branches or self._conditions)
        self._prefix = max((len(s.get("prefixItems", ())) for s in schemas), default=0)
        self.is_tuple = self._prefix > 0

    def of(self, value: Json, *, fitting: bool = True) -> Shape:
        """With the branches that `value` fits, or without `fitting`, with all of them."""
        if not self.has_branches:
            return self
        known, fits = self._structure.parts, self._structure.fits
        chosen = [b for b in self._branches if b in known and (not fitting or fits(b, value))]
        chosen += [f"{p}/{'then' if fits(f'{p}/if', value) else 'else'}" for p in self._conditions]
        more = [pointer for pointer in chosen if pointer in known and pointer not in self.parts]
        return (
            self._structure.shape(*self.parts, *more).of(value, fitting=fitting) if more else self
        )

    def verdicts(self, value: Json) -> Iterator[bool]:
        return (self._structure.fits(pointer, value) for pointer in self.given)

    @cached_property
    def admits_null(self) -> bool:
        return not self.given or any(self.verdicts(None))

    @cached_property
    def members(self) -> dict[str, Shape]:
        """For each name that an object of this shape declares."""
        names = {name: 0 for schema in self.parts.values() for name in schema.get("properties", {})}
        return {name: self._below(f"properties/{_escaped(name)}") for name in names}

    @cached_property
    def others(self) -> Shape:
        return self._below("additionalProperties")

    def item(self, index: int) -> Shape:
        return self.items[min(index, self._prefix)]

    @cached_property
    def items(self) -> list[Shape]:
        def step(schema: JsonObject, index: int) -> str:
            return f"prefixItems/{index}" if index < len(schema.get("prefixItems", ())) else "items"

        return [
            self._structure.shape(*(f"{p}/{step(s, index)}" for p, s in self.parts.items()))
            for index in range(self._prefix + 1)
        ]

    def _below(self, path: str) -> Shape:
        return self._structure.shape(*(f"{pointer}/{path}" for pointer in self.parts))

    def _listed(self, pointer: str, keyword: str) -> list[str]:
        return [
            f"{pointer}/{keyword}/{i}" for i in range(len(self.parts[pointer].get(keyword, ())))
        ]


def admits_more(schema: JsonObject) -> bool:
    """Whether the schema itself says that it takes names beyond its `properties`."""
    return any(schema.get(keyword, False) is not False for keyword in _ADMITS_MORE)


def _wants_integer(schema: JsonObject) -> bool:
    types = schema.get("type", ())
    return bool(types == "integer" or ("integer" in types and "number" not in types))


def _objects(pointer: str, value: Json) -> Iterator[tuple[str, JsonObject]]:
    if isinstance(value, dict):
        yield pointer, value
    if isinstance(value, dict | list):
        for step, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _objects(f"{pointer}/{_escaped(str(step))}", child)


def _escaped(name: str) -> str:
    return name.replace("~", "~0").replace("/", "~1")
