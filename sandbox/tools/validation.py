"""Step 2 of the gate: check arguments against a JSON Schema, and fill in its defaults."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from itertools import chain
from typing import Literal

from sandbox.errors import InvalidArguments
from sandbox.models import Json, JsonObject
from sandbox.text import did_you_mean
from sandbox.tools import patterns
from sandbox.tools.arguments import Location, field_name, parse
from sandbox.tools.structure import Shape, Structure

_WALKED = (dict, list, float)
_MANY = 20  # items, from which a list is first looked over as a whole


class Validator:
    """Raises ValueError for a schema that is not valid. `defaults` are the function's own."""

    def __init__(self, schema: JsonObject, defaults: JsonObject, is_generated: bool) -> None:
        self.structure = Structure(schema, is_generated)
        self._defaults = defaults
        # Every name that the schema declares, at any depth.
        self.names = {
            key
            for pointer, part in self.structure.parts.items()
            if pointer.endswith("/properties")
            for key in part
        }
        self._root = self.structure.shape("#")
        keywords = {keyword for part in self.structure.parts.values() for keyword in part}
        self._has_defaults, self._has_patterns = "default" in keywords, "pattern" in keywords

    def validate(self, arguments: JsonObject) -> JsonObject:
        if self._has_patterns:
            patterns.clock.reset()
        try:
            completed = self._validate(arguments)
        finally:
            # Checked apart, since a pattern that gave up would count as a pass under `not`.
            if self._has_patterns and (pattern := patterns.clock.overrun):
                raise InvalidArguments(f"A value took too long to match {pattern}. Shorten it.")
        for name, default in self._defaults.items():
            if name not in completed:
                completed[name] = deepcopy(default)
        return completed

    def as_judged(self, arguments: JsonObject) -> JsonObject:
        """Valid arguments, with the defaults too that the tool is left to apply for itself.

        Those do not fit the schema, so they are not sent, but leaving one out must dodge no rule.
        """
        if not self._has_defaults:
            return arguments
        patterns.clock.reset()
        judged: JsonObject = _Completion("all").of(arguments, self._root, ())
        return judged

    def filled_names(self) -> set[str]:
        """The arguments for which the schema has a default that fits."""
        members = self._root.members.items()
        return {name for name, shape in members if _Completion("fitting").default(shape, (name,))}

    def _validate(self, arguments: JsonObject) -> JsonObject:
        is_valid, root = self.structure.is_valid, self._root
        if not is_valid(arguments):
            # Null, or the function's own default, may stand for an argument that is left out.
            own = self._defaults
            given = {n: v for n, v in arguments.items() if n not in own or repr(own[n]) != repr(v)}
            arguments = _without_nulls(given, root)
            if not is_valid(arguments):
                from sandbox.tools.explain import explain

                raise InvalidArguments(explain(self.structure, arguments))
        completion = _Completion("fitting")
        completed: JsonObject = completion.of(arguments, root, ())
        # Each default fits its own part, but together they may break a `oneOf` or the like.
        if completion.has_filled and not is_valid(completed):
            completed = _Completion("none").of(arguments, root, ())
        return completed


class _Completion:
    """Refuses undeclared names and fills in defaults, at every depth."""

    def __init__(self, fills: Literal["none", "fitting", "all"]) -> None:
        self._fills = fills
        self._defaults: dict[Shape, list[Json]] = {}
        self.has_filled = False

    def of(self, value: Json, shape: Shape, at: Location) -> Json:
        if not shape.parts:
            return value
        if shape.has_branches:
            shape = shape.of(value)
        if isinstance(value, dict):
            return self._object(value, shape, at)
        if isinstance(value, list):
            if len(value) > _MANY and not shape.is_tuple and _are_complete(value, shape.item(0)):
                return value
            return [
                self.of(item, shape.item(i), (*at, i)) if type(item) in _WALKED else item
                for i, item in enumerate(value)
            ]
        # JSON Schema takes 3.0 for an integer, which `range` would not.
        if not (shape.wants_integer and isinstance(value, float) and value.is_integer()):
            return value
        if abs(value) > 2**53:
            raise InvalidArguments(f"{field_name(at)}: write the integer in full, within 64 bits.")
        return int(value)

    def default(self, shape: Shape, at: Location) -> list[Json]:
        """The default in a list of one, or an empty list."""
        if shape not in self._defaults:
            self._defaults[shape] = []  # ends the descent into a default that holds itself
            for default in shape.defaults[:1] if self._fills != "none" else ():
                fitting = [each for each in _readings(default) if all(shape.verdicts(each))]
                with suppress(InvalidArguments):
                    usable = fitting or [default] * (self._fills == "all")
                    self._defaults[shape] = [self.of(each, shape, at) for each in usable[:1]]
        return self._defaults[shape]

    def _object(self, value: JsonObject, shape: Shape, at: Location) -> JsonObject:
        declared, completed = shape.members, dict(value)
        if at and not declared and not shape.others.parts:  # below the top, this is free-form
            return value
        for name, item in value.items():
            if name not in declared and not shape.admits_more and self._fills != "all":
                raise InvalidArguments(
                    f"{field_name((*at, name))} is not an argument of this tool."
                    f"{did_you_mean(name, declared)} It takes: {', '.join(declared) or 'nothing'}."
                )
            if type(item) in _WALKED:
                completed[name] = self.of(item, declared.get(name, shape.others), (*at, name))
        for name, member in declared.items():
            if member.defaults and name not in value:
                for default in self.default(member, (*at, name)):
                    completed[name], self.has_filled = deepcopy(default), True
        return completed


def _are_complete(values: list[Json], shape: Shape) -> bool:
    """Whether completion would surely change and refuse nothing. Records are taken by column."""
    kinds = set(map(type, values)) if shape.parts else set()
    if float in kinds and shape.of(None, fitting=False).wants_integer:
        return False
    if kinds.isdisjoint((dict, list)):
        return True
    if shape.has_branches or shape.is_tuple or len(kinds) > 1:
        return False
    if list in kinds:
        return _are_complete(list(chain.from_iterable(values)), shape.item(0))
    if not shape.members and not shape.others.parts:
        return True
    if not shape.members.keys() >= set().union(*values):
        return False
    for name, member in shape.members.items():
        column = [value[name] for value in values if name in value]
        if (member.defaults and len(column) < len(values)) or not _are_complete(column, member):
            return False
    return True


def _readings(default: Json) -> Iterator[Json]:
    """Schemas often have "false" or "10" where they mean the value."""
    yield default
    if isinstance(default, str):
        with suppress(InvalidArguments):
            yield parse(f'{{"v": {default.lower() if default.isalpha() else default}}}')["v"]


def _without_nulls(value: Json, shape: Shape) -> Json:
    """Drops each null that is given for a name which cannot be null."""
    if not (shape.parts and isinstance(value, dict | list)):
        return value
    shape = shape.of(value, fitting=False)
    if isinstance(value, list):
        return [_without_nulls(item, shape.item(index)) for index, item in enumerate(value)]
    members = shape.members
    return {
        name: _without_nulls(item, members.get(name, shape.others))
        for name, item in value.items()
        if item is not None or name not in members or members[name].admits_null
    }
