"""Which processes of this machine are alive: each holds a file, which the system frees at death.

A process id would not do: it is reused, and means nothing in another container.
"""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl


def new_owner() -> int:
    return int.from_bytes(os.urandom(7))


class Liveness:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._locked: tuple[int, int] | None = None  # the owner's number, and its open file

    def enter(self) -> int:
        with self._lock:
            if self._locked is None:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                self._sweep()
                owner = new_owner()
                file = os.open(self._folder / str(owner), os.O_CREAT | os.O_RDWR, 0o600)
                if sys.platform != "win32":
                    fcntl.flock(file, fcntl.LOCK_EX)
                self._locked = owner, file
            return self._locked[0]

    def is_alive(self, owner: int) -> bool:
        path = self._folder / f"{owner:d}"
        try:
            if sys.platform != "win32":
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()  # which Windows refuses while the file is open
        except FileNotFoundError:
            return False
        except OSError:
            return True
        return False

    def leave(self) -> None:
        locked = self._locked
        self.disown()
        if locked is not None:
            self.is_alive(locked[0])

    def disown(self) -> None:
        locked, self._locked = self._locked, None
        self._lock = threading.Lock()
        if locked is not None:
            os.close(locked[1])

    def _sweep(self) -> None:
        for path in self._folder.iterdir():
            # A new file may be a moment away from its lock.
            with suppress(OSError, ValueError):
                if path.stat().st_mtime < time.time() - 60:
                    self.is_alive(int(path.name))
