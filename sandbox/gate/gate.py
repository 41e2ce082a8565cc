"""What an executor and its runs share: the store, the pipeline in force, and threads for calls."""

import contextvars
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from sandbox.forks import PerProcess
from sandbox.gate.ordering import Order, Turn
from sandbox.gate.pipeline import Pipeline
from sandbox.gate.recorder import keyed_id, new_id
from sandbox.gate.states import Received, RunState, Waiting
from sandbox.models import Result, Status, ToolCall
from sandbox.scope import Scope
from sandbox.store import Store

SIDE_BY_SIDE = 8
MAX_THREADS = 256
MAX_BATCHES = 10_000  # of async callers, under way or queued
_WIND_DOWN = 2.0  # seconds for a cancelled call to end its worker and write its record
_OVERLOADED = "Too many calls are waiting, so this one did not run. Try it again later."

T = TypeVar("T")


class Gate:
    def __init__(self, store: Store, pipeline: Pipeline) -> None:
        self.store = store
        self.pipeline = pipeline
        # Async callers get their own pool, since calls that wait for approval would starve the
        # loop's. Their batches wait for threads too, so those come from another.
        self._callers = PerProcess(lambda: ThreadPoolExecutor(MAX_THREADS, "sandbox-call"))
        self._readers = PerProcess(lambda: ThreadPoolExecutor(MAX_THREADS, "sandbox-batch"))
        self._under_way: set[Scope] = set()

    def results(
        self, run: RunState, calls: Sequence[ToolCall], key: str | None, scope: Scope
    ) -> list[Result]:
        pipeline = self.pipeline
        batch = [self._receive(run, call, scope, key, n) for n, call in enumerate(calls)]
        with scope.deferring_interrupts():
            if len(batch) > 1:
                return self._in_order(pipeline, batch, scope)
            return [_finish(_take(pipeline, received)) for received in batch]

    def carry_on(self, state: Received | Waiting) -> Result:
        with state.scope.deferring_interrupts():
            return _finish(_take(self.pipeline, state))

    def hold(self, run: RunState, call: ToolCall) -> Result:
        return self.carry_on(replace(self._receive(run, call, Scope()), held=True))

    def refuse(self, run: RunState, call: ToolCall, status: Status, content: str) -> Result:
        return self.carry_on(replace(self._receive(run, call, Scope()), refused=(status, content)))

    async def aresults(
        self, run: RunState, calls: Sequence[ToolCall], key: str | None
    ) -> list[Result]:
        import asyncio

        if len(self._under_way) < MAX_BATCHES:
            return await self.in_thread(lambda scope: self.results(run, calls, key, scope))
        # These are logged without the key, so that a repeat can still run.
        refusals = (self.refuse(run, call, Status.LIMIT, _OVERLOADED) for call in calls)
        return await asyncio.to_thread(list, refusals)

    async def in_thread(self, work: Callable[[Scope], T]) -> T:
        """Runs the one synchronous gate for an async caller, who may cancel it."""
        import asyncio

        loop = asyncio.get_running_loop()
        scope = Scope(loop)
        in_context = contextvars.copy_context().run
        future = loop.run_in_executor(self._callers.get(), in_context, work, scope)
        self._under_way.add(scope)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            scope.cancel()
            await asyncio.wait([future], timeout=_WIND_DOWN)
            raise
        finally:
            self._under_way.discard(scope)

    def close(self) -> None:
        for pool in filter(None, (self._callers.pop(), self._readers.pop())):
            pool.shutdown(wait=False)
        self.pipeline.consent.close()

    def _receive(
        self, run: RunState, call: ToolCall, scope: Scope, key: str | None = None, position: int = 0
    ) -> Received:
        if call.name not in (registry := self.pipeline.registry).offers:
            call = replace(call, name=registry.policy_name(call.name))
        if key is None:
            return Received(new_id(), run, call, scope)
        return Received(keyed_id(run.id, key, position), run, call, scope, after=0)

    def _in_order(self, pipeline: Pipeline, batch: list[Received], scope: Scope) -> list[Result]:
        """Steps 1 to 4 stay in this thread, so prompts, budgets and the log keep the order."""
        order = Order()
        results: list[Result | Future[Result]] = []
        try:
            for received in batch:
                turn = order.turn(pipeline.registry.judge.keeps_order(received.sent.name))
                turn.wait()
                if len(results) >= SIDE_BY_SIDE:
                    _awaited(results[-SIDE_BY_SIDE])
                steps = _take(pipeline, replace(received, held=True) if turn.held else received)
                if result := next(steps):
                    turn.end(result)
                    results.append(result)
                elif turn.alone or received is batch[-1]:  # no thread is needed
                    results.append(_finish(steps, turn))
                else:
                    in_context = contextvars.copy_context().run
                    results.append(self._readers.get().submit(in_context, _finish, steps, turn))
            return list(map(_awaited, results))
        except BaseException:
            scope.cancel()
            raise


def _take(pipeline: Pipeline, state: Received | Waiting) -> Iterator[Result | None]:
    # The application may be without OpenTelemetry, or still be importing it.
    if not hasattr(trace := sys.modules.get("opentelemetry.trace"), "use_span"):
        return pipeline.take(state)
    from sandbox.gate.tracing import traced

    return traced(trace, pipeline, state)


def _finish(steps: Iterator[Result | None], turn: Turn | None = None) -> Result:
    result = None
    try:
        result = next(filter(None, steps))
        return result
    finally:
        if turn is not None:
            turn.end(result)


def _awaited(result: Result | Future[Result]) -> Result:
    return result if isinstance(result, Result) else result.result()
