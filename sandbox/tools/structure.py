"""Finds the parts of a JSON Schema that speak of a value, and of what the value holds."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from sandbox.models import Json, JsonObject
from sandbox.tools import patterns

Part = tuple[str, JsonObject]  # a subschema, after its JSON pointer

_ADMITS_MORE = ("additionalProperties", "unevaluatedProperties", "patternProperties")
_COMBINES = frozenset(("$ref", "allOf", "anyOf", "oneOf", "if"))
_OPTIONS: dict[str, Any] = {
    "validate_formats": True,
    "mask": "the value",
    "keywords": {"pattern": patterns.Pattern},
    "pattern_options": jsonschema_rs.RegexOptions(),  # linear time, for patternProperties
}


class Structure:
    """Raises ValueError for a schema that is not valid."""

    def __init__(self, schema: JsonObject) -> None:
        self.root: Part = ("#", schema)
        self.whole = jsonschema_rs.validator_for(schema, offline=True, **_OPTIONS)

    def validator(self, pointer: str) -> jsonschema_rs.Validator:
        return self.whole if pointer == "#" else self._validators[pointer]

    def applying(self, parts: list[Part], value: Json, *, fitting: bool = True) -> list[Part]:
        """`parts`, and the subschemas that they apply to this same value.

        Of a union, that is the branches which the value fits; without `fitting`, all of them.
        """
        seen: set[str] = set()
        return [found for part in parts for found in self._expand(part, value, fitting, seen)]

    def referenced(self, schema: JsonObject) -> list[Part]:
        pointer = unquote(schema.get("$ref", ""))
        if pointer != "#" and not pointer.startswith("#/"):
            return []
        target: Json = self.root[1]
        for step in pointer.split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            target = target[int(key) if isinstance(target, list) else key]
        return _part(pointer, target)

    def _expand(self, part: Part, value: Json, fitting: bool, seen: set[str]) -> Iterator[Part]:
        pointer, schema = part
        if pointer in seen:
            return
        seen.add(pointer)
        yield part
        if _COMBINES.isdisjoint(schema):
            return
        found = self.referenced(schema)
        for keyword in ("allOf", "anyOf", "oneOf"):
            for index, branch in enumerate(schema.get(keyword, ())):
                where = f"{pointer}/{keyword}/{index}"
                if keyword == "allOf" or not fitting or self.validator(where).is_valid(value):
                    found += _part(where, branch)
        if "if" in schema:
            keyword = "then" if self.validator(f"{pointer}/if").is_valid(value) else "else"
            found += _part(f"{pointer}/{keyword}", schema.get(keyword))
        for child in found:
            yield from self._expand(child, value, fitting, seen)

    @cached_property
    def _validators(self) -> jsonschema_rs.ValidatorMap:
        # Building the whole validator has already shown that nothing needs fetching.
        return jsonschema_rs.validator_map_for(self.root[1], **_OPTIONS)


def admits_more(schema: JsonObject) -> bool:
    """Whether the schema itself says that it takes names beyond its `properties`."""
    return any(schema.get(keyword, False) is not False for keyword in _ADMITS_MORE)


def members(parts: list[Part]) -> tuple[dict[str, list[Part]], list[Part]]:
    """The parts for each name that an object's `parts` declare, and those for other names."""
    declared: dict[str, list[Part]] = {}
    others = []
    for pointer, schema in parts:
        for name, child in schema.get("properties", {}).items():
            step = name.replace("~", "~0").replace("/", "~1")
            declared.setdefault(name, []).extend(_part(f"{pointer}/properties/{step}", child))
        others += _part(f"{pointer}/additionalProperties", schema.get("additionalProperties"))
    return declared, others


def items(parts: list[Part], index: int) -> list[Part]:
    found = []
    for pointer, schema in parts:
        if index < len(schema.get("prefixItems", ())):
            found += _part(f"{pointer}/prefixItems/{index}", schema["prefixItems"][index])
        else:
            found += _part(f"{pointer}/items", schema.get("items"))
    return found


def _part(pointer: str, schema: Json) -> list[Part]:
    return [(pointer, schema)] if isinstance(schema, dict) else []
