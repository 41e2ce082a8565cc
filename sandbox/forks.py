"""Keeps an executor usable in a host that forks, as gunicorn and multiprocessing do.

A child of a fork has none of its parent's threads, and must leave its parent's processes,
connections and locks alone.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol


class PerProcess[T]:
    """A value that each process makes for itself, once, when it first needs it.

    A child keeps its parent's value unused, so that no finalizer closes what the parent has open.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, T] = {}
        self._locks: dict[int, threading.Lock] = {}

    def get(self) -> T:
        pid = os.getpid()
        if (value := self._values.get(pid)) is None:
            with self._locks.setdefault(pid, threading.Lock()):
                if (value := self._values.get(pid)) is None:
                    value = self._values[pid] = self._make()
        return value

    def peek(self) -> T | None:
        """This process's value, if it has made one."""
        return self._values.get(os.getpid())

    def pop(self) -> T | None:
        """Forget this process's value, and return it to be closed."""
        return self._values.pop(os.getpid(), None)


class ForkAware(Protocol):
    """Something that must act at the fork itself, such as by closing a descriptor in the child."""

    def before_fork(self) -> None: ...

    def after_fork(self, in_child: bool) -> None: ...


_registered: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_prepared: list[ForkAware] = []
_forking = threading.Lock()


def register(listener: ForkAware) -> None:
    """Call its two methods around every fork, for as long as it lives."""
    with _forking:
        _registered.add(listener)


def _before() -> None:
    _forking.acquire()
    for listener in list(_registered):
        listener.before_fork()
        _prepared.append(listener)


def _after(in_child: bool) -> None:
    try:
        while _prepared:
            _prepared.pop().after_fork(in_child)
    finally:
        _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before, after_in_parent=lambda: _after(False), after_in_child=lambda: _after(True)
    )
