"""Bounds how many calls run at once, and how many wait for their turn."""

import os
import threading

from sandbox.scope import Scope

MOST_RUNNING = 64
MOST_WAITING = 1_024


class Capacity:
    def __init__(self) -> None:
        self._reset()

    def enter(self, scope: Scope) -> bool:
        """False if too many are waiting, or if the call is cancelled while it waits."""
        if self._pid != os.getpid():
            self._reset()
        with self._changed:
            if self._waiting >= MOST_WAITING:
                return False
            self._waiting += 1
            try:
                while self._running >= MOST_RUNNING and not scope.cancelled:
                    self._changed.wait(0.1)
            finally:
                self._waiting -= 1
            if scope.cancelled:
                return False
            self._running += 1
            return True

    def leave(self) -> None:
        with self._changed:
            self._running -= 1
            if self._waiting:
                self._changed.notify()

    def _reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._running = self._waiting = 0
        self._pid = os.getpid()
