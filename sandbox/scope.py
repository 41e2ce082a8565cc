"""Ties a call, which runs in a thread, to whoever waits for it and may cancel it."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")


class Scope:
    """`loop` is the event loop of an async caller."""

    def __init__(self, loop: "AbstractEventLoop | None" = None) -> None:
        self.loop = loop
        self.cancelled = False
        self._stops: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            for stop in self._stops:
                stop()

    @contextmanager
    def on_cancel(self, stop: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._stops.append(stop)
            if self.cancelled:
                stop()
        try:
            yield
        finally:
            with self._lock:
                self._stops.remove(stop)

    def wait_for(self, awaitable: Awaitable[T], timeout: float | None = None) -> T:
        """Await on the caller's loop, to which its live objects belong, or else on a new one.

        Raises `concurrent.futures.CancelledError` if the scope is cancelled meanwhile.
        """
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        waiting = asyncio.wait_for(awaitable, timeout)
        if self.loop is None:
            # A thread of its own, since a sync caller may itself be inside a running loop.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(asyncio.run, waiting).result()
        future = asyncio.run_coroutine_threadsafe(waiting, self.loop)
        with self.on_cancel(future.cancel):
            return future.result()
