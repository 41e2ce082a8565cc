"""A policy with its tools, as one snapshot that never changes and so can be swapped."""

import pickle  # nosec B403  # only written here
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Final

from sandbox.grants import Grants
from sandbox.isolation.backend import Code, Runner
from sandbox.models import JsonObject
from sandbox.policy import Judge, Policy, ToolFacts, ToolPolicy
from sandbox.registry.builtins import define_builtin
from sandbox.registry.imports import AnyTool, Namespace, OwnTools
from sandbox.registry.offer import Capacity, Offer
from sandbox.registry.resolver import GrantResolver
from sandbox.registry.run_grants import RunGrantsRunner
from sandbox.registry.sources import Project, search_path
from sandbox.tools.builtin.catalog import BUILTINS
from sandbox.tools.definition import Definition, define
from sandbox.tools.dialects import for_providers
from sandbox.tools.variables import imported_late
from sandbox.tools.wire import shown_names


class Registry:
    """`protected` is hidden from every tool. A `dry` registry is for looking, not for running."""

    def __init__(
        self,
        policy: Policy,
        tools: Iterable[AnyTool | Callable[..., Any]] = (),
        *,
        protected: Sequence[Path] = (),
        isolation: str | None = None,
        dry: bool = False,
    ) -> None:
        own = OwnTools(policy, tools)
        resolver = GrantResolver(policy, own, protected, isolation, dry=dry)
        self._copies = resolver.copies
        self.policy: Final = policy
        self.secrets: Final = resolver.secrets
        self.offers: Final = MappingProxyType(_OfferMaker(resolver, own).offers(dry=dry))
        facts = {
            name: ToolFacts(
                o.schema, o.description, o.grants, o.isolation, o.builtin, o.validator.as_judged
            )
            for name, o in self.offers.items()
        }
        self.shown_names: Final = shown_names(self.offers)
        self._by_shown_name = {shown: name for name, shown in self.shown_names.items()}
        self.judge: Final = Judge(policy, facts)
        self.close = weakref.finalize(self, _close, [o.runner for o in self.offers.values()])

    def end_run(self, run_id: str) -> None:
        """End the processes that belong to one run."""
        for offer in self.offers.values():
            offer.runner.end_run(run_id)
        if self._copies:
            self._copies.end_run(run_id)

    def policy_name(self, sent: str) -> str:
        """The policy's name for the tool that the model knows as `sent`."""
        return self._by_shown_name.get(sent, sent)

    def schemas(self) -> list[JsonObject]:
        return [
            {
                "type": "function",
                "function": {
                    "name": self.shown_names[offer.name],
                    "description": offer.description,
                    "parameters": for_providers(offer.validator.structure),
                },
            }
            for offer in self.offers.values()
            if not offer.is_held
        ]


class _OfferMaker:
    """What is needed only while a registry is built."""

    def __init__(self, resolver: GrantResolver, own: OwnTools) -> None:
        self._resolver, self._policy, self._own = resolver, resolver.policy, own
        self._capacity = Capacity()
        self._libraries = tuple(search_path()[0])
        self._projects: dict[Namespace | None, Project] = {}

    def offers(self, *, dry: bool) -> dict[str, Offer]:
        served: dict[str, Offer] = {}
        for name in self._policy.servers:
            from sandbox.registry.served import Served

            served |= Served(self._resolver, name).offers(self._capacity, dry=dry)
        return {
            name: served.get(name)
            or (self._users if entry.use in self._own else self._builtin)(entry)
            for name, entry in self._policy.tools.items()
        }

    def _builtin(self, entry: ToolPolicy, in_copy: Grants | None = None) -> Offer:
        if not (builtin := BUILTINS.get(entry.use)):
            problem = f"No tool is named {entry.use!r}.{self._own.hint(entry.use, BUILTINS)}"
            raise self._policy.error((*entry.where, "use"), problem)
        if builtin.change == "apply":
            if not self._policy.workspace:
                raise self._policy.error(entry.where, f"{entry.use} needs `workspace: copy`.")
            entry = replace(entry, runs_in="host")
        grants = in_copy or self._resolver.grants(entry, builtin.processes)
        if builtin.processes and not grants.limits.processes:
            problem = f"{entry.use} needs child processes. Give it `limits: {{processes: 64}}`."
            raise self._policy.error((*entry.where, "limits"), problem)
        confined = entry.runs_in != "host" and self._resolver.backend.confines
        definition = define_builtin(self._policy, entry, builtin, grants, confined=confined)
        code = Code(pickle.dumps(definition.entry), self._libraries)
        return self._offer(entry, definition, grants, code, "built-in")

    def _users(self, entry: ToolPolicy) -> Offer:
        if entry.options:
            raise self._policy.error((*entry.where, "options"), "Only built-in tools take options.")
        grants, namespace = self._resolver.grants(entry, 0), self._own.namespaces[entry.use]
        with namespace.active():
            key = namespace if namespace.clashes else None
            if not (project := self._projects.get(key)):
                project = self._projects[key] = Project(self._resolver.files.writable)
            definition, code = define(self._own[entry.use]), None
            function = definition.entry.function
            if entry.runs_in != "host":
                from sandbox.tools.packing import pack

                held = self._resolver.secrets.of_the_host
                packed = pack(
                    entry.name, definition.entry, project.modules, held, grants.secrets.values()
                )
                code = Code(
                    packed, self._libraries, project.modules, project.sources, is_users=True
                )
            elif clashes := namespace.clashes and namespace.clashes & imported_late(
                function, project.modules
            ):
                raise self._policy.error(
                    (*entry.where, "runs_in"),
                    f"{entry.use} imports {min(clashes)} when it is called, and this process has "
                    "another module of that name. Import it at the top of the file, or rename it.",
                )
            return self._offer(entry, definition, grants, code, project.digests.of(function))

    def _offer(
        self,
        entry: ToolPolicy,
        definition: Definition,
        grants: Grants,
        code: Code | None,
        digest: str,
    ) -> Offer:
        backend, copies, in_copy = self._resolver.backend, self._resolver.copies, None
        runner: Runner
        if code and copies and copies.concern(grants):
            in_copy = partial(copies.grants, grants)
            if entry.use in self._own:
                runner = RunGrantsRunner(partial(backend.runner, code), in_copy)
            else:  # a built-in tool's code holds its grants
                runner = RunGrantsRunner(lambda moved: self._builtin(entry, moved).runner, in_copy)
        elif code is None or entry.runs_in == "host":
            from sandbox.isolation.host import HostRunner

            definition.entry.prepare()
            runner = HostRunner(definition.entry, grants.limits)
        else:
            runner = backend.runner(code, grants)
        return Offer(
            name=entry.name,
            description=entry.description or definition.description,
            schema=definition.schema,
            grants=grants,
            isolation="host" if entry.runs_in == "host" else backend.name,
            builtin=None if entry.use in self._own else entry.use,
            identity=repr([entry.use, entry.options, digest]),
            validator=definition.validator,
            runner=runner,
            secrets=self._resolver.secrets,
            capacity=self._capacity,
            in_copy=in_copy,
        )


def _close(runners: list[Runner]) -> None:
    for runner in runners:
        runner.close()
