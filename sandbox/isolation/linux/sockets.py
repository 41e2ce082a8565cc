"""Reads a tool's socket addresses, and puts the supervisor's sockets in the place of its own."""

import ctypes
import errno
import os
import socket
from collections.abc import Callable
from ipaddress import ip_address
from typing import NamedTuple

from sandbox import pidfd
from sandbox.addresses import canonical
from sandbox.isolation.linux.caller import Caller, failure
from sandbox.isolation.linux.procfs import process_of

_CONNECT_SECONDS = 10
_LONGEST = 110  # sockaddr_un
_HOST_AT: dict[int, slice] = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}
_TCP = {b"TCP\0": socket.AF_INET, b"TCPv6\0": socket.AF_INET6}

_libc = ctypes.CDLL(None)


class Address(NamedTuple):
    family: int
    host: str  # an IP address, a Unix socket's path, or its abstract name with the leading NUL
    port: int = 0

    @property
    def is_file(self) -> bool:
        return self.family == socket.AF_UNIX and not self.host.startswith("\0")

    @property
    def is_local(self) -> bool:
        if self.family == socket.AF_UNIX:
            return True
        parsed = ip_address(canonical(self.host))
        return parsed.is_loopback or parsed.is_unspecified

    def pack(self) -> bytes:
        family = self.family.to_bytes(2, "little")
        if self.family == socket.AF_UNIX:
            return family + os.fsencode(self.host) + b"\0" * self.is_file
        host = socket.inet_pton(self.family, self.host)
        rest = host + bytes(8) if self.family == socket.AF_INET else bytes(4) + host + bytes(4)
        return family + self.port.to_bytes(2) + rest


def read_address(caller: Caller) -> Address:
    """The argument of `bind` or `connect`."""
    return _unpack(caller.read(caller.arguments[1], max(0, min(caller.integer(2), _LONGEST))))


def real_name(caller: Caller) -> Address:
    """What the kernel would answer to its `getsockname` or `getpeername`."""
    copy = pidfd.copy_descriptor(process_of(caller.thread) or 0, caller.integer(0))
    try:
        caller.confirm()
        raw, length = ctypes.create_string_buffer(_LONGEST), ctypes.c_uint(_LONGEST)
        # Not through `socket`, which may change the flags that the copy shares with the original.
        getattr(_libc, caller.name)(copy, raw, ctypes.byref(length))
        return _unpack(raw.raw)
    finally:
        os.close(copy)


def _unpack(raw: bytes) -> Address:
    family = int.from_bytes(raw[:2], "little")
    if family == socket.AF_UNIX:
        name = os.fsdecode(raw[2:]) or f"\0{os.urandom(4).hex()}"  # Linux also makes one up
        return Address(family, name.partition("\0")[0] or name)
    if family not in _HOST_AT:
        raise failure(errno.EACCES)
    host = socket.inet_ntop(family, raw[_HOST_AT[family]])
    return Address(family, host, int.from_bytes(raw[2:4]))


def inode(caller: Caller) -> int:
    try:
        return os.stat(f"/proc/{caller.thread}/fd/{caller.integer(0)}").st_ino
    except FileNotFoundError:
        raise failure(errno.EBADF) from None


def tcp_family(caller: Caller) -> int | None:
    path = f"/proc/{caller.thread}/fd/{caller.integer(0)}"
    return _TCP.get(os.getxattr(path, "system.sockprotoname"))


def dial(caller: Caller, family: int, target: str | tuple[str, int], options: bytes = b"") -> None:
    """Connects as the tool's own socket would, with or without waiting, and answers the call."""
    with socket.socket(family) as connection:
        if options:
            connection.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, options)
        if family != socket.AF_UNIX:
            # Options set on the socket that this one replaces are lost. Most clients want this one.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(0 if caller.socket_flags & os.O_NONBLOCK else _CONNECT_SECONDS)
        error = 0
        try:
            connection.connect(target)
        except BlockingIOError as pending:
            if (error := pending.errno or 0) != errno.EINPROGRESS:
                raise
        hand_over(caller, connection, error)


def soon(caller: Caller, dialing: Callable[[], None]) -> None:
    """Only a connection that the tool waits for needs a thread."""
    if caller.socket_flags & os.O_NONBLOCK:
        dialing()
    else:
        caller.in_background(dialing)


def hand_over(caller: Caller, ours: socket.socket, error: int = 0) -> None:
    number, flags = caller.integer(0), caller.socket_flags
    ours.setblocking(not flags & os.O_NONBLOCK)
    caller.group.dialed.add(os.fstat(ours.fileno()).st_ino)
    caller.replace_descriptor(number, ours.fileno(), flags & os.O_CLOEXEC)
    ours.close()  # first, so that the tool's own `close` is the last
    caller.answer(error)
