"""A cache of the runs that callers have used. The store has them all, so any can be dropped."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from sandbox.errors import RunError
from sandbox.executor import Executor
from sandbox.models import JsonObject
from sandbox.run import Run
from sandbox.store.tokens import Token
from sandbox.web.problems import Problem

MOST_RUNS = 256

Secrets = Mapping[str, str] | None


class OpenRuns:
    """Used only on the event loop's thread. A run's secrets serve only the token that sent them."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._runs: OrderedDict[tuple[str, str], tuple[Run, Secrets]] = OrderedDict()

    async def start(
        self, token: Token, prompt: str, context: JsonObject, secrets: Secrets = None
    ) -> Run:
        known = {**token.context, **context}
        if not token.admits(known):
            raise Problem(403, "The context contradicts the one that this token is limited to.")
        run = await _opened(partial(self._executor.start, prompt, known, secrets=secrets))
        return self._keep(token, run, secrets)

    async def get(self, token: Token, run_id: str, secrets: Secrets = None) -> Run:
        run, held = self._runs.get((token.id, run_id), (None, None))
        if run is None:
            with suppress(RunError):
                run = await asyncio.to_thread(self._executor.resume, run_id)
            if run is None or not token.admits(run.context):
                raise Problem(404, f"There is no run {run_id[:80]!r}.")
        if secrets and secrets != held:
            run = await _opened(partial(self._executor.resume, run_id, secrets=secrets))
        return self._keep(token, run, secrets or held)

    def forget(self, token: Token, run_id: str) -> None:
        self._runs.pop((token.id, run_id), None)

    def _keep(self, token: Token, run: Run, secrets: Secrets) -> Run:
        self._runs[token.id, run.id] = run, secrets
        self._runs.move_to_end((token.id, run.id))
        if len(self._runs) > MOST_RUNS:
            self._runs.popitem(last=False)
        return run


async def _opened(open_run: Callable[[], Run]) -> Run:
    try:
        return await asyncio.to_thread(open_run)
    except RunError as error:
        raise Problem(422, str(error)) from None
