"""Step 2 of the gate: check arguments against a JSON Schema, and fill in its defaults."""

import copy

from sandbox.errors import InvalidArguments
from sandbox.models import Json, JsonObject
from sandbox.text import did_you_mean
from sandbox.tools import misfits, patterns
from sandbox.tools.arguments import Location, field_name
from sandbox.tools.structure import Part, Structure, admits_more, items, members


class Validator:
    """Raises ValueError for a schema that is not valid. `defaults` are the function's own."""

    def __init__(self, schema: JsonObject, defaults: JsonObject) -> None:
        self._structure = Structure(schema)
        self._defaults = defaults

    def validate(self, arguments: JsonObject) -> JsonObject:
        patterns.clock.reset()
        problem = None
        if self._structure.whole.is_valid(arguments):
            arguments = self._complete(arguments, [self._structure.root], ())
        else:
            problem = misfits.explain(self._structure, arguments)
        # Checked apart, since a pattern that gave up would count as a pass under `not`.
        if patterns.clock.overrun:
            problem = f"A value took too long to match {patterns.clock.overrun}. Shorten it."
        if problem is not None:
            raise InvalidArguments(problem)
        for name, default in self._defaults.items():
            if name not in arguments:
                arguments[name] = copy.deepcopy(default)
        return arguments

    def _complete(self, value: Json, parts: list[Part], at: Location) -> Json:
        """Fill in defaults and refuse undeclared names, at every depth."""
        if not parts or not isinstance(value, (dict, list, float)):
            return value
        parts = self._structure.applying(parts, value)
        if isinstance(value, dict):
            return self._complete_object(value, parts, at)
        if isinstance(value, list):
            return [self._complete(v, items(parts, i), (*at, i)) for i, v in enumerate(value)]
        # JSON Schema takes 3.0 for an integer, which `range` would not.
        whole = any(_wants_integer(schema) for _, schema in parts)
        if whole and abs(value) > 2**53:
            raise InvalidArguments(f"{field_name(at)}: write the integer in full, within 64 bits.")
        return int(value) if whole else value

    def _complete_object(self, value: JsonObject, parts: list[Part], at: Location) -> JsonObject:
        declared, others = members(parts)
        if at and not declared and not others:  # below the top, such an object is free-form
            return value
        completed = {}
        for name, item in value.items():
            if name not in declared and not any(admits_more(schema) for _, schema in parts):
                raise InvalidArguments(
                    f"{field_name((*at, name))} is not an argument of this tool."
                    f"{did_you_mean(name, declared)} It takes: {', '.join(declared) or 'nothing'}."
                )
            completed[name] = self._complete(item, declared.get(name, others), (*at, name))
        for name, children in declared.items():
            if name not in completed:
                for default in self._default(children, (*at, name)):
                    completed[name] = default
        return completed

    def _default(self, parts: list[Part], at: Location) -> list[Json]:
        """The default in a list of one, or an empty list."""
        targets = [target for _, schema in parts for target in self._structure.referenced(schema)]
        for _, schema in (*parts, *targets):
            if "default" in schema:
                return [self._complete(copy.deepcopy(schema["default"]), parts, at)]
        return []


def _wants_integer(schema: JsonObject) -> bool:
    types = schema.get("type", ())
    return bool(types == "integer" or ("integer" in types and "number" not in types))
