"""Has the kernel kill a process group when the host says so, or when the host dies."""

import fcntl
import os
import signal
import threading
from contextlib import suppress

from sandbox import forks


class _Switches:
    """A forked host closes its copies, which would keep its parent's workers alive."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.open: set[KillSwitch] = set()
        forks.register(self)

    def before_fork(self) -> None:
        self.lock.acquire()

    def after_fork(self, in_child: bool) -> None:
        if not in_child:
            self.lock.release()
            return
        self.lock = threading.RLock()
        for switch in list(self.open):
            switch.close()


_switches = _Switches()


class KillSwitch:
    """A pipe whose "ready" signal is SIGKILL, addressed to the group.

    Only the host holds its ends, so no worker can undo it. Whichever end closes first makes the
    other ready. The kernel remembers the group itself, so a reused id is never hit.
    """

    def __init__(self, group: int) -> None:
        with _switches.lock:
            self._ends: tuple[int, ...] = os.pipe()
            _switches.open.add(self)
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def kill(self) -> None:
        with _switches.lock, suppress(BlockingIOError):
            if self._ends:
                os.write(self._ends[1], b"!")

    def close(self) -> None:
        with _switches.lock:
            for end in self._ends:
                os.close(end)
            self._ends = ()
            _switches.open.discard(self)
