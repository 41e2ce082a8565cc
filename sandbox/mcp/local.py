"""Carries the SDK's messages to and from a local server, one JSON text a line."""

import asyncio
import math
import queue
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress

import anyio
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCNotification, JSONRPCRequest, jsonrpc_message_adapter

from sandbox.isolation.backend import Program
from sandbox.mcp.link import Link, Quota, Streams
from sandbox.models import JsonObject

_CLOSING_SECONDS = 1
_LISTENING = "notifications/subscriptions/acknowledged"


class LocalLink(Link):
    """Threads do the reading and writing, since not every system's loop can wait on a pipe."""

    def __init__(self, program: Program, output: int) -> None:
        self._program = program
        self._output = output
        self._quota = Quota(output)
        self._has_flooded = self._has_ended = False
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []

    @asynccontextmanager
    async def transport(self, on_list_changed: Callable[[], object]) -> AsyncIterator[Streams]:
        # The quota bounds what can pile up here.
        arrived, incoming = anyio.create_memory_object_stream[SessionMessage | Exception](math.inf)
        outgoing, leaving = anyio.create_memory_object_stream[SessionMessage]()
        loop = asyncio.get_running_loop()

        def hand_over(message: SessionMessage | None) -> None:
            with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                arrived.send_nowait(message) if message else arrived.close()

        def deliver(message: SessionMessage | None) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(hand_over, message)

        async def send_all() -> None:
            async for sent in leaving:
                if isinstance(sent.message, JSONRPCRequest):
                    self._quota = Quota(self._output)
                text = sent.message.model_dump_json(by_alias=True, exclude_unset=True)
                self._outgoing.put(text.encode() + b"\n")

        for work in (lambda: self._read(deliver, on_list_changed), self._write):
            self._threads.append(threading.Thread(target=work, name="sandbox-server", daemon=True))
            self._threads[-1].start()
        with arrived, incoming, outgoing, leaving:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(send_all)
                yield incoming, outgoing
                tasks.cancel_scope.cancel()

    def use_secrets(self, secrets: Mapping[str, str]) -> None:
        self._program.use_secrets(secrets)

    def is_current(self) -> bool:
        return not self._has_ended and self._program.is_current()

    def take_limit(self) -> str | None:
        return "output" if self._has_flooded else self._program.limit

    def take_connections(self) -> tuple[JsonObject, ...]:
        return self._program.take_connections()

    def last_errors(self) -> str:
        return self._program.last_errors()

    def close(self) -> None:
        self._program.kill()
        self._outgoing.put(b"")
        for thread in set(self._threads) - {threading.current_thread()}:  # a finalizer's
            thread.join(_CLOSING_SECONDS)
        if not self._threads:
            self._program.output.close()
        self._program.close()

    def _read(
        self,
        deliver: Callable[[SessionMessage | None], None],
        on_list_changed: Callable[[], object],
    ) -> None:
        with suppress(OSError), self._program.output as lines:
            while line := lines.readline(Quota(self._output).bytes + 1):
                if not self._quota.admits(line):
                    self._has_flooded = True
                    break
                try:
                    message = jsonrpc_message_adapter.validate_json(line, by_name=False)
                except ValueError:
                    continue  # many servers print a banner or a log line here
                if not isinstance(message, JSONRPCNotification) or message.method == _LISTENING:
                    deliver(SessionMessage(message))
                elif message.method == "notifications/tools/list_changed":
                    on_list_changed()  # at once, so that it is known before the answer after it
        self._has_ended = True
        self._program.kill()
        deliver(None)

    def _write(self) -> None:
        with suppress(OSError, ValueError):  # the reader finds that it has ended
            while data := self._outgoing.get():
                self._program.write(data)
