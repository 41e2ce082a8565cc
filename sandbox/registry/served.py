"""Offers the tools of an MCP server, by their pinned definitions."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from sandbox.errors import PolicyError
from sandbox.grants import Grants, inside
from sandbox.isolation.backend import Ending
from sandbox.isolation.forbidden import route
from sandbox.mcp import setup
from sandbox.mcp.client import Server
from sandbox.mcp.installation import advice, locate
from sandbox.mcp.link import Link, ServerFailure
from sandbox.mcp.pins import Pins, spelled
from sandbox.mcp.results import read_result
from sandbox.models import Isolation, Json, JsonObject, Outcome
from sandbox.policy import ToolPolicy
from sandbox.policy.loading import TOOL_NAME
from sandbox.registry import sources
from sandbox.registry.offer import Capacity, Offer
from sandbox.registry.resolver import GrantResolver
from sandbox.scope import Scope
from sandbox.text import did_you_mean, one_line, size
from sandbox.tools.definition import validator_for
from sandbox.tools.validation import Validator

LONGEST_DEFINITION = 200_000  # characters

_UNKNOWN = {"name": "", "inputSchema": {"type": "object", "additionalProperties": True}}

log = logging.getLogger("sandbox.servers")


@dataclass(kw_only=True)
class ServerOffer(Offer):
    runner: Server
    entry: ToolPolicy

    @property
    def is_held(self) -> bool:
        return self.runner.uses[self.name] in self.runner.changed

    def check_ready(self, run_id: str, scope: Scope) -> None:
        self.runner.check(self.name, run_id, scope)

    def reach(self) -> list[str]:
        server = f"the MCP server {self.runner.name}"
        if self.isolation != "host":
            whose = "all runs" if self.runner.is_shared else "this run"
            return [*super().reach(), f"runs in {server}, which remembers the calls of {whose}"]
        sent = [f"is sent secrets: {', '.join(self.grants.secrets)}"] if self.grants.secrets else []
        place = self.grants.network[0]
        return [f"NOT CONFINED: {server} at {place} can do all that its owner lets it", *sent]

    def _interpret(self, ending: Ending) -> Outcome:
        return read_result(ending, super()._interpret)


class Served:
    """One entry under `servers:`. Making it starts nothing."""

    def __init__(self, resolver: GrantResolver, name: str) -> None:
        self._resolver = resolver
        self._policy = policy = resolver.policy
        self._entry = entry = policy.servers[name]
        self._where = (*entry.where, "url" if entry.url else "command")
        self._named = [tool for tool in policy.tools.values() if tool.server == name]
        self.pins = Pins(resolver.pins_folder, policy.path, name)
        self.isolation: Isolation = "host" if entry.url else resolver.isolation
        self._grants = resolver.grants(entry, setup.PROCESSES)
        self._obstacle = setup.missing_sdk()  # why it cannot start
        self._advice = ""
        copies = resolver.copies
        self._copies = copies if copies and copies.concern(self._grants) else None
        if self._copies and entry.shared:
            problem = (
                "One process for all runs cannot work in each run's private copy. Remove this."
            )
            raise policy.error((*entry.where, "shared"), problem)
        self.login = setup.login(entry, self._grants, self.pins.login_folder)
        if entry.url:
            self._grants = setup.remote_grants(policy, entry, self._grants)
            link = setup.remote_link(entry, self._grants, self.login)
        else:
            link = self._local_link()
        scrub, limits = resolver.secrets.scrub, self._grants.limits
        self._server = Server(name, link, limits, scrub, not entry.url, entry.shared)

    @cached_property
    def present(self) -> dict[str, JsonObject]:
        """What the server says of its tools now. It is started, and ended again."""
        unset = [f"{name} is not set." for name, value in self._grants.secrets.items() if not value]
        try:
            for obstacle in filter(None, [self._obstacle, *unset]):
                raise ServerFailure(obstacle)
            return self._server.look()
        except ServerFailure as failure:
            raise self._did_not_start(str(failure)) from None

    def offers(self, capacity: Capacity, *, dry: bool) -> dict[str, ServerOffer]:
        """The server is started only if a tool has no pin yet. A dry look pins nothing."""
        if self._obstacle and not dry:
            raise self._did_not_start(self._obstacle)
        names = self._known_names(dry=dry) if self._entry.patterns else []
        tools = [*self._named, *filter(None, map(self.matched, names))]
        expected = self._server.pinned
        expected |= {tool.use: pin for tool in tools if (pin := self.pins.get(tool.use))}
        new = [tool for tool in tools if tool.use not in expected]
        for tool in new if not dry or (new and self._can_look()) else ():
            expected[tool.use] = self.usable(tool)
            if not dry:
                self.pins.put(tool.use, expected[tool.use])
                expected[tool.use] = self.pins.get(tool.use) or _UNKNOWN
        self._server.uses = {tool.name: tool.use for tool in tools}
        return {t.name: self._offer(t, expected.get(t.use, _UNKNOWN), capacity) for t in tools}

    def named(self) -> dict[str, ToolPolicy]:
        """The entries that name one tool each, by the server's name for it."""
        return {tool.use: tool for tool in self._named}

    def matched(self, name: str) -> ToolPolicy | None:
        """The entry that the narrowest pattern makes for a tool which the policy does not name."""
        found = self._patterns_for(name)
        if not found or name in self.named():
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
        self._validator(tool, definition)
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
        tool = self.named().get(name)
        if not tool and name in self.present:
            tool = self.matched(name)
        definition = self.usable(tool) if tool else None  # None: it has left its pattern

        def pin() -> None:
            if definition:
                self.pins.put(name, definition, replaces=True)
            if (known := self.pins.names()) is not None and name not in self.named():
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
            elif name not in self.named() and self._patterns_for(name):
                log.warning("The tool %s is left out: %s.", one_line(name[:200]), one_line(flaw))
        if not dry:
            self.pins.put_names(known)
        return known

    def _patterns_for(self, name: str) -> list[ToolPolicy]:
        return [entry for entry in self._entry.patterns if fnmatchcase(name, entry.name)]

    def _can_look(self) -> bool:
        try:
            return self.present is not None
        except PolicyError as error:
            log.warning("%s\nSo the arguments of its tools are not checked here.", error)
            return False

    def _offer(self, tool: ToolPolicy, definition: JsonObject, capacity: Capacity) -> ServerOffer:
        entry, validator = self._entry, self._validator(tool, definition)
        return ServerOffer(
            entry=tool,
            name=tool.name,
            description=tool.description or str(definition.get("description") or ""),
            schema=_schema_of(definition, tool.schema),
            grants=self._grants,
            isolation=self.isolation,
            builtin=None,
            identity=repr([entry.command, entry.url, entry.headers, spelled(definition)]),
            validator=validator,
            runner=self._server,
            secrets=self._resolver.secrets,
            capacity=capacity,
            in_copy=self._grants_in if self._copies else None,
        )

    def _validator(self, tool: ToolPolicy, definition: JsonObject) -> Validator:
        try:
            return _validator_of(definition, tool.schema)
        except ValueError as error:
            problem = f"{tool.use} cannot be offered: {one_line(str(error))[:700]}."
            raise self._policy.error(tool.where, problem) from None

    def _local_link(self) -> Callable[[str], Link]:
        try:
            found = locate(self._entry.command, self._policy.path.parent)
        except FileNotFoundError as error:
            self._obstacle = str(error)
            return _nowhere
        self._advice = advice(found)
        for path in found.code:
            self._refuse_writable(path)
        return setup.local_link(found, self._grants_in, self.isolation, sources.search_path()[0])

    def _grants_in(self, run_id: str) -> Grants:
        if not self._copies:
            return self._grants
        if run_id:
            return self._copies.grants(self._grants, run_id)
        # Started only to list its tools, it has no copy, and must not change the original.
        files = self._grants.files
        return replace(self._grants, files=replace(files, read=files.read + files.write, write=()))

    def _refuse_writable(self, code: Path) -> None:
        for grant in self._resolver.files.writable:
            if inside(grant, os.path.realpath(code)) or any(inside(p, grant) for p in route(code)):
                raise self._policy.error(
                    self._where,
                    f"Writing in {grant} would let a tool change this server's code ({code}). "
                    "Install the server elsewhere, or grant only the subfolders that are needed.",
                )

    def _did_not_start(self, reason: str) -> PolicyError:
        problem = f"The server {self._entry.name} did not start: {reason}{self._advice}"
        return self._policy.error(self._where, problem)


