"""Offers the tools of an MCP server, by their pinned definitions."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sandbox.errors import PolicyError
from sandbox.grants import inside
from sandbox.isolation.backend import Ending
from sandbox.isolation.forbidden import route
from sandbox.mcp import setup
from sandbox.mcp.client import Server
from sandbox.mcp.installation import advice, locate
from sandbox.mcp.link import Link, ServerFailure
from sandbox.mcp.pins import Pins, spelled
from sandbox.mcp.results import read_result
from sandbox.models import Isolation, JsonObject, Outcome
from sandbox.policy import ToolPolicy
from sandbox.registry import sources
from sandbox.registry.offer import Capacity, Offer
from sandbox.registry.resolver import GrantResolver
from sandbox.scope import Scope
from sandbox.text import did_you_mean, one_line, size
from sandbox.tools.definition import validator_for
from sandbox.tools.validation import Validator

LONGEST_DEFINITION = 200_000  # characters

_UNKNOWN = {"inputSchema": {"type": "object", "additionalProperties": True}}

log = logging.getLogger("sandbox.servers")


@dataclass(kw_only=True)
class ServerOffer(Offer):
    runner: Server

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
        return read_result(ending, super()._interpret, self.secrets.scrub)


class Served:
    """One entry under `servers:`. Making it starts nothing."""

    def __init__(self, resolver: GrantResolver, name: str) -> None:
        self._resolver = resolver
        self._policy = policy = resolver.policy
        self._entry = entry = policy.servers[name]
        self._where = (*entry.where, "url" if entry.url else "command")
        self.tools = [tool for tool in policy.tools.values() if tool.server == name]
        self.pins = Pins(resolver.pins_folder, policy.path, name)
        self.isolation: Isolation = "host" if entry.url else resolver.isolation
        self._grants = resolver.grants(entry, setup.PROCESSES)
        self._obstacle = setup.missing_sdk()  # why it cannot start
        self._advice = ""
        if entry.url:
            self._grants = setup.remote_grants(policy, entry, self._grants)
            link = setup.remote_link(entry, self._grants)
        else:
            link = self._local_link()
        scrub, limits = resolver.secrets.scrub, self._grants.limits
        uses = {tool.name: tool.use for tool in self.tools}
        self._server = Server(name, link, limits, scrub, not entry.url, entry.shared, uses)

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

    def offers(self, capacity: Capacity, *, dry: bool) -> dict[str, Offer]:
        """The server is started only if a tool has no pin yet. A dry look pins nothing."""
        if self._obstacle and not dry:
            raise self._did_not_start(self._obstacle)
        expected = self._server.pinned
        expected |= {tool.use: pin for tool in self.tools if (pin := self.pins.get(tool.use))}
        new = [tool for tool in self.tools if tool.use not in expected]
        for tool in new if not dry or (new and self._can_look()) else ():
            expected[tool.use] = self.usable(tool)
            if not dry:
                self.pins.put(tool.use, expected[tool.use])
                expected[tool.use] = self.pins.get(tool.use) or _UNKNOWN
        return {
            tool.name: self._offer(tool, expected.get(tool.use, _UNKNOWN), capacity)
            for tool in self.tools
        }

    def usable(self, tool: ToolPolicy) -> JsonObject:
        """Its present definition, if that is fit to be pinned."""
        if (definition := self.present.get(tool.use)) is None:
            names = one_line(", ".join(self.present))[:1_000] or "no tools"
            hint = did_you_mean(tool.use, self.present) or f" It has {names}."
            problem = f"The server {tool.server} has no tool {tool.use!r}.{hint}"
            raise self._policy.error(tool.where, problem)
        if len(spelled(definition)) > LONGEST_DEFINITION:
            problem = f"The definition of {tool.use} is over {size(LONGEST_DEFINITION)}."
            raise self._policy.error(tool.where, f"{problem} Leave this tool out.")
        self._validator(tool, definition)
        return definition

    def _can_look(self) -> bool:
        try:
            return self.present is not None
        except PolicyError as error:
            log.warning("%s\nSo the arguments of its tools are not checked here.", error)
            return False

    def _offer(self, tool: ToolPolicy, definition: JsonObject, capacity: Capacity) -> Offer:
        entry = self._entry
        return ServerOffer(
            name=tool.name,
            description=tool.description or definition.get("description", ""),
            schema=definition["inputSchema"],
            grants=self._grants,
            isolation=self.isolation,
            builtin=None,
            identity=repr([entry.command, entry.url, entry.headers, spelled(definition)]),
            validator=self._validator(tool, definition),
            runner=self._server,
            secrets=self._resolver.secrets,
            capacity=capacity,
        )

    def _validator(self, tool: ToolPolicy, definition: JsonObject) -> Validator:
        try:
            return validator_for(definition["inputSchema"])
        except ValueError as error:
            problem = f"{tool.use} cannot be offered: {one_line(str(error))[:500]}."
            raise self._policy.error(tool.where, f"{problem} Leave this tool out.") from None

    def _local_link(self) -> Callable[[], Link]:
        try:
            found = locate(self._entry.command, self._policy.path.parent)
        except FileNotFoundError as error:
            self._obstacle = str(error)
            return _nowhere
        self._advice = advice(found)
        for path in found.code:
            self._refuse_writable(path)
        return setup.local_link(found, self._grants, self.isolation, sources.search_path()[0])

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


def _nowhere() -> Link:
    raise ServerFailure("its program is not installed")
