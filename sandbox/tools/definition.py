"""Turns a `Tool` into what the gate needs, or says at start-up why it cannot."""

import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sandbox.errors import ToolError
from sandbox.models import JsonObject
from sandbox.tools.dialects import modernised
from sandbox.tools.entry import Entry
from sandbox.tools.signature import Signature
from sandbox.tools.tool import Tool
from sandbox.tools.validation import Validator


@dataclass(frozen=True)
class Definition:
    description: str
    schema: JsonObject
    validator: Validator
    entry: Entry


def define(tool: Tool[..., Any], leading: tuple[object, ...] = ()) -> Definition:
    """`leading` goes to the function's first parameters, which the model never sees."""
    try:
        return _define(tool, leading)
    except (ValueError, TypeError, NameError) as error:
        raise ToolError(f"Tool {tool.name!r}: {error}") from None


def validator_for(
    schema: JsonObject, defaults: JsonObject | None = None, *, is_generated: bool = False
) -> Validator:
    schema = modernised(schema)
    if schema.get("type", "object") != "object":
        raise ValueError('its schema must describe the arguments as one {"type": "object"}')
    if not is_generated:
        from sandbox.tools.explain import check_schema

        check_schema(schema)
    try:
        return Validator(schema, defaults or {}, is_generated)
    except ValueError as error:  # a pattern, or a reference that leads nowhere
        raise ValueError(f"its schema is not valid: {str(error).splitlines()[0]}") from None


def _define(tool: Tool[..., Any], leading: tuple[object, ...]) -> Definition:
    function = tool.function.function if isinstance(tool.function, Tool) else tool.function
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", tool.name):
        raise ValueError("a name is up to 64 letters, digits, '_' or '-'; set one with name=")
    if tool.unsupported:
        raise ValueError(
            f"its {tool.unsupported[0]} would not be applied. Say the same in the policy, with "
            "`ask` or a rule, and then take it off the tool."
        )
    entry = Entry(function)
    entry.leading = (tool.name,) if tool.dispatches else leading
    entry.preload = getattr(type(function), "preload", ()) if tool.source else ()
    signature = Signature(function, skip=len(entry.leading))

    summary, descriptions = ("", {}) if tool.takes_dict else _read_docstring(function)
    given = signature.schema(descriptions) if tool.schema is None else tool.schema
    schema = json.loads(json.dumps(given, allow_nan=False))
    if "parameters" in schema or "function" in schema:
        raise ValueError("pass the JSON Schema alone, or use Tool.from_openai for a definition")

    is_generated = tool.schema is None or tool.source is not None
    if tool.takes_dict:
        validator = validator_for(schema, is_generated=is_generated)
        signature.bind_whole(entry, convert=not tool.dispatches)
    else:
        if tool.source:  # a strict schema requires every name, though the framework does not
            schema["required"] = [n for n in schema.get("required", ()) if signature.needs(n)]
        validator = validator_for(schema, signature.defaults(schema), is_generated=is_generated)
        if not is_generated:
            signature.check(validator.structure.schema, validator.filled_names())
        signature.bind(entry)
    return Definition(tool.description or summary, validator.structure.schema, validator, entry)


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    import docstring_parser

    inner = getattr(function, "func", function)
    own_call = inspect.isfunction(type(inner).__call__) and type(inner).__call__.__doc__
    parsed = docstring_parser.parse(inspect.cleandoc(own_call or inspect.getdoc(inner) or ""))
    descriptions = {p.arg_name: " ".join((p.description or "").split()) for p in parsed.params}
    return (parsed.description or "").strip(), descriptions
