"""Builds an `Offer` for each tool that the policy lists."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from sandbox.errors import ToolError
from sandbox.grants import Grants
from sandbox.isolation import machine
from sandbox.isolation.job import Code, Runner
from sandbox.models import Isolation, JsonObject
from sandbox.policy import Judge, Policy, ToolFacts, ToolPolicy
from sandbox.registry import sources
from sandbox.registry.builtins import define_builtin
from sandbox.registry.capacity import Capacity
from sandbox.registry.code_digest import CodeDigests
from sandbox.registry.offer import Offer
from sandbox.registry.resolver import GrantResolver
from sandbox.text import did_you_mean
from sandbox.tools.builtin.catalog import BUILTINS, Builtin
from sandbox.tools.definition import Definition, define
from sandbox.tools.entry import Entry
from sandbox.tools.tool import Tool
from sandbox.tools.wire import shown_names

AnyTool = Tool[..., Any]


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
        self._policy = policy
        imported, self._function_names = sources.imported_tools(policy)
        self._own = imported | _by_name(tools)
        self._resolver = GrantResolver(policy, self._own, protected, isolation, dry=dry)
        self._capacity = Capacity()
        self.secrets = self._resolver.secrets
        served = self._served_offers(dry=dry) if policy.servers else {}
        self.offers = {
            name: served.get(name) or self._offer(entry) for name, entry in policy.tools.items()
        }
        facts = {
            name: ToolFacts(o.schema, o.description, o.grants, o.isolation, o.builtin)
            for name, o in self.offers.items()
        }
        self.shown_names = shown_names(self.offers)
        self._by_shown_name = {shown: name for name, shown in self.shown_names.items()}
        self.judge = Judge(policy, facts)
        self.close = weakref.finalize(self, _close, [o.runner for o in self.offers.values()])

    def end_run(self, run_id: str) -> None:
        """End the processes that belong to one run."""
        for offer in self.offers.values():
            offer.runner.end_run(run_id)

    def policy_name(self, sent: str) -> str:
        """The policy's name for the tool that the model knows as `sent`."""
        return self._by_shown_name.get(sent, sent)

    def schemas(self) -> list[JsonObject]:
        from copy import deepcopy

        return [
            {
                "type": "function",
                "function": {
                    "name": self.shown_names[offer.name],
                    "description": offer.description,
                    "parameters": deepcopy(offer.schema),
                },
            }
            for offer in self.offers.values()
            if not offer.is_held
        ]

    def _builtin(self, entry: ToolPolicy) -> Builtin | None:
        if entry.use in self._own:
            return None
        if entry.use not in BUILTINS:
            hint = did_you_mean(entry.use, [*self._own, *self._function_names, *BUILTINS]) or (
                " List its file under `import:`, or pass it to Executor(tools=...)."
            )
            raise self._policy.error(
                (*entry.where, "use"), f"No tool is named {entry.use!r}.{hint}"
            )
        return BUILTINS[entry.use]

    def _served_offers(self, *, dry: bool) -> dict[str, Offer]:
        from sandbox.registry.served import Served

        offers: dict[str, Offer] = {}
        for name in self._policy.servers:
            offers |= Served(self._resolver, name).offers(self._capacity, dry=dry)
        return offers

    def _offer(self, entry: ToolPolicy) -> Offer:
        builtin = self._builtin(entry)
        isolation = "host" if entry.runs_in == "host" else self._resolver.isolation
        grants = self._grants(entry, builtin)
        if builtin:
            confined = isolation == "kernel"
            definition = define_builtin(self._policy, entry, builtin, grants, confined=confined)
        elif entry.options:
            raise self._policy.error((*entry.where, "options"), "Only built-in tools take options.")
        else:
            definition = define(self._own[entry.use])
        return Offer(
            name=entry.name,
            description=entry.description or definition.description,
            schema=definition.schema,
            grants=grants,
            isolation=isolation,
            builtin=entry.use if builtin else None,
            identity=self._identity(entry, definition.entry),
            validator=definition.validator,
            runner=self._runner(entry, definition, grants, isolation),
            secrets=self.secrets,
            capacity=self._capacity,
        )

    def _identity(self, entry: ToolPolicy, way_in: Entry) -> str:
        code = self._digests.of(way_in.function) if entry.use in self._own else "built-in"
        return repr([entry.use, entry.options, code])

    @cached_property
    def _digests(self) -> CodeDigests:
        return CodeDigests(self._modules | sources.loaded_modules())

    def _grants(self, entry: ToolPolicy, builtin: Builtin | None) -> Grants:
        grants = self._resolver.grants(entry, builtin.processes if builtin else 0)
        if builtin and builtin.processes and not grants.limits.processes:
            problem = f"{entry.use} needs child processes. Give it `limits: {{processes: 64}}`."
            raise self._policy.error((*entry.where, "limits"), problem)
        return grants

    def _runner(
        self, entry: ToolPolicy, definition: Definition, grants: Grants, isolation: Isolation
    ) -> Runner:
        if isolation == "host":
            from sandbox.isolation.host import HostRunner

            definition.entry.prepare()
            return HostRunner(definition.entry, grants.limits)
        code = self._code(entry, definition.entry, grants)
        if isolation == "process" or machine.obstacle():  # only a dry registry gets past one
            from sandbox.isolation.process import ProcessRunner

            return ProcessRunner(code, grants)
        from sandbox.isolation.linux.runner import KernelRunner

        return KernelRunner(code, grants)

    def _code(self, entry: ToolPolicy, way_in: Entry, grants: Grants) -> Code:
        if entry.use not in self._own:
            import pickle  # nosec B403  # only written here

            return Code(pickle.dumps(way_in), self._libraries)
        from sandbox.tools.packing import pack

        granted = grants.secrets.values()
        packed = pack(entry.name, way_in, self._modules, self._host_secrets, granted)
        return Code(packed, self._libraries, self._modules, self._sources, is_users=True)

    @cached_property
    def _libraries(self) -> tuple[str, ...]:
        return tuple(sources.search_path()[0])

    @cached_property
    def _modules(self) -> dict[str, str]:
        return sources.project_modules(self._resolver.files.writable)

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        return sources.as_imported(self._modules)

    @cached_property
    def _host_secrets(self) -> dict[str, str]:
        return self.secrets.of_the_host()


def _by_name(tools: Iterable[AnyTool | Callable[..., Any]]) -> dict[str, AnyTool]:
    found: dict[str, AnyTool] = {}
    for given in tools:
        if not callable(given):
            raise ToolError(f"{str(given)[:80]} is not a tool. See Tool.from_openai.")
        made = given if isinstance(given, Tool) else Tool(given)
        if found.setdefault(made.name, made).function is not made.function:
            raise ToolError(f"Two tools are named {made.name!r}. Give one another name=.")
    return found


def _close(runners: list[Runner]) -> None:
    for runner in runners:
        runner.close()
