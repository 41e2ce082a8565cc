"""The system calls with which a process gives up its rights. Any failure is fatal."""

import ctypes
import errno
import os
import struct

_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_LANDLOCK_RESTRICT_SELF = 446  # the same on every architecture
_SECCOMP, _PRLIMIT = {"x86_64": (317, 302), "aarch64": (277, 261)}[os.uname().machine]
_SECCOMP_SET_MODE_FILTER = 1
_SECCOMP_NEW_LISTENER = 8
_SECCOMP_WAIT_KILLABLE_RECV = 32  # no signal interrupts a call that the supervisor has taken up

_libc = ctypes.CDLL(None, use_errno=True)
_prctl, _syscall, _capset = _libc.prctl, _libc.syscall, _libc.capset
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_syscall.argtypes = [*[ctypes.c_long] * 3, ctypes.c_char_p, ctypes.c_char_p]


def drop_privileges() -> None:
    """No capabilities, now or after an exec, even for root."""
    _check("prctl(NO_NEW_PRIVS)", _prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    _check("capset", _capset(header, bytes(24)))


def limit(pid: int, kind: int, most: int) -> None:
    """Not through `resource.prlimit`, which some builds of Python lack."""
    current = ctypes.create_string_buffer(16)
    _check("prlimit", _syscall(_PRLIMIT, pid, kind, None, current))
    most = min(most, struct.unpack("2Q", current)[1])
    _check("prlimit", _syscall(_PRLIMIT, pid, kind, struct.pack("2Q", most, most), None))


def adopt_orphans() -> None:
    _check("prctl(CHILD_SUBREAPER)", _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def enter_landlock(ruleset: int) -> None:
    _check("landlock_restrict_self", _syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0, None, None))
    os.close(ruleset)


class Filter:
    """A BPF program, with the `sock_fprog` that points to it."""

    def __init__(self, program: bytes) -> None:
        self._program = ctypes.create_string_buffer(program)
        self.header = struct.pack("HP", len(program) // 8, ctypes.addressof(self._program))


def enter_seccomp(program: Filter, *, listener: bool = False) -> int:
    """Returns the descriptor on which the supervisor is asked, if one is wanted."""
    flags = _SECCOMP_NEW_LISTENER | _SECCOMP_WAIT_KILLABLE_RECV if listener else 0
    result = _syscall(_SECCOMP, _SECCOMP_SET_MODE_FILTER, flags, program.header, None)
    if result < 0 and ctypes.get_errno() == errno.EINVAL:  # before Linux 5.19
        flags &= ~_SECCOMP_WAIT_KILLABLE_RECV
        result = _syscall(_SECCOMP, _SECCOMP_SET_MODE_FILTER, flags, program.header, None)
    return _check("seccomp", result)


def _check(name: str, result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name} failed: {os.strerror(number)}")
    return result
