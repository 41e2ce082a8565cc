"""What all framework adapters share: one run, what it has heard, and the order of its calls."""

import asyncio
import threading
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial

from sandbox.executor import Executor
from sandbox.gate.ordering import Order, Turn
from sandbox.gate.recorder import keyed_id
from sandbox.models import JsonObject, Result, Status, ToolCall
from sandbox.run import Run
from sandbox.tools.wire import read_tool_calls

ATTACHMENT = "The model was shown a file or an image."


@dataclass(frozen=True)
class FrameworkCall:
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
        self.keeps_order = executor.keeps_order
        self._lock = threading.Lock()
        self._order_lock = threading.Lock()
        self._order = lru_cache(64)(lambda reply: Order())
        events = list(run.events())
        self._known = {(event.kind == "user", hash(event.text)) for event in events}
        self._ended = {event.call.id for event in events if event.call}

    def has_ended(self, key: str | None) -> bool:
        return key is not None and keyed_id(self.run.id, key, 0) in self._ended

    def call(self, sent: FrameworkCall, texts: Iterable[tuple[bool, str]]) -> Result:
        turn, result = self._turn(sent), None
        try:
            self._hear(texts)
            turn.wait()
            if turn.held:
                result = self.run.hold(sent.call, key=sent.key, behind=turn.behind)
            else:
                [result] = self.run.results([sent.call], key=sent.key)
            return result
        finally:
            self._end(turn, result)

    async def acall(self, sent: FrameworkCall, texts: Iterable[tuple[bool, str]]) -> Result:
        turn, result = self._turn(sent), None
        try:
            await asyncio.to_thread(self._hear, texts)
            for future, timeout in turn.waits():
                await asyncio.wait([asyncio.wrap_future(future)], timeout=timeout)
            if turn.held:
                hold = partial(self.run.hold, sent.call, key=sent.key, behind=turn.behind)
                result = await asyncio.to_thread(hold)
            else:
                [result] = await self.run.aresults([sent.call], key=sent.key)
            return result
        finally:
            self._end(turn, result)

    def _hear(self, texts: Iterable[tuple[bool, str]]) -> None:
        """Tell the run what the model has read. Each text is flagged true if the user wrote it.

        Other text is untrusted, unless it is a result of this run, which knows what that is worth.
        """
        with self._lock:
            for by_user, text in texts:
                if text and (mark := (by_user, hash(self.run.scrub(text)))) not in self._known:
                    (self.run.add_user_message if by_user else self.run.add_untrusted)(text)
                    self._known.add(mark)

    def _turn(self, sent: FrameworkCall) -> Turn:
        with self._order_lock:
            order = self._order(sent.reply)
        earlier = {place: self.keeps_order(name) for place, name in sent.earlier.items()}
        return order.turn(self.keeps_order(sent.name), sent.position, earlier)

    def _end(self, turn: Turn, result: Result | None) -> None:
        if result is not None:
            self._known.add((False, hash(result.content)))
            if result.status is not Status.PENDING:
                self._ended.add(result.id)
        turn.end(result)
