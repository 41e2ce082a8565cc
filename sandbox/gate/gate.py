"""What an executor and its runs share: the store, the pipeline in force, and threads for calls."""

import contextvars
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from sandbox.approvals import Approver
from sandbox.errors import InvalidArguments
from sandbox.forks import PerProcess
from sandbox.gate.ordering import MOST_TOGETHER, Order, Turn
from sandbox.gate.pipeline import Pipeline
from sandbox.gate.recorder import keyed_id, new_id
from sandbox.gate.states import Received, RunState, Waiting
from sandbox.gate.watcher import Watcher
from sandbox.models import Result, Status, ToolCall
from sandbox.redaction import map_text
from sandbox.registry import Registry
from sandbox.scope import Scope
from sandbox.store import Change, Entry, Store
from sandbox.tools.arguments import parse

SIDE_BY_SIDE = 8
MAX_THREADS = 256
MAX_BATCHES = 10_000  # of async callers, under way or queued
_WIND_DOWN = 2.0  # seconds for a cancelled call to end its worker and write its record
_OVERLOADED = "Too many calls are waiting, so this one did not run. Try it again later."
_NOT_PERMITTED = "This call did not run: its caller may no longer make calls."
_HOLDS_SECRET = "The arguments hold one of the run's secrets. Leave it out."  # nosec B105

T = TypeVar("T")
Permitted = Callable[[], bool] | None
Batch = list[Received | Waiting]


