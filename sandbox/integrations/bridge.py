"""What all framework adapters share: one run, what it has heard, and the order of its calls."""

import asyncio
import threading
from collections.abc import Hashable, Iterable, Mapping
from concurrent.futures import wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import lru_cache

from sandbox.executor import Executor
from sandbox.integrations.ordering import Batch, Turn
from sandbox.models import JsonObject, Result, Status, ToolCall
from sandbox.run import Run
from sandbox.store import runs
from sandbox.tools.wire import read_tool_calls

ATTACHMENT = "The model was shown a file or an image."


@dataclass(frozen=True)
class Request:
    """One call, and where it stands in the model's reply."""

    name: str
    arguments: object
    call_id: str | None
    reply: Hashable  # the same for all calls of one reply
    position: int | None = None  # None: the framework starts the calls in their order
    earlier: Mapping[int, str] = field(default_factory=dict)  # the gated tools called before it
    key: str | None = None  # the same when the framework replays the call

    @property
    def call(self) -> ToolCall:
        function = {"name": self.name, "arguments": self.arguments}
        return read_tool_calls([{"id": self.call_id, "function": function}])[0]


class Bridge:
    def __init__(self, executor: Executor, run: Run) -> None:
        self.run = run
        self.tools: list[JsonObject] = [schema["function"] for schema in executor.schemas()]
        self.names = {tool["name"] for tool in self.tools}
        self.has_effects = executor.registry.judge.has_effects
        self._keeps_order = executor.registry.judge.keeps_order
        self._scrub = executor.registry.secrets.scrub
        self._lock = threading.Lock()
        self._batch_lock = threading.Lock()
        self._batch = lru_cache(64)(lambda reply: Batch())
        self._known = {
            (event.kind == "user", hash(event.text))
            for event in runs.events(executor.store.database.read, run.id)
        }

    def call(self, request: Request, texts: Iterable[tuple[bool, str]]) -> Result:
        with self._turn(request) as turn:
            self._hear(texts)
            for future, timeout in turn.waits():
                wait([future], timeout)
            if turn.held:
                return self._ended(turn, self.run.hold(request.call))
            return self._ended(turn, *self.run.results([request.call], key=request.key))

    async def acall(self, request: Request, texts: Iterable[tuple[bool, str]]) -> Result:
        with self._turn(request) as turn:
            await asyncio.to_thread(self._hear, texts)
            for future, timeout in turn.waits():
                await asyncio.wait([asyncio.wrap_future(future)], timeout=timeout)
            if turn.held:
                return self._ended(turn, await asyncio.to_thread(self.run.hold, request.call))
            return self._ended(turn, *await self.run.aresults([request.call], key=request.key))

    def _hear(self, texts: Iterable[tuple[bool, str]]) -> None:
        """Tell the run what the model has read. Each text is flagged true if the user wrote it.

        Other text is untrusted, unless it is a result of this run, which knows what that is worth.
        """
        with self._lock:
            for by_user, text in texts:
                if text and (mark := (by_user, hash(self._scrub(text)))) not in self._known:
                    (self.run.add_user_message if by_user else self.run.add_untrusted)(text)
                    self._known.add(mark)

    def _turn(self, request: Request) -> AbstractContextManager[Turn]:
        with self._batch_lock:
            batch = self._batch(request.reply)
        earlier = {place: self._keeps_order(name) for place, name in request.earlier.items()}
        return batch.turn(self._keeps_order(request.name), request.position, earlier)

    def _ended(self, turn: Turn, result: Result) -> Result:
        turn.pending = result.status == Status.PENDING
        self._known.add((False, hash(result.content)))
        return result
