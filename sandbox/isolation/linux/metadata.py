"""chmod and utime, which Landlock lets through everywhere, and which git and tar need."""

import errno
import os
import stat
import struct
import time

from sandbox.grants import Files, inside
from sandbox.isolation.linux.caller import AT_FDCWD, Caller, failure

_AT_SYMLINK_NOFOLLOW = 0x100
_AT_EMPTY_PATH = 0x1000
_UTIME_NOW, _UTIME_OMIT = (1 << 30) - 1, (1 << 30) - 2

# Which argument is the descriptor, the path, the new value and the flags.
_ARGUMENTS: dict[str, tuple[int | None, int | None, int, int | None]] = {
    "chmod": (None, 0, 1, None),
    "fchmod": (0, None, 1, None),
    "fchmodat": (0, 1, 2, None),
    "fchmodat2": (0, 1, 2, 3),
    "utime": (None, 0, 1, None),
    "utimes": (None, 0, 1, None),
    "futimesat": (0, 1, 2, None),
    "utimensat": (0, 1, 2, 3),
}


def change(caller: Caller, files: Files) -> None:
    """Pin the file, check where it really is, and change that very file."""
    value = caller.arguments[_ARGUMENTS[caller.name][2]]
    handle = _pin(caller)
    try:
        pinned = f"/proc/self/fd/{handle}"
        where, found = os.readlink(pinned), os.fstat(handle)
        is_granted = files.can_write(where) or inside(where, caller.group.scratch)
        if not is_granted or found.st_uid != os.geteuid():  # a host under root could do more
            raise failure(errno.EPERM)
        if "chmod" in caller.name:
            if stat.S_ISLNK(found.st_mode):
                raise failure(errno.EOPNOTSUPP)
            caller.confirm()
            os.chmod(pinned, value & 0o1777)  # never set-user-id or set-group-id
        else:
            times = _times(caller, value, found)
            caller.confirm()
            os.utime(pinned, ns=times)
    finally:
        os.close(handle)
    caller.answer()


def _pin(caller: Caller) -> int:
    at_descriptor, at_path, _, at_flags = _ARGUMENTS[caller.name]
    folder = AT_FDCWD if at_descriptor is None else caller.integer(at_descriptor)
    flags = 0 if at_flags is None else caller.integer(at_flags)
    address = 0 if at_path is None else caller.arguments[at_path]
    path = caller.read_path(address) if address else ""
    if address and not path and not flags & _AT_EMPTY_PATH:
        raise failure(errno.ENOENT)
    follow = os.O_NOFOLLOW if path and flags & _AT_SYMLINK_NOFOLLOW else 0
    return os.open(caller.spell(path, folder), os.O_PATH | follow)


def _times(caller: Caller, address: int, found: os.stat_result) -> tuple[int, int]:
    now = time.time_ns()
    if not address:
        return now, now
    if caller.name == "utime":
        accessed, modified = struct.unpack("2q", caller.read(address, 16))
        return accessed * 10**9, modified * 10**9
    fields = struct.unpack("4q", caller.read(address, 32))

    def moment(seconds: int, fraction: int, unchanged: int) -> int:
        if caller.name != "utimensat":
            return seconds * 10**9 + fraction * 1000
        return {_UTIME_NOW: now, _UTIME_OMIT: unchanged}.get(fraction, seconds * 10**9 + fraction)

    accessed = moment(fields[0], fields[1], found.st_atime_ns)
    return accessed, moment(fields[2], fields[3], found.st_mtime_ns)
