"""Sockets that a call listens on, which no call of another run can reach.

The supervisor makes each socket, binds it where it chooses, and hands it over. A tool's own `bind`,
`listen` and `connect` never reach the kernel, so it cannot swap an address or a descriptor after
the check. The address that a tool asked for is only a name in its run's table.
"""

import errno
import os
import socket
import struct
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from sandbox.forks import PerProcess
from sandbox.grants import Grants
from sandbox.isolation import scratch
from sandbox.isolation.child import kernel
from sandbox.isolation.linux import procfs, sockets, writes
from sandbox.isolation.linux.caller import Caller, failure
from sandbox.isolation.linux.group import Group
from sandbox.isolation.linux.sockets import Address
from sandbox.isolation.linux.view import View

MOST_LISTENERS = 64  # for one call
_FEW_LISTENERS = 32  # beyond these, closed ones are looked for at each `bind`
_BACKLOG = 128
_UNSPECIFIED: dict[int, str] = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}  # nosec B104
_LOOPBACK: dict[int, str] = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::ffff:127.0.0.1"}
_SO_ATTACH_FILTER = 26
_FULL_TIMESTAMPS = bytes([68, 12, 13, 0])  # an IP option with eight bytes that nobody changes
_IP_HEADER = 2**32 - 0x100000  # SKF_NET_OFF

_lock = PerProcess(threading.Lock)
_binders: PerProcess[dict[Group, object]] = PerProcess(dict)  # each with its owner


@dataclass
class Listener:
    address: Address  # as the tool knows it
    name: object  # what its run finds it by: a port, an abstract name, or a file's inode
    handle: int  # keeps the real port or file from passing to a stranger once the tool closes it
    port: int = 0  # the real one
    secret: bytes = b""
    is_listening: bool = False


def bind(caller: Caller, view: View, grants: Grants, address: Address | None = None) -> None:
    group, address = caller.group, address or sockets.read_address(caller)
    owner = view.owner(group)
    if sockets.inode(caller) in group.listeners:
        raise failure(errno.EINVAL)
    if not address.is_local:
        raise failure(errno.EADDRNOTAVAIL)
    with _lock.get(), socket.socket(address.family) as made:
        if len(group.listeners) >= _FEW_LISTENERS or _is_taken(owner, address):
            _forget_closed(owner)
        if _is_taken(owner, address):
            raise failure(errno.EADDRINUSE)
        if len(group.listeners) >= MOST_LISTENERS:
            raise failure(errno.ENOBUFS)
        if address.family != socket.AF_UNIX:
            listener = _bind_port(made, address)
        elif address.is_file:
            file = writes.make_socket_file(caller, grants, view.place(caller, address.host))
            listener = Listener(address, (file.st_dev, file.st_ino), _bind_nameless(made))
        else:
            listener = Listener(address, address.host, _bind_nameless(made))
        if group not in _binders.get():
            _binders.get()[group] = owner
            group.on_release.append(_release)
        group.listeners[os.fstat(made.fileno()).st_ino] = listener
        listener.is_listening = caller.name == "listen"
        made.listen(_BACKLOG)  # now, since the supervisor must not keep the socket open
        sockets.hand_over(caller, made)


def listen(caller: Caller, view: View, grants: Grants) -> None:
    if listener := caller.group.listeners.get(sockets.inode(caller)):
        listener.is_listening = True
        caller.answer()
    elif family := sockets.tcp_family(caller):
        bind(caller, view, grants, Address(family, _UNSPECIFIED[family]))
    else:
        raise failure(errno.EINVAL)


def connect(caller: Caller, address: Address, view: View) -> bool:
    """False if the address is an IP address and port that the run has not bound."""
    if not address.is_local:
        return False
    name: object = address.host if address.family == socket.AF_UNIX else address.port
    if address.is_file:
        file = os.stat(caller.spell(view.place(caller, address.host)))
        name = file.st_dev, file.st_ino
    with _lock.get():
        found = [it for it in reversed(_listeners(view.owner(caller.group))) if it.name == name]
        if not found and address.family != socket.AF_UNIX:
            return False
        found.sort(key=lambda it: it.address.family != address.family)
        if not (listener := next((it for it in found if it.is_listening), None)):
            raise failure(errno.ECONNREFUSED)
        handle = ExitStack()
        handle.callback(os.close, descriptor := os.dup(listener.handle))

    def dial() -> None:
        with handle:
            if port := listener.port:
                options = _FULL_TIMESTAMPS + listener.secret
                sockets.dial(caller, address.family, (_LOOPBACK[address.family], port), options)
            else:
                sockets.dial(caller, address.family, f"/proc/self/fd/{descriptor}")

    try:
        sockets.soon(caller, dial)
    except OSError:
        handle.close()
        raise
    return True


