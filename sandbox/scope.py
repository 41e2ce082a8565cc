"""Ties a call, which runs in a thread, to whoever waits for it and may cancel it."""

import _signal  # type: ignore[import-not-found]  # `signal` spends 10 µs a call on its enums
import _thread
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from sandbox.grants import Destination


# The signals whose handlers commonly raise: Ctrl-C, shutdown, and time limits such as Celery's.
_INTERRUPTS = [
    getattr(_signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1")
    if hasattr(_signal, name)
]
_INSIST_SECONDS = 3  # an interrupt that comes this long after the first is raised at once


def _ignore(_: object) -> None:
    pass


class Scope:
    """`loop` is the event loop of an async caller."""

    def __init__(self, loop: AbstractEventLoop | None = None) -> None:
        self.loop = loop
        self.cancelled = False
        self.stopped_by: str | None = None  # the person whose stop concerns this call
        self.secrets: Mapping[str, str] = {}  # that the call's run brought, by name
        self.opened_hosts: tuple[Destination, ...] = ()  # by a person, for the call's run
        # Logs the connections that a process made after its last call had been recorded.
        self.record_late: Callable[[tuple[dict[str, Any], ...]], object] = _ignore
        self.batch: Scope | None = None
        self._stops: list[Callable[[], object]] = []
        self._lock = threading.Lock()
        self._defers = False
        self._interrupt: tuple[BaseException, float] | None = None

    def part(self) -> Scope:
        """For one call of a batch, which is cancelled with the batch, or on its own."""
        part = Scope(self.loop)
        with self._lock:
            part.batch, part.cancelled = self, self.cancelled
            self._stops.append(part.cancel)
        return part

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            for stop in self._stops:
                stop()

    def on_cancel(self, stop: Callable[[], object]) -> AbstractContextManager[None]:
        """Within the `with` block, cancelling calls `stop`."""
        return _OnCancel(self, stop)

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """Hold back what a signal handler raises, cancel the scope, and raise it at the end.

        A KeyboardInterrupt can otherwise strike between any two steps, and leave a lock held.
        """
        if threading.get_ident() != threading.main_thread().ident:
            yield  # handlers run in the main thread alone
            return
        handlers = {n: handler for n in _INTERRUPTS if callable(handler := _signal.getsignal(n))}

        def handle(number: int, frame: object) -> None:
            try:
                handlers[number](number, frame)
            except BaseException as error:
                first = self._interrupt or (error, time.monotonic())
                if not self._defers or time.monotonic() - first[1] > _INSIST_SECONDS:
                    raise
                self._interrupt, self.cancelled = first, True
                _thread.start_new_thread(self.cancel, ())  # this thread may be holding any lock

        try:
            for number in handlers:
                _signal.signal(number, handle)
            self._defers = True
            yield
        finally:
            try:
                for number, handler in handlers.items():
                    if _signal.getsignal(number) is handle:
                        _signal.signal(number, handler)
            finally:
                self._defers = False
            if self._interrupt:
                raise self._interrupt[0]

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """For the application's own code, such as a prompt, which cancelling would not stop."""
        whole = self.batch or self
        if not whole._defers or threading.current_thread() is not threading.main_thread():
            yield
            return
        try:
            whole._defers = False
            if whole._interrupt:
                raise whole._interrupt[0]
            yield
        finally:
            whole._defers = True

    def wait_for[T](self, awaitable: Awaitable[T], timeout: float | None = None) -> T:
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


class _OnCancel:
    """A class, since `contextmanager` costs several times as much on each call."""

    def __init__(self, scope: Scope, stop: Callable[[], object]) -> None:
        self._scope, self._stop = scope, stop

    def __enter__(self) -> None:
        with self._scope._lock:
            self._scope._stops.append(self._stop)
            if self._scope.cancelled:
                self._stop()

    def __exit__(self, *_: object) -> None:
        with self._scope._lock:
            self._scope._stops.remove(self._stop)