def served_offers(
    resolver: GrantResolver, capacity: Capacity, *, dry: bool
) -> dict[str, ServerOffer]:
    policy, offers = resolver.policy, dict[str, ServerOffer]()
    for server in policy.servers:
        for name, offer in Served(resolver, server).offers(capacity, dry=dry).items():
            other = offers[name].entry if name in offers else policy.tools.get(name, offer.entry)
            if other is not offer.entry:
                raise policy.error(
                    offer.entry.where,
                    f"This pattern matches {name}, which is already a tool. List the server's "
                    f"under another name, such as `{server}_{name}: {{use: {name}}}`.",
                )
            offers[name] = offer
    return offers


def _schema_of(definition: JsonObject, replacement: JsonObject | None) -> Json:
    return (definition.get("inputSchema") or {}) if replacement is None else replacement


def _validator_of(definition: JsonObject, replacement: JsonObject | None) -> Validator:
    """Raises ValueError, with what to do, for a definition that cannot be offered."""
    if "name" not in definition:
        raise ValueError("the server has two different tools of this name. Leave it out")
    if len(spelled(definition)) > LONGEST_DEFINITION:
        raise ValueError(f"its definition is over {size(LONGEST_DEFINITION)}. Leave it out")
    try:
        if not isinstance(schema := _schema_of(definition, replacement), dict):
            raise ValueError("its schema is not a JSON object")
        return validator_for(schema)
    except ValueError as error:
        way_out = "List it with a `schema` of your own" if replacement is None else "Correct it"
        raise ValueError(f"{str(error)[:500]}. {way_out}, or leave the tool out") from None


def _nowhere(run_id: str) -> Link:
    raise ServerFailure("its program is not installed")
