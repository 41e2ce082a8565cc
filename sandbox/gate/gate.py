"""What an executor and its runs share: the store, the pipeline in force, and threads for calls."""

import contextvars
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sandbox.approvals import Approver
from sandbox.errors import InvalidArguments
from sandbox.forks import PerProcess
from sandbox.gate.batch import Batch
from sandbox.gate.ordering import MOST_TOGETHER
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

MAX_THREADS = 256
MAX_BATCHES = 10_000  # of async callers, under way or queued
_WIND_DOWN = 2.0  # seconds for a cancelled call to end its worker and write its record
_OVERLOADED = "Too many calls are waiting, so this one did not run. Try it again later."
_NOT_PERMITTED = "This call did not run: its caller may no longer make calls."
_HOLDS_SECRET = "The arguments hold one of the run's secrets. Leave it out."  # nosec B105

Permitted = Callable[[], bool] | None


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
                refusal = partial(_refusal, permitted)
                return Batch(self, self._readers.get(), batch, scope).results(refusal)
            return [self._result(_refusal(permitted, each) or each) for each in batch]

    def carry_on(self, state: Received | Waiting) -> Result:
        with state.scope.deferring_interrupts():
            return self._result(state)

    def hold(self, run: RunState, call: ToolCall, key: str | None, behind: Sequence[str]) -> Result:
        received = self._receive(run, call, Scope(), key)
        with received.scope.deferring_interrupts():
            if 0 < len(behind) < MOST_TOGETHER and self.pipeline.request_ahead(received, behind):
                return self._result(Waiting(received.id, run, received.scope, held=True))
            return self._result(replace(received, held=True))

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

    async def in_thread[T](self, work: Callable[[Scope], T]) -> T:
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

    def _result(self, state: Received | Waiting) -> Result:
        return next(filter(None, self.take(state)))

    def take(self, state: Received | Waiting) -> Iterator[Result | None]:
        # The application may be without OpenTelemetry, or still be importing it.
        if not hasattr(trace := sys.modules.get("opentelemetry.trace"), "use_span"):
            return self.pipeline.take(state)
        from sandbox.gate.tracing import traced

        return traced(trace, self.pipeline, state)


def _refusal(permitted: Permitted, call: Received) -> Received | None:
    if permitted is None or permitted():
        return None
    # It is logged without its key, so that another caller can still make it.
    return replace(call, id=new_id(), after=None, refused=(Status.DENIED, _NOT_PERMITTED))


def _scrubbed(call: ToolCall, scrub: Callable[[str], str]) -> ToolCall | None:
    """The call without the secrets that it holds. None if it holds none."""
    arguments: object = call.arguments if isinstance(call.arguments, str) else None
    with suppress(InvalidArguments):
        arguments = parse(call.arguments)
    parts = [call.name, arguments, call.provider_id]
    if (clean := map_text(parts, scrub)) == parts:
        return None
    return replace(call, name=clean[0], arguments=clean[1], provider_id=clean[2])
