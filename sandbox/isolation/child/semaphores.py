"""Lets `multiprocessing` work without /dev/shm, which other programs share."""

import _multiprocessing
import ctypes
import mmap
from typing import Any

_named: Any = _multiprocessing.SemLock
_pages: list[mmap.mmap] = []  # kept for as long as the process lives


class _Unnamed:
    """A semaphore in memory that forks inherit. The "spawn" start method cannot share it."""

    SEM_VALUE_MAX = _named.SEM_VALUE_MAX

    def __new__(cls, kind: int, value: int, most: int, name: str, unlink: bool) -> Any:
        _pages.append(mmap.mmap(-1, mmap.PAGESIZE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(_pages[-1]))
        ctypes.CDLL(None).sem_init(ctypes.c_void_p(address), 1, value)
        return _named._rebuild(address, kind, most, None)


def install() -> None:
    _multiprocessing.SemLock = _Unnamed
