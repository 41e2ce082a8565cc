"""Linux's descriptors of processes. Portable builds of Python, such as conda's, leave them out."""

import ctypes
import os
import sys

_SEND_SIGNAL, _OPEN, _GET_DESCRIPTOR = 424, 434, 438  # the same on every architecture

if sys.platform == "linux":
    _syscall = ctypes.CDLL(None, use_errno=True).syscall
    _syscall.argtypes = [ctypes.c_long] * 5


def open_process(pid: int) -> int:
    return _checked(_syscall(_OPEN, pid, 0, 0, 0))


def send_signal(descriptor: int, number: int) -> None:
    _checked(_syscall(_SEND_SIGNAL, descriptor, number, 0, 0))


def copy_descriptor(pid: int, number: int) -> int:
    process = open_process(pid)
    try:
        return _checked(_syscall(_GET_DESCRIPTOR, process, number, 0, 0))
    finally:
        os.close(process)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
