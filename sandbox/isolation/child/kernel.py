"""The system calls with which a process gives up its rights. Any failure is fatal."""

import ctypes
import os
import resource
import struct

_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522
_LANDLOCK_RESTRICT_SELF = 446  # the same on every architecture
_SECCOMP = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
_SECCOMP_SET_MODE_FILTER = 1
_SECCOMP_NEW_LISTENER = 8

_libc = ctypes.CDLL(None, use_errno=True)
_prctl, _syscall, _capset = _libc.prctl, _libc.syscall, _libc.capset
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_syscall.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_long, ctypes.c_char_p]


def drop_privileges() -> None:
    """No capabilities, now or after an exec, even for root."""
    _check("prctl(NO_NEW_PRIVS)", _prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0))
    _check("capset", _capset(header, bytes(24)))


def limit(pid: int, kind: int, most: int) -> None:
    hard = resource.prlimit(pid, kind)[1]
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.prlimit(pid, kind, (most, most))


def adopt_orphans() -> None:
    _check("prctl(CHILD_SUBREAPER)", _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))


def enter_landlock(ruleset: int) -> None:
    _check("landlock_restrict_self", _syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0, None))
    os.close(ruleset)


class Filter:
    """A BPF program, with the `sock_fprog` that points to it."""

    def __init__(self, program: bytes) -> None:
        self._program = ctypes.create_string_buffer(program)
        self.header = struct.pack("HP", len(program) // 8, ctypes.addressof(self._program))


def enter_seccomp(program: Filter, *, listener: bool = False) -> int:
    """Returns the descriptor on which the supervisor is asked, if one is wanted."""
    flags = _SECCOMP_NEW_LISTENER if listener else 0
    return _check("seccomp", _syscall(_SECCOMP, _SECCOMP_SET_MODE_FILTER, flags, program.header))


def _check(name: str, result: int) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name} failed: {os.strerror(number)}")
    return result
