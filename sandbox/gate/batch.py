"""The order of a batch's calls. Nothing that goes wrong with one of them raises."""

import contextvars
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from sandbox.errors import RunError, StoreError
from sandbox.gate import tracing
from sandbox.gate.attempt import Admitted, Attempt
from sandbox.gate.recorder import NOT_STARTED, Recorder
from sandbox.gate.turns import BROKEN, Turns
from sandbox.models import Result, Status

SIDE_BY_SIDE = 8

_OUT_OF_REACH = (
    "The log cannot be reached, so this call was not started now, and any earlier result of it"
    " cannot be read. Tell the user."
)
_OVERLOADED = "Too many calls are waiting, so this one did not run. Try it again later."
_CANCELLED = "This call did not run, because it was cancelled."

log = logging.getLogger("sandbox.gate")


class Batches:
    def __init__(
        self,
        turns: Turns,
        recorder: Recorder,
        has_effects: Callable[[str], bool],
        run: Callable[[Admitted], Result],
    ) -> None:
        self._turns = turns
        self._recorder = recorder
        self._has_effects = has_effects
        self._run = run

    def results(self, attempts: Sequence[Attempt]) -> list[Result]:
        if len(attempts) == 1:
            return [self._begin(attempts[0], lambda: self._turns.take(attempts[0], False))()]
        with ThreadPoolExecutor(SIDE_BY_SIDE, "sandbox-batch") as threads:
            try:
                return self._in_order(attempts, threads)
            except BaseException:
                attempts[0].scope.cancel()
                raise

    def proceed(self, attempt: Attempt) -> Result:
        return self._begin(attempt, lambda: self._turns.carry_on(attempt))()

    def turn_away(self, attempts: Sequence[Attempt]) -> list[Result]:
        end = partial(self._recorder.end, status=Status.LIMIT, content=_OVERLOADED)
        return [self.withhold(attempt, end) for attempt in attempts]

    def withhold(self, attempt: Attempt, record: Callable[[Attempt], Result]) -> Result:
        return self._begin(attempt, partial(record, attempt))()

    def _in_order(self, attempts: Sequence[Attempt], threads: ThreadPoolExecutor) -> list[Result]:
        """Steps 1 to 4 stay in this thread, so prompts, budgets and the log keep the order."""
        results: list[Result] = []
        reading: list[Future[Result]] = []
        waiting = False
        failures: list[StoreError] = []

        def take(attempt: Attempt, held: bool) -> Admitted | Result:
            # A call that the store failed on may be pending, so none after it may overtake it.
            if failures:
                raise failures[0].with_traceback(None)
            try:
                return self._turns.take(attempt, held)
            except StoreError as error:
                failures.append(error)
                raise

        for attempt in attempts:
            effects = self._has_effects(attempt.sent.name)
            while len(reading) >= (1 if effects else SIDE_BY_SIDE):
                results.append(reading.pop(0).result())
                waiting |= results[-1].status is Status.PENDING
            held = waiting and effects
            finish = self._begin(attempt, partial(take, attempt, held))
            if effects or attempt is attempts[-1]:  # the last needs no thread of its own
                result = finish()
                results += [*(future.result() for future in reading), result]
                waiting |= result.status is Status.PENDING
            else:
                reading.append(threads.submit(contextvars.copy_context().run, finish))
        return results

    def _begin(
        self, attempt: Attempt, take: Callable[[], Admitted | Result]
    ) -> Callable[[], Result]:
        """Take a call up to its start. What this returns takes it to its end."""
        span = tracing.start(attempt, self._recorder)
        try:
            step = self._error(attempt, _CANCELLED) if attempt.scope.cancelled else take()
        except BaseException as error:
            if isinstance(error, RunError) or not isinstance(error, Exception):
                span.end(None)
                raise
            step = self._failed(attempt, error)

        def finish() -> Result:
            result = None
            try:
                with span.current():
                    result = step if isinstance(step, Result) else self._run(step)
            except Exception as error:
                result = self._failed(attempt, error)
            finally:
                span.end(result)
            log.info("%s %s: %s", result.id, result.tool, result.status)
            return result

        return finish

    def _failed(self, attempt: Attempt, error: Exception) -> Result:
        if isinstance(error, StoreError):
            log.error("%s is stopped: %s", attempt.id, error)
            return self._error(attempt, NOT_STARTED if attempt.after is None else _OUT_OF_REACH)
        log.error("%s failed in the gate.", attempt.id, exc_info=error)
        return self._error(attempt, BROKEN)

    def _error(self, attempt: Attempt, content: str) -> Result:
        return Result(attempt.id, Status.ERROR, None, content, self._recorder.tool_name(attempt))
