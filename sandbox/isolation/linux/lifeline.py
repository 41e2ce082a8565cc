"""Has the kernel kill a process group when the host lets go, however the host dies."""

import fcntl
import os
import signal
import threading
from contextlib import suppress

_held: set["Lifeline"] = set()
_lock = threading.RLock()


class Lifeline:
    """A pipe whose "ready" signal is SIGKILL, addressed to the group.

    Only the host holds its ends, so no worker can undo it. Whichever end closes first makes the
    other ready. The kernel remembers the group itself, so a reused id is never hit.
    """

    def __init__(self, group: int) -> None:
        with _lock:
            self._ends: tuple[int, ...] = os.pipe()
            _held.add(self)
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def kill(self) -> None:
        with _lock, suppress(BlockingIOError):
            if self._ends:
                os.write(self._ends[1], b"!")

    def close(self) -> None:
        with _lock:
            for end in self._ends:
                os.close(end)
            self._ends = ()
            _held.discard(self)


def _let_go_in_child() -> None:
    """A forked host's copies would keep its parent's workers alive."""
    global _lock
    _lock = threading.RLock()
    for lifeline in list(_held):
        lifeline.close()


os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_let_go_in_child,
)
