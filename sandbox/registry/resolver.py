"""Works out the grants of a policy's tools and servers, which depend on one another."""

from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from sandbox.errors import IsolationError
from sandbox.grants import Grants, Limits
from sandbox.isolation import machine
from sandbox.isolation.backend import BACKENDS, Backend
from sandbox.mcp import pins
from sandbox.policy import FilesSpec, Policy, ServerPolicy, ToolPolicy
from sandbox.registry.environment import Environment
from sandbox.registry.files import FileGrants, Request
from sandbox.registry.secrets import Secrets
from sandbox.tools.builtin.catalog import BUILTINS

Holder = ToolPolicy | ServerPolicy


class GrantResolver:
    """`own` names the user's tools, which win over built-in ones."""

    def __init__(
        self,
        policy: Policy,
        own: Container[str],
        protected: Sequence[Path],
        isolation: str | None,
        *,
        dry: bool = False,
    ) -> None:
        self.policy = policy
        self.backend = _choose_backend(policy, isolation or policy.isolation, dry=dry)
        self.isolation = self.backend.name
        self.secrets = Secrets(policy, required=not dry)
        self.environment = Environment(
            policy, self.secrets, confines=self.backend.confines, dry=dry
        )
        self._own = own
        # Hidden also where there is no server: the folder holds the pins of every policy.
        self.pins_folder = pins.default_folder()
        tools = [entry for entry in policy.tools.values() if not entry.server]
        holders: list[Holder] = [*tools, *policy.servers.values()]
        requests = {_key(holder): _file_request(policy, holder, own) for holder in holders}
        self.files = FileGrants(policy, requests, [*protected, self.pins_folder])
        self.copies = self.files.copies(
            tool.name for tool in tools if tool.runs_in == "host" and tool.use in own
        )

    def grants(self, holder: Holder, processes: int) -> Grants:
        """`processes` is the limit where the policy sets none."""
        limits: dict[str, Any] = {"processes": processes, **holder.limits}
        limits.setdefault("cpu", limits.get("timeout", Limits().cpu))
        is_own = isinstance(holder, ToolPolicy) and holder.use in self._own
        variables = self.environment.of(holder, is_own=is_own)
        workdir, files = self.files.workdir, self.files.by_tool[_key(holder)]
        return Grants(workdir, files, holder.network, limits=Limits(**limits), **variables)


def _key(holder: Holder) -> str:
    return f"server {holder.name}" if isinstance(holder, ServerPolicy) else holder.name


def _file_request(policy: Policy, holder: Holder, own: Container[str]) -> Request:
    builtin = None
    if isinstance(holder, ToolPolicy) and holder.use not in own:
        builtin = BUILTINS.get(holder.use)
    read_only = builtin is not None and builtin.files == "read"
    if holder.files is not None:
        return Request(holder.files, (*holder.where, "files"), read_only)
    if builtin and builtin.files:
        return Request(policy.files, ("files",), read_only)
    return Request(FilesSpec(), ())


def _choose_backend(policy: Policy, name: str, *, dry: bool) -> Backend:
    if name not in BACKENDS:
        raise IsolationError(f"isolation is {' or '.join(map(repr, BACKENDS))}, not {name!r}.")
    backend = BACKENDS[name]()
    is_needed = any(server.command for server in policy.servers.values()) or any(
        entry.runs_in != "host" and not entry.server for entry in policy.tools.values()
    )
    if is_needed and not dry and (obstacle := backend.obstacle()):
        raise IsolationError(f"{obstacle} {machine.WAY_OUT}")
    return backend
