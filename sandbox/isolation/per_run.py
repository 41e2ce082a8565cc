"""Things that belong to one run, such as a server process or a Python session."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol
from weakref import WeakValueDictionary

from sandbox.errors import IsolationError
from sandbox.forks import PerProcess

IDLE_SECONDS = 900
MOST_RUNS = 32

log = logging.getLogger(__name__)


class Closable(Protocol):
    def close(self) -> None: ...


class _Activity:
    last_used = 0.0


# A run is idle only if none of its things is in use, since one may be running inside another.
_activities: WeakValueDictionary[str, _Activity] = WeakValueDictionary()


class _Entry[T: Closable]:
    def __init__(self, thing: T, run_id: str) -> None:
        self.thing = thing
        self.users = 0
        self.activity = _activities.setdefault(run_id, _Activity())


class _Table[T: Closable]:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_run: dict[str, _Entry[T]] = {}
        self.timer: threading.Timer | None = None


class PerRun[T: Closable]:
    """Keeps one thing for each run, and closes it with the run, the executor or an idle time.

    Beyond `most` runs, that of the run that has been idle longest is closed to make room.
    """

    def __init__(self, idle: float = IDLE_SECONDS, most: int = MOST_RUNS) -> None:
        self._idle, self._most = idle, most
        self._tables: PerProcess[_Table[T]] = PerProcess(_Table)
        self._is_closed = False

    @contextmanager
    def use(self, run_id: str, make: Callable[[], T]) -> Iterator[T]:
        """The run's thing, which is not idle meanwhile.

        `make` runs under a lock, so it must be quick: let the thing start its process on first use.
        """
        table = self._tables.get()
        with table.lock:
            if self._is_closed:
                raise IsolationError("the executor was closed")
            entry = table.by_run.get(run_id) or table.by_run.setdefault(
                run_id, _Entry(make(), run_id)
            )
            entry.users += 1
            surplus = self._take_idle(table, 0, len(table.by_run) - self._most)
            self._set_timer(table)
        try:
            _close(surplus)
            yield entry.thing
        finally:
            with table.lock:
                entry.users -= 1
                entry.activity.last_used = time.monotonic()

    def has(self, run_id: str) -> bool:
        return run_id in self._tables.get().by_run

    def end_run(self, run_id: str) -> None:
        """Close the run's thing, even if a call is using it. A later call gets a new one."""
        if table := self._tables.peek():
            with table.lock:
                entry = table.by_run.pop(run_id, None)
                self._set_timer(table)
            _close([entry] if entry else [])

    def close(self) -> None:
        self._is_closed = True
        if table := self._tables.peek():
            with table.lock:
                everything, table.by_run = list(table.by_run.values()), {}
                self._set_timer(table)
            _close(everything)

    def _take_idle(self, table: _Table[T], seconds: float, most: int) -> list[_Entry[T]]:
        if most <= 0:
            return []
        cutoff = time.monotonic() - seconds
        unused = sorted(
            (e.activity.last_used, run) for run, e in table.by_run.items() if not e.users
        )
        return [table.by_run.pop(run) for used, run in unused[:most] if used <= cutoff]

    def _set_timer(self, table: _Table[T]) -> None:
        if table.by_run and not table.timer:
            table.timer = threading.Timer(self._idle / 10, self._sweep, [table])
            table.timer.name, table.timer.daemon = "sandbox-idle", True
            table.timer.start()
        elif table.timer and not table.by_run:
            table.timer.cancel()
            table.timer = None

    def _sweep(self, table: _Table[T]) -> None:
        with table.lock:
            expired = self._take_idle(table, self._idle, len(table.by_run))
            table.timer = None
            self._set_timer(table)
        _close(expired)


def _close[T: Closable](ended: list[_Entry[T]]) -> None:
    for entry in ended:
        try:
            entry.thing.close()
        except Exception:
            log.exception("Something that belonged to a run could not be closed")
