"""A cache of the runs that callers have used. The store has them all, so any can be dropped."""

import asyncio
from collections import OrderedDict

from sandbox.errors import RunError
from sandbox.executor import Executor
from sandbox.models import JsonObject
from sandbox.run import Run
from sandbox.store.runs import pairs
from sandbox.store.tokens import Token
from sandbox.web.problems import Problem

MOST_RUNS = 256


class OpenRuns:
    """Used only on the event loop's thread."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._runs: OrderedDict[str, Run] = OrderedDict()

    async def start(self, token: Token, prompt: str, context: JsonObject) -> Run:
        known = {**token.context, **context}
        if not _admits(token, known):
            raise Problem(403, "The context contradicts the one that this token is limited to.")
        try:
            return self._keep(await asyncio.to_thread(self._executor.start, prompt, known))
        except RunError as error:
            raise Problem(422, str(error)) from None

    async def get(self, token: Token, run_id: str) -> Run:
        try:
            run = self._runs.get(run_id) or await asyncio.to_thread(self._executor.resume, run_id)
        except RunError:
            run = None
        if run is None or (token.context and not _admits(token, run.context)):
            raise Problem(404, f"There is no run {run_id[:80]!r}.")
        return self._keep(run)

    def _keep(self, run: Run) -> Run:
        self._runs[run.id] = run
        self._runs.move_to_end(run.id)
        if len(self._runs) > MOST_RUNS:
            self._runs.popitem(last=False)
        return run


def _admits(token: Token, context: JsonObject) -> bool:
    return pairs(token.context) <= pairs(context)
