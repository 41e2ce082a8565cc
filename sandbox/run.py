"""One conversation, with its budget and what it has read."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from sandbox.errors import Refusal
from sandbox.gate.attempt import Attempt, RunState, keyed_id, new_id
from sandbox.gate.batch import Batches
from sandbox.gate.recorder import Recorder
from sandbox.gate.threads import Threads
from sandbox.gate.turns import pauses, present
from sandbox.models import Json, JsonObject, Result, ToolCall
from sandbox.scope import Scope
from sandbox.store import Store, calls, runs
from sandbox.store.records import now, select
from sandbox.text import one_line
from sandbox.tools.wire import read_tool_calls, tool_message

if TYPE_CHECKING:
    from sandbox.policy import Judge


@dataclass(frozen=True, slots=True)
class Services:
    """What an executor lends to its runs."""

    store: Store
    judge: "Judge"
    recorder: Recorder
    batches: Batches
    threads: Threads


class Transcript:
    """An agent's history. It is kept in the store for `resume`, and is no part of the log."""

    def __init__(self, services: Services, run_id: str) -> None:
        self._services = services
        self._run_id = run_id

    def append(self, items: list[Json]) -> None:
        scrubbed = self._services.recorder.scrubbed(items)
        runs.append_transcript(self._services.store, self._run_id, scrubbed)

    def load(self) -> list[Json]:
        return [item for _, item in self.since(0)]

    def since(self, number: int) -> list[tuple[int, Json]]:
        """The items of later appends. Each comes with the number of its append, from 1."""
        return runs.load_transcript(self._services.store.database.read, self._run_id, number)


class Run:
    """Comes from `Executor.start` or `Executor.resume`.

    With a `key`, repeating a call or a batch runs nothing twice: a finished call gives its stored
    result, a waiting one proceeds, and one that was held back takes its turn.
    """

    def __init__(self, services: Services, run_id: str, context: JsonObject) -> None:
        self.id = run_id
        self.transcript = Transcript(services, run_id)
        self._services = services
        self._store = services.store
        self._sql = services.store.database.read
        memory = services.judge.memory(context, partial(runs.events, self._sql, run_id))
        self._state = RunState(run_id, context, memory)

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    @property
    def context(self) -> JsonObject:
        return copy.deepcopy(self._state.context)

    def add_user_message(self, text: str) -> None:
        """Later words of the user. They vouch for the addresses and links in them."""
        self._add("user", text)

    def add_untrusted(self, text: str) -> None:
        """Text from elsewhere that you put before the model."""
        self._add("untrusted", text)

    def call(self, name: str, arguments: object = None, *, key: str | None = None) -> Result:
        """`arguments` is a dict, or JSON text."""
        return self.results([ToolCall(str(name), arguments)], key=key)[0]

    def execute(self, tool_calls: object, *, key: str | None = None) -> list[JsonObject]:
        """A model's tool calls in, one tool message for each out."""
        sent = read_tool_calls(tool_calls)
        return list(map(tool_message, sent, self.results(sent, key=key)))

    def results(self, calls: Sequence[ToolCall], *, key: str | None = None) -> list[Result]:
        """Calls without effects run side by side. One with effects runs alone, in its place."""
        return self._results(calls, key, Scope())

    def proceed(self, call_id: str) -> Result:
        """Run a waiting call if it has been approved. Otherwise, say how it stands."""
        return self._proceed(call_id, Scope())

    def deny(self, call: ToolCall, reason: str) -> Result:
        """Log a call that the caller itself will not run. `reason` is for the model."""
        return self._withhold(
            call, partial(self._services.recorder.refuse, refusal=Refusal(reason))
        )

    def hold(self, call: ToolCall) -> Result:
        """Log a call that does not run because an earlier one of its turn waits for approval."""
        return self._withhold(call, self._services.recorder.hold)

    async def acall(self, name: str, arguments: object = None, *, key: str | None = None) -> Result:
        return (await self.aresults([ToolCall(str(name), arguments)], key=key))[0]

    async def aexecute(self, tool_calls: object, *, key: str | None = None) -> list[JsonObject]:
        sent = read_tool_calls(tool_calls)
        return list(map(tool_message, sent, await self.aresults(sent, key=key)))

    async def aresults(self, calls: Sequence[ToolCall], *, key: str | None = None) -> list[Result]:
        if self._services.threads.is_full():
            import asyncio

            # Without the key, so that a repeat can still run.
            attempts = self._attempts(calls, None, Scope())
            return await asyncio.to_thread(self._services.batches.turn_away, attempts)
        return await self._services.threads.run(partial(self._results, calls, key))

    async def aproceed(self, call_id: str) -> Result:
        return await self._services.threads.run(partial(self._proceed, call_id))

    @property
    def pending(self) -> list[Result]:
        """The calls that wait for an answer, or for `proceed` to act on one."""
        calls.settle(self._store)
        waiting = "seq IN (SELECT seq FROM requests WHERE run_id = ?) ORDER BY seq"
        return [present(record) for record in select(self._sql, waiting, self.id)]

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until every request of this run is answered or expired. False if time runs out."""
        unanswered = (
            "SELECT 1 FROM requests WHERE run_id = ? AND status = 'pending' AND expires > ?"
        )
        return any(not self._sql(unanswered, (self.id, now())) for _ in pauses(timeout))

    def _add(self, kind: str, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"Expected text, not {type(text).__name__}.")
        body = {"text": self._services.recorder.scrub(text)}
        with self._store.write() as writer:
            writer.append(kind, self.id, body)

    def _withhold(self, call: ToolCall, record: Callable[[Attempt], Result]) -> Result:
        [attempt] = self._attempts([call], None, Scope())
        return self._services.batches.withhold(attempt, record)

    def _results(self, sent: Sequence[ToolCall], key: str | None, scope: Scope) -> list[Result]:
        with scope.deferring_interrupts():
            return self._services.batches.results(self._attempts(sent, key, scope)) if sent else []

    def _attempts(self, sent: Sequence[ToolCall], key: str | None, scope: Scope) -> list[Attempt]:
        return [
            Attempt(new_id(), self._state, call, scope)
            if key is None
            else Attempt(keyed_id(self.id, key, position), self._state, call, scope, after=0)
            for position, call in enumerate(sent)
        ]

    def _proceed(self, call_id: str, scope: Scope) -> Result:
        # Which tool, and what arguments, is for the stored request to say.
        attempt = Attempt(one_line(call_id[:80]), self._state, ToolCall("", None), scope, after=0)
        with scope.deferring_interrupts():
            return self._services.batches.proceed(attempt)
