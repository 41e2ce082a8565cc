"""Makes an offer of each entry of a policy: its definition, its grants and its runner."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from sandbox.grants import Destination, Grants
from sandbox.isolation.backend import Runner
from sandbox.policy import ToolPolicy
from sandbox.registry.builtins import BuiltinRunners, define_builtin
from sandbox.registry.imports import Namespace, OwnTools
from sandbox.registry.offer import Capacity, Offer
from sandbox.registry.resolver import GrantResolver
from sandbox.registry.run_grants import OpenedHostsRunner, RunGrantsRunner
from sandbox.registry.sources import Project, search_path
from sandbox.tools.builtin.catalog import BUILTINS
from sandbox.tools.definition import Definition, define
from sandbox.tools.entry import Entry
from sandbox.tools.variables import functions_of, imported_late

if TYPE_CHECKING:
    from sandbox.registry.bundling import Bundler, Group

# A runner and, if it works in each run's private copy, its grants there.
_Placed = tuple[Runner, Callable[[str], Grants] | None]


class OfferMaker:
    """What is needed only while a registry is built."""

    def __init__(self, resolver: GrantResolver, own: OwnTools, in_process: bool) -> None:
        self._resolver, self._policy, self._own = resolver, resolver.policy, own
        self._in_process = in_process
        self.entries = dict(self._policy.tools)  # and those that a server's patterns match
        self._capacity = Capacity()
        self._builtins = BuiltinRunners(resolver.backend, tuple(search_path()[0]))
        self._projects: dict[Namespace | None, Project] = {}

    def offers(self, *, dry: bool) -> dict[str, Offer]:
        tools = self._policy.tools
        users = [entry for entry in tools.values() if not entry.server and entry.use in self._own]
        made = self._users(users) if users else {}
        if self._policy.servers:
            from sandbox.registry.served import served_offers

            served = served_offers(self._resolver, self._capacity, dry=dry)
            self.entries |= {name: offer.entry for name, offer in served.items()}
            made |= served
        return {name: made.get(name) or self._builtin(e) for name, e in self.entries.items()}

    def _builtin(self, entry: ToolPolicy) -> Offer:
        if not (builtin := BUILTINS.get(entry.use)):
            problem = f"No tool is named {entry.use!r}.{self._own.hint(entry.use, BUILTINS)}"
            raise self._policy.error((*entry.where, "use"), problem)
        if builtin.change == "apply":
            if not self._policy.workspace:
                raise self._policy.error(entry.where, f"{entry.use} needs `workspace: copy`.")
            entry = replace(entry, runs_in="host")
        grants = self._resolver.grants(entry, builtin.processes)
        if builtin.processes and not grants.limits.processes:
            problem = f"{entry.use} needs child processes. Give it `limits: {{processes: 64}}`."
            raise self._policy.error((*entry.where, "limits"), problem)
        backend = self._resolver.backend
        confined = entry.runs_in != "host" and backend.confines
        defined = partial(define_builtin, self._policy, entry, builtin, confined=confined)
        definition = defined(grants)

        def runner(given: Grants) -> Runner:
            # A built-in tool's code holds its grants, so other grants need other code.
            way_in = definition.entry if given is grants else defined(given).entry
            if entry.runs_in == "host":
                return _in_host(way_in, given)
            return self._builtins.make(entry, way_in, given)

        def widened(hosts: tuple[Destination, ...]) -> Runner:
            return self._placed(lambda g: runner(replace(g, network=g.network + hosts)), grants)[0]

        placed, in_copy = self._placed(runner, grants)
        can_open = any(tool.use == "request_access" for tool in self._policy.tools.values())
        if can_open and (builtin.runs_code or builtin.checks_hosts):
            placed = OpenedHostsRunner(placed, widened)
        return self._offer(entry, definition, grants, "built-in", (placed, in_copy))

    def _users(self, entries: list[ToolPolicy]) -> dict[str, Offer]:
        from sandbox.registry.bundling import Bundler

        bundler, backend = Bundler(self._resolver), self._resolver.backend
        bound = [(entry, *self._bind(entry, bundler)) for entry in entries]
        shared = {
            group: self._placed(partial(backend.runner, bundler.code(group)), group.grants)
            for group in {group for *_, group in bound if group}
        }
        offers = {}
        for entry, definition, grants, digest, group in bound:
            placed = shared[group] if group else (_in_host(definition.entry, grants), None)
            offers[entry.name] = self._offer(entry, definition, grants, digest, placed)
        return offers

    def _placed(self, make: Callable[[Grants], Runner], grants: Grants) -> _Placed:
        if (copies := self._resolver.copies) and copies.concern(grants):
            in_copy = partial(copies.grants, grants)
            return RunGrantsRunner(make, in_copy), in_copy
        return make(grants), None

    def _bind(
        self, entry: ToolPolicy, bundler: Bundler
    ) -> tuple[Definition, Grants, str, Group | None]:
        """A tool that runs in the host is in no group."""
        if entry.options:
            raise self._policy.error((*entry.where, "options"), "Only built-in tools take options.")
        grants, namespace = self._resolver.grants(entry, 0), self._own.namespaces[entry.use]
        with namespace.active():
            key = namespace if namespace.clashes else None
            if not (project := self._projects.get(key)):
                project = self._projects[key] = Project(self._resolver.files.writable)
            definition, group = define(self._own[entry.use]), None
            function = definition.entry.function
            if entry.runs_in != "host" and not self._in_process:
                group = bundler.add(entry, definition.entry, grants, project)
            elif namespace.clashes:
                late = imported_late(functions_of(function, project.modules))
                for module in sorted(namespace.clashes & {name.partition(".")[0] for name in late}):
                    raise self._policy.error(
                        (*entry.where, "runs_in"),
                        f"{entry.use} imports {module} when it is called, and this process has "
                        "another module of that name. Import it at the top, or rename it.",
                    )
            return definition, grants, project.digests.of(function), group

    def _offer(
        self,
        entry: ToolPolicy,
        definition: Definition,
        grants: Grants,
        digest: str,
        placed: _Placed,
    ) -> Offer:
        runner, in_copy = placed
        return Offer(
            name=entry.name,
            description=entry.description or definition.description,
            schema=definition.schema,
            grants=grants,
            isolation="host" if entry.runs_in == "host" else self._resolver.backend.name,
            builtin=None if entry.use in self._own else entry.use,
            identity=repr([entry.use, entry.options, digest]),
            validator=definition.validator,
            runner=runner,
            secrets=self._resolver.secrets,
            capacity=self._capacity,
            in_copy=in_copy,
        )


def _in_host(entry: Entry, grants: Grants) -> Runner:
    from sandbox.isolation.host import HostRunner

    entry.prepare()
    return HostRunner(entry, grants.limits)
