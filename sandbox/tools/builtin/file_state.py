"""Tells whether a file is still the one whose diff an approver saw."""

import hashlib
import os
import stat

MOST_HASHED = 16_000_000  # bytes; a larger file is known by its inode, size and time of change


def file_state(path: str) -> str:
    """A digest of a resolved path and of what stands there. A link is not followed."""
    try:
        found = os.lstat(path)
    except FileNotFoundError, NotADirectoryError:
        found = os.stat_result((0,) * 10)
    mode = found.st_mode
    state = hashlib.sha256(os.fsencode(path) + b"\0%d\0" % stat.S_IFMT(mode))
    if stat.S_ISLNK(mode):
        state.update(os.fsencode(os.readlink(path)))
    elif stat.S_ISREG(mode) and found.st_size > MOST_HASHED:
        state.update(b"%d %d %d" % (found.st_ino, found.st_size, found.st_ctime_ns))
    elif stat.S_ISREG(mode):
        with open(path, "rb", opener=open_without_waiting) as file:
            state.update(file.read(MOST_HASHED + 1))
    return state.hexdigest()


def open_without_waiting(path: str, flags: int) -> int:
    """Opening a named pipe would wait for its other end."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
