"""Which of a server's tools a policy offers, and by which definitions."""

import logging
from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property

from sandbox.errors import PolicyError
from sandbox.mcp.pins import Pins, spelled
from sandbox.models import Json, JsonObject
from sandbox.policy import Policy, ServerPolicy, ToolPolicy
from sandbox.policy.loading import TOOL_NAME
from sandbox.text import did_you_mean, one_line, size
from sandbox.tools.definition import validator_for
from sandbox.tools.validation import Validator

LONGEST_DEFINITION = 200_000  # characters
# For checking a policy whose server cannot start.
UNKNOWN = {"name": "", "inputSchema": {"type": "object", "additionalProperties": True}}

Definitions = dict[str, JsonObject]  # by the server's name for each tool

log = logging.getLogger("sandbox.servers")


class Catalog:
    def __init__(
        self, policy: Policy, server: ServerPolicy, pins: Pins, look: Callable[[], Definitions]
    ) -> None:
        self.pins = pins
        self._policy, self._patterns, self._look = policy, server.patterns, look
        self._listed = [tool for tool in policy.tools.values() if tool.server == server.name]
        self.named = {tool.use: tool for tool in self._listed}

    @cached_property
    def present(self) -> Definitions:
        return self._look()

    def settle(self, *, dry: bool) -> tuple[list[ToolPolicy], Definitions]:
        """The tools to offer, and their pins. The server starts only if a tool has no pin yet.

        A `dry` look pins nothing.
        """
        names = self._known_names(dry=dry) if self._patterns else []
        tools = [*self._listed, *filter(None, map(self.matched, names))]
        pinned = {tool.use: pin for tool in tools if (pin := self.pins.get(tool.use))}
        new = [tool for tool in tools if tool.use not in pinned]
        for tool in new if not dry or (new and self._can_look()) else ():
            pinned[tool.use] = self.usable(tool)
            if not dry:
                self.pins.put(tool.use, pinned[tool.use])
                pinned[tool.use] = self.pins.get(tool.use) or UNKNOWN
        return tools, pinned

    def matched(self, name: str) -> ToolPolicy | None:
        """The entry that the narrowest pattern makes for a tool which the policy does not name."""
        found = self._patterns_for(name)
        if not found or name in self.named:
            return None
        for entry in found:
            if all(fnmatchcase(entry.name, other.name) for other in found):
                return replace(entry, name=name, use=name)
        patterns = " and ".join(repr(entry.name) for entry in found if entry.name != "*")
        problem = f"{patterns} match {name}, and neither is narrower. List {name} by its name."
        raise self._policy.error(found[-1].where, problem)

    def usable(self, tool: ToolPolicy) -> JsonObject:
        """Its present definition, if that is fit to be pinned."""
        if (definition := self.present.get(tool.use)) is None:
            names = one_line(", ".join(self.present))[:1_000] or "no tools"
            hint = did_you_mean(tool.use, self.present) or f" It has {names}."
            problem = f"The server {tool.server} has no tool {tool.use!r}.{hint}"
            raise self._policy.error(tool.where, problem)
        self.validator(tool, definition)
        return definition

    def flaw(self, name: str) -> str | None:
        """Why no pattern can offer this tool as it is now, if none can."""
        if not TOOL_NAME.fullmatch(name):
            return "its name is not plain. List it under another, with `use`"
        try:
            _validator_of(self.present[name], None)
        except ValueError as error:
            return str(error)
        return None

    def acceptance(self, name: str) -> Callable[[], None]:
        """What pins a tool as it is now. Raises PolicyError if it could not be offered then."""
        tool = self.named.get(name)
        if not tool and name in self.present:
            tool = self.matched(name)
        definition = self.usable(tool) if tool else None  # None: it has left its pattern

        def pin() -> None:
            if definition:
                self.pins.put(name, definition, replaces=True)
            if (known := self.pins.names()) is not None and name not in self.named:
                names = [*known, name] if definition else [n for n in known if n != name]
                self.pins.put_names(names, replaces=True)

        return pin

    def _known_names(self, *, dry: bool) -> list[str]:
        """The tools that patterns choose from. One that a server adds later must be accepted."""
        if (known := self.pins.names()) is not None or (dry and not self._can_look()):
            return known or []
        known = []
        for name, definition in self.present.items():
            if not (flaw := self.flaw(name)):
                known.append(name)
                if not dry:
                    self.pins.put(name, definition)
            elif name not in self.named and self._patterns_for(name):
                log.warning("The tool %s is left out: %s.", one_line(name[:200]), one_line(flaw))
        if not dry:
            self.pins.put_names(known)
        return known

    def _patterns_for(self, name: str) -> list[ToolPolicy]:
        return [entry for entry in self._patterns if fnmatchcase(name, entry.name)]

    def _can_look(self) -> bool:
        try:
            return self.present is not None
        except PolicyError as error:
            log.warning("%s\nSo the arguments of its tools are not checked here.", error)
            return False

    def validator(self, tool: ToolPolicy, definition: JsonObject) -> Validator:
        try:
            return _validator_of(definition, tool.schema)
        except ValueError as error:
            problem = f"{tool.use} cannot be offered: {one_line(str(error))[:700]}."
            raise self._policy.error(tool.where, problem) from None


def schema_of(definition: JsonObject, replacement: JsonObject | None) -> Json:
    return (definition.get("inputSchema") or {}) if replacement is None else replacement


def _validator_of(definition: JsonObject, replacement: JsonObject | None) -> Validator:
    """Raises ValueError, with what to do, for a definition that cannot be offered."""
    if "name" not in definition:
        raise ValueError("the server has two different tools of this name. Leave it out")
    if len(spelled(definition)) > LONGEST_DEFINITION:
        raise ValueError(f"its definition is over {size(LONGEST_DEFINITION)}. Leave it out")
    try:
        if not isinstance(schema := schema_of(definition, replacement), dict):
            raise ValueError("its schema is not a JSON object")
        return validator_for(schema)
    except ValueError as error:
        way_out = "List it with a `schema` of your own" if replacement is None else "Correct it"
        raise ValueError(f"{str(error)[:500]}. {way_out}, or leave the tool out") from None