def report_name(caller: Caller, view: View) -> None:
    """Answers `getsockname` and `getpeername` with the address that the tool asked for."""
    listener = caller.name == "getsockname" and caller.group.listeners.get(sockets.inode(caller))
    if not (address := listener.address if listener else _as_asked_for(caller, view)):
        caller.let_through()
        return
    packed = address.pack()
    (room,) = struct.unpack("I", caller.read(caller.arguments[2], 4))
    caller.write(caller.arguments[1], packed[:room])
    caller.write(caller.arguments[2], struct.pack("I", len(packed)))
    caller.answer()


def _as_asked_for(caller: Caller, view: View) -> Address | None:
    """An end of a connection, if that is a listener whose real port is not the one it asked for."""
    with _lock.get():
        found = _listeners(view.owner(caller.group))
    asked = {it.port: it.address.port for it in found if it.port != it.address.port}
    with suppress(OSError):  # a container may forbid the look, or the socket have no such address
        if asked and (real := sockets.real_name(caller)).port in asked and real.is_local:
            return real._replace(port=asked[real.port])
    return None


def _bind_port(made: socket.socket, address: Address) -> Listener:
    secret = os.urandom(8)
    with suppress(PermissionError):  # the newest kernels keep this from ordinary users
        _admit_only(made, secret)
    with socket.socket() as placeholder:
        placeholder.bind(("127.0.0.1", 0))
        port = placeholder.getsockname()[1]
        for sharing in (placeholder, made):
            sharing.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if made.family == socket.AF_INET6:
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        made.bind((_LOOPBACK[made.family], port))
        address = address._replace(port=address.port or port)
        return Listener(address, address.port, placeholder.detach(), port, secret)


def _admit_only(made: socket.socket, secret: bytes) -> None:
    """The host's programs share loopback. Only the supervisor's connections carry the secret."""
    rows = [
        (0x30, 0, 0, 13),  # load TCP's flags
        (0x45, 0, 4, 0x02),  # accept unless SYN is set
        (0x20, 0, 0, _IP_HEADER + 24),  # load the first half of the secret
        (0x15, 0, 3, int.from_bytes(secret[:4])),  # drop if it differs
        (0x20, 0, 0, _IP_HEADER + 28),  # and the second half
        (0x15, 0, 1, int.from_bytes(secret[4:])),
        (0x06, 0, 0, 2**32 - 1),  # accept
        (0x06, 0, 0, 0),  # drop
    ]
    program = kernel.Filter(b"".join(struct.pack("HBBI", *row) for row in rows))
    made.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program.header)


def _bind_nameless(made: socket.socket) -> int:
    """Returns a handle, which is then the only way to connect to the Unix socket."""
    with tempfile.TemporaryDirectory(prefix=scratch.PREFIX) as private:
        folder = os.open(private, os.O_PATH)  # its path may be too long for an address
        try:
            name = f"socket-{os.fstat(made.fileno()).st_ino}"  # by which the meter knows it
            made.bind(f"/proc/self/fd/{folder}/{name}")
            return os.open(name, os.O_PATH, dir_fd=folder)
        finally:
            os.close(folder)


def _is_taken(owner: object, address: Address) -> bool:
    """For a path, the file system says."""
    name = address.host if address.family == socket.AF_UNIX else address.port
    return any((it.name, it.address.family) == (name, address.family) for it in _listeners(owner))


def _groups(owner: object) -> list[Group]:
    return [group for group, its_owner in _binders.get().items() if its_owner == owner]


def _listeners(owner: object) -> list[Listener]:
    return [listener for group in _groups(owner) for listener in group.listeners.values()]


def _forget_closed(owner: object) -> None:
    for group in _groups(owner):
        folders = map(procfs.living_folder, group.members())
        held = {found.st_ino for folder in folders for found in procfs.open_files(folder).values()}
        for inode in group.listeners.keys() - held:
            os.close(group.listeners.pop(inode).handle)


def _release(group: Group) -> None:
    with _lock.get():
        _binders.get().pop(group)
        while group.listeners:
            os.close(group.listeners.popitem()[1].handle)
