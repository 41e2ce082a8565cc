"""Takes the kernel's questions, and settles the many that need no thought in a few microseconds."""

import ctypes
import fcntl
import struct
import time
from contextlib import suppress
from typing import NamedTuple

from seccompy.notify import FdFlag, Listener, RespFlag

_NOTIFICATION, _RESPONSE = struct.Struct("QI4xi12x6Q"), struct.Struct("Q12xI")
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CONTINUE = int(RespFlag.CONTINUE)
_PEEKED = 128

# These calls do not wait, so they keep the interpreter's lock. A busy thread would be slow to
# give it back.
_libc = ctypes.PyDLL(None)
_ioctl, _read_memory = _libc.ioctl, _libc.process_vm_readv
_ioctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p]
_read_memory.argtypes = [ctypes.c_long] * 6


class Question(NamedTuple):
    id: int
    thread: int
    number: int  # of the system call
    arguments: tuple[int, ...]


class Questions:
    def __init__(self, listener: Listener) -> None:
        self._descriptor = listener.fileno()
        self._next_id = 0
        self.last_loss = float("-inf")  # when a signal last took a question back
        with suppress(OSError):  # from Linux 6.6 on, the two sides take turns on one core
            listener.set_flags(FdFlag.SYNC_WAKE_UP)

    def receive(self) -> Question | None:
        received = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self._descriptor, _RECEIVE, received)
        except OSError:  # the thread died while it waited
            return None
        fields = _NOTIFICATION.unpack(received)
        if self._next_id not in (0, fields[0]):
            self.last_loss = time.monotonic()
        self._next_id = fields[0] + 1
        return Question(fields[0], fields[1], fields[2], fields[3:])

    def let_through(self, asked: Question) -> None:
        _ioctl(self._descriptor, _SEND, _RESPONSE.pack(asked.id, _CONTINUE))


class Peeker:
    """Reads the start of a string in a tool's memory. For one thread at a time."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_PEEKED)
        self._vectors = (ctypes.c_uint64 * 4)(ctypes.addressof(self._buffer), _PEEKED, 0, _PEEKED)
        self._ours = ctypes.addressof(self._vectors)

    def read(self, thread: int, address: int) -> bytes:
        self._vectors[2] = address
        length = _read_memory(thread, self._ours, 1, self._ours + 16, 1, 0)
        return self._buffer.raw[: max(length, 0)]
