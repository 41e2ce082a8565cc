"""Runs a tool whose grants differ from run to run, as they do when each has a private copy."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from sandbox.errors import IsolationError, Refusal
from sandbox.grants import Destination, Grants
from sandbox.isolation.backend import Ending, Runner
from sandbox.isolation.per_run import PerRun
from sandbox.models import Call, Json
from sandbox.scope import Scope


class RunGrantsRunner(Runner):
    """A runner's grants are fixed, so each run gets a runner of its own."""

    def __init__(
        self, make: Callable[[Grants], Runner], grants_for: Callable[[str], Grants]
    ) -> None:
        self._make, self._grants_for = make, grants_for
        self._runners: PerRun[Runner] = PerRun()

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        try:
            grants = self._grants_for(call.run_id)
        except Refusal as refusal:
            raise IsolationError(str(refusal)) from None
        with self._runners.use(call.run_id, lambda: self._make(grants)) as runner:
            return runner.run(call, context, scope)

    def end_run(self, run_id: str) -> None:
        self._runners.end_run(run_id)

    def close(self) -> None:
        self._runners.close()


class OpenedHostsRunner(Runner):
    """A run for which a person has opened hosts leaves the shared runner for one of its own."""

    def __init__(self, shared: Runner, make: Callable[[tuple[Destination, ...]], Runner]) -> None:
        self._shared, self._make = shared, make
        self._runners: PerRun[_Widened] = PerRun()

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        if not (hosts := scope.opened_hosts):
            self._runners.end_run(call.run_id)  # its hosts may have been closed again
            return self._shared.run(call, context, scope)
        while True:
            with self._runners.use(call.run_id, lambda: _Widened(hosts, self._make(hosts))) as own:
                if own.hosts == hosts:
                    return own.runner.run(call, context, scope)
            self._runners.end_run(call.run_id)

    def end_run(self, run_id: str) -> None:
        self._shared.end_run(run_id)
        self._runners.end_run(run_id)

    def close(self) -> None:
        self._shared.close()
        self._runners.close()


class _Widened(NamedTuple):
    hosts: tuple[Destination, ...]
    runner: Runner

    def close(self) -> None:
        self.runner.close()
