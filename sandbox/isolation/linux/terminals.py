"""Pseudo-terminals. A call can open those that it made, and no other."""

import errno
import fcntl
import os

from sandbox.isolation.linux.caller import Caller, failure
from sandbox.isolation.linux.group import Group

MOST_TERMINALS = 32  # the whole machine has only a few thousand
_TIOCGPTN = 0x80045430
_KEPT_FLAGS = os.O_ACCMODE | os.O_NONBLOCK


def open_terminal(caller: Caller, path: str, flags: int) -> None:
    handles = caller.group.terminals
    if _release not in caller.group.on_release:
        caller.group.on_release.append(_release)
    for closed in [name for name, handle in handles.items() if not os.fstat(handle).st_nlink]:
        os.close(handles.pop(closed))
    is_new = path.endswith("ptmx")
    if is_new and len(handles) >= MOST_TERMINALS:
        raise failure(errno.ENOSPC)
    if not is_new and path not in handles:
        raise failure(errno.EACCES)
    # The handle leads to that very terminal, even once its number has passed to another.
    source = "/dev/ptmx" if is_new else f"/proc/self/fd/{handles[path]}"
    opened = os.open(source, flags & _KEPT_FLAGS | os.O_NOCTTY)
    try:
        if is_new:
            name = f"/dev/pts/{int.from_bytes(fcntl.ioctl(opened, _TIOCGPTN, bytes(4)), 'little')}"
            if name in handles:
                os.close(handles.pop(name))
            handles[name] = os.open(name, os.O_PATH)
        caller.answer_with(opened, flags & os.O_CLOEXEC)
    finally:
        os.close(opened)


def _release(group: Group) -> None:
    while group.terminals:
        os.close(group.terminals.popitem()[1])