class Gate:
    def __init__(self, store: Store, registry: Registry, approver: Approver | None) -> None:
        self.store = store
        self._approver = approver
        self._watcher = PerProcess(partial(Watcher, store))
        self.pipeline = Pipeline(store, registry, approver, self._watcher)
        # Async callers get their own pool, since calls that wait for approval would starve the
        # loop's. Their batches wait for threads too, so those come from another.
        self._callers = PerProcess(lambda: ThreadPoolExecutor(MAX_THREADS, "sandbox-call"))
        self._readers = PerProcess(lambda: ThreadPoolExecutor(MAX_THREADS, "sandbox-batch"))
        self._under_way: set[Scope] = set()

    def results(
        self,
        run: RunState,
        calls: Sequence[ToolCall],
        key: str | None,
        scope: Scope,
        permitted: Permitted = None,
    ) -> list[Result]:
        batch = [self._receive(run, call, scope, key, n) for n, call in enumerate(calls)]
        with scope.deferring_interrupts():
            if len(batch) > 1:
                return self._in_order(batch, scope, permitted)
            return [_finish(self._take(_checked(each, each, permitted))) for each in batch]

    def carry_on(self, state: Received | Waiting) -> Result:
        with state.scope.deferring_interrupts():
            return _finish(self._take(state))

    def hold(self, run: RunState, call: ToolCall, key: str | None, behind: Sequence[str]) -> Result:
        received = self._receive(run, call, Scope(), key)
        with received.scope.deferring_interrupts():
            if 0 < len(behind) < MOST_TOGETHER and self.pipeline.request_ahead(received, behind):
                return _finish(self._take(Waiting(received.id, run, received.scope, held=True)))
            return _finish(self._take(replace(received, held=True)))

    def refuse(self, run: RunState, call: ToolCall, status: Status, content: str) -> Result:
        return self.carry_on(replace(self._receive(run, call, Scope()), refused=(status, content)))

    async def aresults(
        self, run: RunState, calls: Sequence[ToolCall], key: str | None, permitted: Permitted
    ) -> list[Result]:
        import asyncio

        if len(self._under_way) < MAX_BATCHES:
            return await self.in_thread(partial(self.results, run, calls, key, permitted=permitted))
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

    def scrub(self, run: RunState, text: str) -> str:
        text = self.pipeline.recorder.scrub(text)
        return run.scrubber.text(text) if run.scrubber else text

    def swap(self, registry: Registry) -> None:
        """Later calls go by this registry. The old one closes when its last call has ended."""
        old, new = self.pipeline, Pipeline(self.store, registry, self._approver, self._watcher)
        body = {"policy": registry.policy.digest, "policy_path": str(registry.policy.path)}
        self.store.commit(Change([Entry("reload", "", body)], durable=True))
        self.pipeline = old.successor = new
        self._watcher.get().replaced.append(old)

    def close(self) -> None:
        for pool in filter(None, (self._callers.pop(), self._readers.pop())):
            pool.shutdown(wait=False)
        if watcher := self._watcher.peek():
            watcher.close()
        self.pipeline.close()

    def _receive(
        self, run: RunState, call: ToolCall, scope: Scope, key: str | None = None, position: int = 0
    ) -> Received:
        if call.name not in (registry := self.pipeline.registry).offers:
            call = replace(call, name=registry.policy_name(call.name))
        refused = None
        if run.scrubber is not None and (clean := _scrubbed(call, run.scrubber.text)):
            call, refused = clean, (Status.DENIED, _HOLDS_SECRET)
        if key is None:
            return Received(new_id(), run, call, scope, refused=refused)
        return Received(keyed_id(run.id, key, position), run, call, scope, after=0, refused=refused)

    def _in_order(self, sent: list[Received], scope: Scope, permitted: Permitted) -> list[Result]:
        """Steps 1 to 4 stay in this thread, so prompts, budgets and the log keep the order."""
        order, batch = Order(), Batch(sent)
        results: list[Result | Future[Result]] = []
        try:
            for position, received in enumerate(sent):
                turn = order.turn(self.pipeline.registry.judge.keeps_order(received.sent.name))
                turn.wait()
                if len(results) >= SIDE_BY_SIDE:
                    _awaited(results[-SIDE_BY_SIDE])
                state = _checked(received, batch[position], permitted)
                state = replace(state, scope=scope.part(), held=turn.held)
                if isinstance(state, Received):
                    state = replace(state, ask_for_rest=partial(self._ask_ahead, batch, position))
                steps = self._take(state)
                if result := next(steps):
                    turn.end(result)
                    results.append(result)
                elif turn.alone or received is sent[-1]:  # no thread is needed
                    results.append(_finish(steps, turn))
                else:
                    in_context = contextvars.copy_context().run
                    results.append(self._readers.get().submit(in_context, _finish, steps, turn))
            return list(map(_awaited, results))
        except BaseException:
            scope.cancel()
            raise

    def _ask_ahead(self, batch: Batch, position: int, pending_id: str) -> None:
        """Make the requests of the calls behind a pending one, so that a person sees them all."""
        pipeline, behind = self.pipeline, [pending_id]
        for later in range(position + 1, min(len(batch), position + MOST_TOGETHER)):
            if isinstance(state := batch[later], Waiting):
                return  # an earlier call has done this
            if pipeline.registry.judge.keeps_order(state.sent.name):
                if pipeline.request_ahead(state, behind):
                    batch[later] = Waiting(state.id, state.run, state.scope, ask=True)
                elif state.after is None:
                    return  # with no key, a held call never runs, so nothing can follow it
                behind = [*behind, state.id]

    def _take(self, state: Received | Waiting) -> Iterator[Result | None]:
        # The application may be without OpenTelemetry, or still be importing it.
        if not hasattr(trace := sys.modules.get("opentelemetry.trace"), "use_span"):
            return self.pipeline.take(state)
        from sandbox.gate.tracing import traced

        return traced(trace, self.pipeline, state)


def _checked(sent: Received, state: Received | Waiting, permitted: Permitted) -> Received | Waiting:
    if permitted is None or permitted():
        return state
    # It is logged without its key, so that another caller can still make it.
    return replace(sent, id=new_id(), after=None, refused=(Status.DENIED, _NOT_PERMITTED))


def _scrubbed(call: ToolCall, scrub: Callable[[str], str]) -> ToolCall | None:
    """The call without the secrets that it holds. None if it holds none."""
    arguments = call.arguments if isinstance(call.arguments, str) else None
    with suppress(InvalidArguments):
        arguments = parse(call.arguments)
    parts = [call.name, arguments, call.provider_id]
    if (clean := map_text(parts, scrub)) == parts:
        return None
    return replace(call, name=clean[0], arguments=clean[1], provider_id=clean[2])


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
