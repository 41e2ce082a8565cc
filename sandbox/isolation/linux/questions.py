"""Takes the kernel's questions. For ordinary programs, a process of its own does that: the triage.

Programs ask about every path, and nearly all go straight on to Landlock. In the host, each would
wait for the interpreter's lock. So the triage settles those, and relays the rest. It is the
template's parent, since Yama lets only an ancestor read a process's memory, and it forks before
any tool's code is loaded.
"""

import _socket
import ctypes
import fcntl
import os
import pickle  # nosec B403  # only from the host to the triage
import re
import signal
import struct
import time
from collections.abc import Mapping
from typing import NamedTuple, NoReturn

_NOTIFICATION = struct.Struct("QI4xi12x6Q")  # id, thread, system call, arguments
_RESPONSE = struct.Struct("Q12xI")
_FINDINGS = struct.Struct("d?")  # follows a relayed notification
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE = _SYNC_WAKE_UP = 1
_PEEKED = 288  # a temporary folder and the longest name in it
_LONGEST_RULES = 1 << 17
_PR_SET_PDEATHSIG = 1

_UNFILLED = bytes(_NOTIFICATION.size)

_libc = ctypes.CDLL(None)


class Question(NamedTuple):
    id: int
    thread: int
    number: int  # of the system call
    arguments: tuple[int, ...]
    may_differ: bool = True  # False if the triage saw nothing that has to be changed


class Screen(NamedTuple):
    """How the triage treats one system call. It relays every call that has no such entry."""

    pointers: tuple[int, ...]  # the arguments at whose memory it looks
    differing: re.Pattern[bytes]  # how that starts, if the supervisor may have to change the call
    is_handled: bool  # the supervisor must see it whatever its paths
    read_flags: int | None = None  # unless this argument has the flags of a plain read


class Questions:
    """Call `receive` once `fileno` is readable. `relay` is the socket of the triage, if any."""

    def __init__(self, listener: int, relay: int | None = None) -> None:
        self._listener, self._relay = listener, relay
        self._next_id = 0
        self.last_loss = float("-inf")  # when a signal last took a question back
        try:  # from Linux 6.6 on, the two sides then take turns on one core
            self._takes_turns = fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP) == 0
        except OSError:
            self._takes_turns = False

    def fileno(self) -> int:
        return self._listener if self._relay is None else self._relay

    def start_triage(self, calls: Mapping[int, Screen]) -> int:
        """Returns the template's process id."""
        relay = _socket.socket(fileno=os.dup(self.fileno()))
        try:
            relay.setblocking(True)
            rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", self._listener))
            relay.sendmsg([pickle.dumps(calls)], [rights], _socket.MSG_NOSIGNAL)
            return int.from_bytes(relay.recv(4))
        finally:
            relay.close()

    def receive(self) -> Question | None:
        """None if the thread has died meanwhile."""
        if self._relay is None:
            fields = self.take()
            return Question(fields[0], fields[1], fields[2], fields[3:]) if fields else None
        message = os.read(self._relay, _NOTIFICATION.size + _FINDINGS.size)
        fields = _NOTIFICATION.unpack_from(message)
        self.last_loss, may_differ = _FINDINGS.unpack_from(message, _NOTIFICATION.size)
        return Question(fields[0], fields[1], fields[2], fields[3:], may_differ)

    def take(self) -> tuple[int, ...] | None:
        try:
            fields = _NOTIFICATION.unpack(fcntl.ioctl(self._listener, _RECEIVE, _UNFILLED))
        except OSError:
            return None
        if self._next_id not in (0, fields[0]):
            self.last_loss = time.monotonic()
        self._next_id = fields[0] + 1
        return fields

    def let_through(self, question: int, *, on_this_core: bool) -> None:
        """Taking turns with two threads would pull both onto one core, and leave the rest idle."""
        is_moved = self._takes_turns and not on_this_core
        if is_moved:
            fcntl.ioctl(self._listener, _SET_FLAGS, 0)
        try:  # noqa: SIM105  # `suppress` is slow
            fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(question, _CONTINUE))
        except OSError:  # the thread has died
            pass
        if is_moved:
            fcntl.ioctl(self._listener, _SET_FLAGS, _SYNC_WAKE_UP)


def fork_triage() -> int:
    """Returns in the child, with the host's end of the relay. The parent ends with the child."""
    ours, hosts = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    if not (template := os.fork()):
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        ours.close()
        return hosts.detach()
    try:
        signal.signal(signal.SIGCHLD, _leave_with_child)
        _leave_with_child()
        hosts.close()
        ours.send(template.to_bytes(4))
        calls, rights, *_ = ours.recvmsg(_LONGEST_RULES, _socket.CMSG_LEN(4))
        _triage(struct.unpack("i", rights[0][2])[0], ours, pickle.loads(calls))  # nosec B301
    finally:
        os._exit(1)


def _leave_with_child(*_: object) -> None:
    if os.waitpid(-1, os.WNOHANG)[0]:
        os._exit(0)


def _triage(listener: int, relay: _socket.socket, calls: Mapping[int, Screen]) -> NoReturn:
    questions, start = Questions(listener), ctypes.create_string_buffer(_PEEKED)
    vectors = (ctypes.c_uint64 * 4)(ctypes.addressof(start), _PEEKED, 0, _PEEKED)
    # Made once, since converting them would cost as much as the system call.
    one, read_memory, last_thread = ctypes.c_ulong(1), _libc.process_vm_readv, 0
    reading = ctypes.byref(vectors), one, ctypes.byref(vectors, 16), one, ctypes.c_ulong(0)
    while True:
        if not (fields := questions.take()):
            continue
        is_handled, may_differ = True, False
        if call := calls.get(fields[2]):
            pointers, differing, is_handled, read_flags = call
            if read_flags is not None and not fields[3 + read_flags] & (os.O_ACCMODE | os.O_CREAT):
                is_handled = False
            for index in pointers:
                vectors[2] = fields[3 + index]
                length = read_memory(fields[1], *reading)
                may_differ = may_differ or differing.match(start, 0, length) is not None
        if is_handled or may_differ:
            findings = _FINDINGS.pack(questions.last_loss, may_differ)
            relay.send(_NOTIFICATION.pack(*fields) + findings)
        else:
            questions.let_through(fields[0], on_this_core=fields[1] == last_thread)
        last_thread = fields[1]
