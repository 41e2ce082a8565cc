"""Offers the tools of an MCP server, by their pinned definitions."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from sandbox.errors import PolicyError
from sandbox.grants import Grants, inside
from sandbox.isolation.backend import Ending
from sandbox.isolation.forbidden import route
from sandbox.mcp import setup
from sandbox.mcp.catalog import UNKNOWN, Catalog, schema_of
from sandbox.mcp.client import Server
from sandbox.mcp.installation import advice, locate
from sandbox.mcp.link import Link, ServerFailure
from sandbox.mcp.oauth import Login
from sandbox.mcp.pins import Pins, spelled
from sandbox.mcp.results import read_result
from sandbox.models import Isolation, JsonObject, Outcome
from sandbox.policy import ToolPolicy
from sandbox.registry import sources
from sandbox.registry.offer import Capacity, Offer
from sandbox.registry.resolver import GrantResolver
from sandbox.scope import Scope


@dataclass(kw_only=True)
class ServerOffer(Offer):
    runner: Server
    entry: ToolPolicy
    login: Login | None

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
        if self.login and self.login.folder.exists():
            sent.append("acts as the account that signed in to it")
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
        pins = Pins(resolver.pins_folder, policy.path, name)
        self.catalog = Catalog(policy, entry, pins, self._look)
        self.isolation: Isolation = "host" if entry.url else resolver.isolation
        self._grants = resolver.grants(entry, setup.PROCESSES)
        self._obstacle = setup.missing_sdk()  # why it cannot start
        self._advice = ""
        copies = resolver.copies
        self._copies = copies if copies and copies.concern(self._grants) else None
        if self._copies and entry.shared:
            problem = "A shared server cannot work in each run's private copy. Remove this."
            raise policy.error((*entry.where, "shared"), problem)
        self.login = setup.login(entry, self._grants, pins.login_folder)
        if entry.url:
            self._grants = setup.remote_grants(policy, entry, self._grants)
            link = setup.remote_link(entry, self._grants, self.login)
        else:
            link = self._local_link()
        scrub, limits = resolver.secrets.scrub, self._grants.limits
        self._server = Server(name, link, limits, scrub, not entry.url, entry.shared)

    def _look(self) -> dict[str, JsonObject]:
        """What the server says of its tools now. It is started, and ended again."""
        unset = [f"{name} is not set." for name, value in self._grants.secrets.items() if not value]
        try:
            for obstacle in filter(None, [self._obstacle, *unset]):
                raise ServerFailure(obstacle)
            return self._server.look()
        except ServerFailure as failure:
            raise self._did_not_start(str(failure)) from None

    def offers(self, capacity: Capacity, *, dry: bool) -> dict[str, ServerOffer]:
        if self._obstacle and not dry:
            raise self._did_not_start(self._obstacle)
        tools, pinned = self.catalog.settle(dry=dry)
        self._server.pinned, self._server.uses = pinned, {tool.name: tool.use for tool in tools}
        return {t.name: self._offer(t, pinned.get(t.use, UNKNOWN), capacity) for t in tools}

    def _offer(self, tool: ToolPolicy, definition: JsonObject, capacity: Capacity) -> ServerOffer:
        entry, validator = self._entry, self.catalog.validator(tool, definition)
        return ServerOffer(
            entry=tool,
            login=self.login,
            name=tool.name,
            description=tool.description or str(definition.get("description") or ""),
            schema=schema_of(definition, tool.schema),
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


def _nowhere(run_id: str) -> Link:
    raise ServerFailure("its program is not installed")
