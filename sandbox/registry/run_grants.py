"""Runs a tool whose grants differ from run to run, as they do when each has a private copy."""

from collections.abc import Callable, Mapping

from sandbox.errors import IsolationError, Refusal
from sandbox.grants import Grants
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
