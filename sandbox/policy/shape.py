"""Checks a policy against schema.json, which editors use too, and words what is wrong."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import jsonschema_rs

from sandbox.models import JsonObject
from sandbox.policy.document import Document, Where
from sandbox.text import did_you_mean

SCHEMA_FILE = Path(__file__).with_name("schema.json")

_TYPES = {
    "array": "a list",
    "boolean": "true or false",
    "integer": "a whole number",
    "null": "empty",
    "number": "a number",
    "object": "a mapping of keys to values",
    "string": "text",
}


@cache
def _schema() -> JsonObject:
    return dict(json.loads(SCHEMA_FILE.read_bytes()))


@cache
def _validator() -> Any:
    return jsonschema_rs.Draft202012Validator(_schema())


def check_shape(document: Document) -> None:
    errors = list(_validator().iter_errors(document.data))
    # A misspelt key is also a missing one, and the spelling is the better hint.
    unknown = [error for error in errors if error.kind.name == "additionalProperties"]
    if problems := [_describe(error) for error in unknown or errors]:
        raise document.error(*min(problems, key=lambda problem: document.line(problem[0])))


def _describe(error: Any) -> tuple[Where, str]:
    where: Where = tuple(error.instance_path)
    name = next((repr(key) for key in reversed(where) if isinstance(key, str)), "the policy")
    if where and isinstance(where[-1], int):
        name = f"each entry of {name}"
    rule = _schema()
    for key in error.schema_path[:-1]:
        rule = rule[key]
    match error.kind.name:
        case "additionalProperties":
            key = error.kind.unexpected[0]
            return (*where, key), _unknown_key(key, rule)
        case "required" if error.kind.property == "version":
            return where, "'version' is missing. Start the file with `version: 1`."
        case "required":
            return where, f"{name} needs the key {error.kind.property!r}."
        case "enum":
            choices = [str(choice) for choice in rule["enum"]]
            hint = did_you_mean(str(error.instance).lower(), choices)
            hint = " Remove the quotes." if error.instance in choices else hint
            return where, f"{name} must be {' or '.join(choices)}.{hint}"
        case "type":
            return where, f"{name} must be {_expected(rule, error.instance)}"
        case "pattern" | "propertyNames":
            # The value is not shown: it may be a secret, written where its name belongs.
            example = rule.get("examples", ["API_TOKEN"])[0]
            return where, f"{name} must have a form such as {example}."
    return where, f"{name}: {error.message}."


def _unknown_key(key: str, rule: JsonObject) -> str:
    definitions = _schema()["$defs"]
    if rule is definitions["serverTool"] and key in definitions["server"]["properties"]:
        return f"a server's tools share its grants. Move {key!r} up to the server."
    known = rule["properties"]
    hint = did_you_mean(key.lower(), known) or f" The keys here are {', '.join(known)}."
    return f"unknown key {key!r}.{hint}"


def _expected(rule: JsonObject, value: object) -> str:
    types = rule["type"] if isinstance(rule["type"], list) else [rule["type"]]
    expected = " or ".join(_TYPES[name] for name in types)
    if value is None:
        return f"{expected}, but is empty. Fill it in or remove it."
    if "examples" in rule:
        return f"{expected}, such as {rule['examples'][0]}."
    if "array" in types:
        return f"{expected}. Put it in [brackets], or start each entry with '- '."
    return f"{expected}. Put it in single quotes." if "string" in types else f"{expected}."
