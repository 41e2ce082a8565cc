"""One conversation, with its budget and what it has read."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

from sandbox.approvals import Stop, Stops
from sandbox.gate.gate import Gate, Permitted
from sandbox.gate.recorder import keyed_id
from sandbox.gate.states import RunState, Waiting
from sandbox.gate.waiting import drop, pauses, standing
from sandbox.models import Event, Json, JsonObject, Result, Status, ToolCall
from sandbox.redaction import map_text
from sandbox.scope import Scope
from sandbox.store import calls, requests, runs
from sandbox.store.stops import ANY
from sandbox.text import one_line
from sandbox.tools.wire import read_tool_calls, tool_messages

if TYPE_CHECKING:
    from sandbox.workspace import Changes


class Transcript:
    """An agent's history. It is kept in the store for `resume`, and is no part of the log."""

    def __init__(self, gate: Gate, run: RunState) -> None:
        self._gate = gate
        self._run = run
        self._run_id = run.id

    def append(self, items: list[Json]) -> None:
        scrubbed = map_text(items, partial(self._gate.scrub, self._run))
        with Scope().deferring_interrupts():
            runs.append_transcript(self._gate.store, self._run_id, scrubbed)

    def load(self) -> list[Json]:
        return [item for _, item in self.since(0)]

    def since(self, number: int) -> list[tuple[int, Json]]:
        """The items of later appends. Each comes with the number of its append, from 1."""
        return runs.load_transcript(self._gate.store, self._run_id, number)


class Run:
    """Comes from `Executor.start` or `Executor.resume`.

    With a `key`, repeating a call or a batch runs nothing twice: a finished call gives its stored
    result, a waiting one proceeds, and one that was held back takes its turn.
    """

    def __init__(self, gate: Gate, state: RunState) -> None:
        self.id = state.id
        self.transcript = Transcript(gate, state)
        self._gate = gate
        self._store = gate.store
        self._state = state

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Run {self.id}>"

    @property
    def context(self) -> JsonObject:
        return copy.deepcopy(self._state.context)

    @property
    def changes(self) -> Changes:
        """What the run has changed in its private copy, under `workspace: copy`."""
        from sandbox.workspace import Changes

        return Changes(self._store, self.id)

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
        return tool_messages(sent, self.results(sent, key=key))

    def results(
        self, calls: Sequence[ToolCall], *, key: str | None = None, permitted: Permitted = None
    ) -> list[Result]:
        """Calls without effects run side by side. One with effects runs alone, in its place.

        `permitted` is asked before each call, which is denied if it says no.
        """
        return self._gate.results(self._state, calls, key, Scope(), permitted)

    def proceed(self, call_id: str) -> Result:
        """Run a waiting call if it has been approved. Otherwise, say how it stands."""
        return self._proceed(call_id, Scope())

    def deny(self, call: ToolCall, reason: str) -> Result:
        """Log a call that the caller itself will not run. `reason` is for the model."""
        return self._gate.refuse(self._state, call, Status.DENIED, reason)

    def hold(self, call: ToolCall, *, key: str | None = None, behind: Sequence[str] = ()) -> Result:
        """Log a call that does not run because earlier ones of its turn wait for approval.

        If `behind` has their ids, and this call needs approval too, its request is made now.
        """
        return self._gate.hold(self._state, call, key, behind)

    def drop(self, key: str, position: int) -> Result:
        """Give up one call of the batch with this key, and say how it stands."""
        with Scope().deferring_interrupts():
            return drop(self._store, keyed_id(self.id, key, position))

    async def acall(self, name: str, arguments: object = None, *, key: str | None = None) -> Result:
        return (await self.aresults([ToolCall(str(name), arguments)], key=key))[0]

    async def aexecute(self, tool_calls: object, *, key: str | None = None) -> list[JsonObject]:
        sent = read_tool_calls(tool_calls)
        return tool_messages(sent, await self.aresults(sent, key=key))

    async def aresults(
        self, calls: Sequence[ToolCall], *, key: str | None = None, permitted: Permitted = None
    ) -> list[Result]:
        return await self._gate.aresults(self._state, calls, key, permitted)

    async def aproceed(self, call_id: str) -> Result:
        return await self._gate.in_thread(partial(self._proceed, call_id))

    @property
    def pending(self) -> list[Result]:
        """The calls that wait for an answer, or for `proceed` to act on one."""
        with Scope().deferring_interrupts():
            calls.settle(self._store)
            return [standing(record) for record in requests.of_run(self._store.read, self.id)]

    @property
    def stopped(self) -> Stop | None:
        """The stop, if any, that refuses every call of this run."""
        found = Stops(self._store).on(self.id, ANY)
        return next((s for s in found if s.concerns(self.id, ANY, self._state.context)), None)

    def close(self) -> None:
        """End the run's sessions, background commands and servers. It can still be resumed."""
        with Scope().deferring_interrupts():
            self._gate.pipeline.registry.end_run(self.id)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until every request of this run is answered or expired. False if time runs out."""
        return any(not requests.unanswered(self._store.read, {}, self.id) for _ in pauses(timeout))

    def events(self, after: int = 0) -> Iterator[Event]:
        """What has entered the run, as the log has it."""
        return runs.events(self._store.read, self.id, after)

    def scrub(self, text: str) -> str:
        """The text without any secret that this run knows of."""
        return self._gate.scrub(self._state, text)

    def _add(self, kind: str, text: str) -> None:
        if not isinstance(text, str):
            raise TypeError(f"Expected text, not {type(text).__name__}.")
        with Scope().deferring_interrupts():
            runs.add_text(self._store, self.id, kind, self.scrub(text))

    def _proceed(self, call_id: str, scope: Scope) -> Result:
        return self._gate.carry_on(Waiting(one_line(call_id[:80]), self._state, scope, alone=True))
