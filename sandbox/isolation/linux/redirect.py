"""Lets a system call go on with other paths than it was given.

Seccomp cannot change an argument, and no other process can `chdir` or `execve` for a tool. So the
thread is traced for this one call. It makes the call itself, and Landlock judges the new path.
"""

import ctypes
import errno
import os
import signal
from collections.abc import Mapping

from sandbox.isolation.linux.caller import Caller, failure

_SEIZE, _INTERRUPT, _SYSCALL, _DETACH = 0x4206, 0x4207, 24, 17
_GET_REGISTERS, _SET_REGISTERS = 0x4204, 0x4205
_OPTIONS = 0x1 | 0x10  # TRACESYSGOOD and TRACEEXEC
_OWN_TRACEES = 0x40000000 | 0x20000000  # __WALL and __WNOTHREAD
_AT_SYSCALL, _INTERRUPTED = signal.SIGTRAP | 0x80, signal.SIGTRAP | 128 << 8
_ERESTARTNOINTR = 513
# Among the general registers: the arguments, the stack pointer and the result.
_ARGUMENTS, _STACK, _RESULT = {
    "x86_64": ((14, 13, 12, 7, 9, 8), 19, 10),
    "aarch64": ((0, 1, 2, 3, 4, 5), 31, 0),
}[os.uname().machine]
_RED_ZONE = 128
_ROOM = 512  # Go leaves little more than this free below the stack pointer

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.argtypes = [ctypes.c_long] * 4

under_way: set[int] = set()  # the threads whose next question is the changed call


def redirect(caller: Caller, paths: Mapping[int, str]) -> None:
    """`paths` has the new value of each argument to change, by its index."""
    encoded = {index: os.fsencode(path) + b"\0" for index, path in paths.items()}
    if sum(map(len, encoded.values())) > _ROOM:
        raise failure(errno.ENAMETOOLONG)
    # The kernel ends the tracing with this thread, whatever goes wrong in it.
    caller.in_background(lambda: _Tracer(caller).repeat_with(encoded))


class _Tracer:
    def __init__(self, caller: Caller) -> None:
        self._caller, self._thread = caller, caller.thread
        self._registers = (ctypes.c_uint64 * 34)()
        self._vector = (ctypes.c_uint64 * 2)(ctypes.addressof(self._registers), 34 * 8)

    def repeat_with(self, paths: dict[int, bytes]) -> None:
        self._request(_SEIZE, data=_OPTIONS)
        self._caller.confirm()
        with open(f"/proc/{self._thread}/mem", "wb", buffering=0) as memory:
            self._request(_INTERRUPT)
            self._caller.answer(_ERESTARTNOINTR)
            stop = self._wait()
            if stop == _INTERRUPTED and (stop := self._resume()) == _AT_SYSCALL:
                stop = self._run_call(memory.fileno(), paths)
        # If a signal came first, it is passed on. The call then starts again, and asks again.
        self._request(_DETACH, data=stop if stop < signal.NSIG else 0)

    def _run_call(self, memory: int, paths: dict[int, bytes]) -> int:
        """No signal handler can run, and use the stack, between a call's entry and its exit."""
        self._transfer(_GET_REGISTERS)
        before = list(self._registers)
        if any(before[_ARGUMENTS[i]] != self._caller.arguments[i] for i in paths):
            return _AT_SYSCALL  # before Linux 5.19, a signal can have taken it to another call
        address = before[_STACK] - _RED_ZONE
        for index, path in paths.items():
            address -= len(path)
            os.pwrite(memory, path, address)
            self._registers[_ARGUMENTS[index]] = address
        self._transfer(_SET_REGISTERS)
        under_way.add(self._caller.thread)
        try:
            stop = self._resume()
        finally:
            under_way.discard(self._caller.thread)
        if stop == _AT_SYSCALL:  # compilers count on a call to leave its arguments alone
            self._transfer(_GET_REGISTERS)
            for register in {_ARGUMENTS[index] for index in paths} - {_RESULT}:
                self._registers[register] = before[register]
            self._transfer(_SET_REGISTERS)
        return stop

    def _resume(self) -> int:
        self._request(_SYSCALL)
        return self._wait()

    def _wait(self) -> int:
        """By group, since `execve` gives a thread the id of its process."""
        self._thread, status = os.waitpid(-self._caller.group.pid, _OWN_TRACEES)
        if not os.WIFSTOPPED(status):
            raise failure(errno.ESRCH)
        return status >> 8

    def _transfer(self, request: int) -> None:
        self._request(request, 1, ctypes.addressof(self._vector))  # NT_PRSTATUS

    def _request(self, request: int, address: int = 0, data: int = 0) -> None:
        if _ptrace(request, self._thread, address, data) < 0:
            raise failure(ctypes.get_errno())
