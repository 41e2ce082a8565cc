"""Fits a built-in tool to its entry in the policy."""

import pickle  # nosec B403  # only written here
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from sandbox.grants import Grants
from sandbox.isolation.backend import Backend, Code, Runner
from sandbox.isolation.per_run import PerRun
from sandbox.isolation.sessions import CommandRunner, Commands, FollowUpRunner, SessionRunner
from sandbox.policy import Policy, ToolPolicy
from sandbox.text import did_you_mean
from sandbox.tools.builtin.catalog import BUILTINS, Builtin
from sandbox.tools.builtin.setup import Setup
from sandbox.tools.definition import Definition, define
from sandbox.tools.entry import Entry
from sandbox.tools.tool import Tool


def define_builtin(
    policy: Policy, entry: ToolPolicy, builtin: Builtin, grants: Grants, *, confined: bool
) -> Definition:
    if entry.runs_in == "host" and (builtin.runs_code or builtin.follows_up):
        problem = f"{entry.use} runs what the model writes, so it cannot run in the host."
        raise policy.error((*entry.where, "runs_in"), f"{problem} Remove this line.")
    options = _options(policy, entry, builtin)
    setup = Setup(grants.workdir, grants.files, grants.network, grants.limits, options, confined)
    module = import_module(f"sandbox.tools.builtin.{builtin.module}")
    function = getattr(module, entry.use)
    definition = define(Tool(function), (setup,) if "setup" in function.__annotations__ else ())
    definition.entry.preload = (*builtin.preload, *options.get("imports", ()))
    definition.entry.preparation = getattr(module, "prepare", None)
    definition.entry.warm_up = getattr(module, "warm_up", None)
    return replace(definition, description=module.SESSION) if options.get("session") else definition


class BuiltinRunners:
    """Makes the runners of one registry's built-in tools."""

    def __init__(self, backend: Backend, libraries: tuple[str, ...]) -> None:
        self._backend, self._libraries = backend, libraries
        self._commands: PerRun[Commands] = PerRun()

    def make(self, entry: ToolPolicy, way_in: Entry, grants: Grants) -> Runner:
        is_free = entry.use == "run_command" or entry.options.get("restricted") is False
        code = Code(pickle.dumps(way_in), self._libraries, runs_model_code=is_free)
        backend = self._backend
        if action := BUILTINS[entry.use].follows_up:
            return FollowUpRunner(self._commands, action)
        if entry.options.get("session"):
            return SessionRunner(backend.sessions(code, grants))
        if entry.use != "run_command":
            return backend.runner(code, grants)
        from sandbox.tools.builtin.command_background import Background

        setup: Any = way_in.leading[0]
        sessions = backend.sessions(replace(code, entry=pickle.dumps(Background(setup))), grants)
        return CommandRunner(self._commands, backend.runner(code, grants), sessions)


def _options(policy: Policy, entry: ToolPolicy, builtin: Builtin) -> dict[str, Any]:
    for name, value in entry.options.items():
        where = (*entry.where, "options", name)
        if name not in builtin.options:
            hint = did_you_mean(name, builtin.options)
            raise policy.error(where, f"{entry.use} has no option {name!r}.{hint}")
        if not isinstance(value, type(builtin.options[name])):
            form = "true or false" if isinstance(builtin.options[name], bool) else "a list"
            raise policy.error(where, f"{name} takes {form}.")
    for index, module in enumerate(entry.options.get("imports", ())):
        top = str(module).partition(".")[0]
        if not top.isidentifier() or find_spec(top) is None:
            where = (*entry.where, "options", "imports", index)
            raise policy.error(where, f"{module!r} is not installed. Install it, or remove it.")
    return {**builtin.options, **entry.options}
