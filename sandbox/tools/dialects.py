"""JSON Schema as people write it, and as providers take it. In between it is draft 2020-12."""

import re
from collections.abc import Iterator
from copy import deepcopy

from sandbox.models import Json, JsonObject
from sandbox.tools.structure import Structure

_HOLD_SCHEMAS = """
    items prefixItems contains additionalProperties propertyNames
    allOf anyOf oneOf not if then else unevaluatedItems unevaluatedProperties
""".split()
_HOLD_NAMED_SCHEMAS = "properties patternProperties dependentSchemas $defs definitions".split()
_REFUSED_AT_THE_TOP = ("allOf", "anyOf", "oneOf", "not", "enum")
_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    "list": "array",
    "tuple": "array",
}


def modernised(schema: JsonObject) -> JsonObject:
    """A copy in which the habits of older drafts, of OpenAPI and of Python are translated."""
    schema = deepcopy(schema)
    for part in subschemas(schema):
        for keyword in [k for k, v in part.items() if v is None and k not in ("default", "const")]:
            del part[keyword]
        for translate in (_references, _types, _ranges, _requirements):
            translate(part)
    return schema


def _references(part: JsonObject) -> None:
    part.pop("$schema", None)
    if (name := str(part.get("$id", part.get("id")))).startswith("#"):
        part.pop("$id", None)
        if re.fullmatch(r"#[A-Za-z_][\w.-]*", name, re.ASCII):
            part["$anchor"] = name[1:]
    if isinstance(reference := part.pop("$recursiveRef", part.get("$ref")), str):
        part["$ref"] = re.sub(r"/items/(?=\d)", "/prefixItems/", reference)
    if isinstance(part.get("$recursiveAnchor"), bool):
        del part["$recursiveAnchor"]


def _types(part: JsonObject) -> None:
    given = part.get("type", [])
    names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]
    names = [_TYPES.get(name, name) for name in names]
    if "any" in names or not names:
        part.pop("type", None)
    else:
        names = list(dict.fromkeys(names + ["null"] * (part.get("nullable") is True)))
        part["type"] = names if isinstance(given, list) or names[1:] else names[0]
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part.pop("items") or [{}]
        if "additionalItems" in part:
            part["items"] = part.pop("additionalItems")


def _ranges(part: JsonObject) -> None:
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(part.get(flag), bool) and part.pop(flag) and bound in part:
            part[flag] = part.pop(bound)


def _requirements(part: JsonObject) -> None:
    if isinstance(part.get("required"), bool):  # the object above has read it
        del part["required"]
    members = part["properties"].items() if isinstance(part.get("properties"), dict) else ()
    flagged = [name for name, m in members if isinstance(m, dict) and m.get("required") is True]
    if isinstance(listed := part.get("required", []), list) and listed + flagged:
        part["required"] = list(dict.fromkeys(map(str, listed + flagged)))
    if isinstance(part.get("dependencies"), dict):
        for name, needs in part.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            part[keyword] = {**part.get(keyword, {}), name: needs}


def for_providers(structure: Structure) -> JsonObject:
    """A copy for the model to read. It may admit more than the schema, which is what is checked."""
    schema = {"type": "object", "properties": {}, **structure.schema}
    if any(keyword in schema for keyword in (*_REFUSED_AT_THE_TOP, "$ref")):
        schema = {key: value for key, value in schema.items() if key not in _REFUSED_AT_THE_TOP}
        certain = structure.shape("#")
        declared = certain.of({}, fitting=False).members.items()
        schema["properties"] = {
            name: _either([structure.parts[pointer] for pointer in shape.given])
            for name, shape in declared
        }
        required = {name: 0 for part in certain.parts.values() for name in part.get("required", ())}
        schema["required"] = list(required)
        schema.pop("$ref", None)
    schema = deepcopy(schema)
    for part in subschemas(schema):
        # OpenAI refuses an array without `items`, which is how a tuple is written.
        if "array" in part.get("type", ()) and not isinstance(part.get("items"), dict):
            members = part.get("prefixItems", [])
            is_closed = part.get("items") is False or part.get("maxItems") == len(members)
            part["items"] = _either(members) if is_closed else {}
    return schema


def subschemas(schema: Json) -> Iterator[JsonObject]:
    """The schema and all below it. The caller may change each as it is given."""
    if isinstance(schema, list):
        for member in schema:
            yield from subschemas(member)
    elif isinstance(schema, dict):
        yield schema
        for keyword, held in list(schema.items()):
            if keyword in _HOLD_SCHEMAS:
                yield from subschemas(held)
            elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(held, dict):
                yield from subschemas(list(held.values()))


def _either(schemas: list[Json]) -> Json:
    distinct = deepcopy([each for at, each in enumerate(schemas) if each not in schemas[:at]])
    return {"anyOf": distinct} if len(distinct) > 1 else next(iter(distinct), {})
