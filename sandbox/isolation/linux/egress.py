"""A tool's connections. The supervisor makes each one itself, and hands over the socket."""

import errno
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sandbox.addresses import NOT_LISTED, canonical, listed, objection
from sandbox.grants import Grants
from sandbox.isolation.linux import dns, procfs
from sandbox.isolation.linux.caller import Caller, failure
from sandbox.isolation.linux.group import Group
from sandbox.proxy.routes import Route, route

MOST_HELPERS = 128  # look-ups, connection attempts and proxied connections, for one call
_CONNECT_SECONDS = 10
_LOSS_SECONDS = 2  # how long a program may take to look into a call that was interrupted
_DNS_PORT = 53
_ADDRESS_AT = {socket.AF_INET: slice(4, 8), socket.AF_INET6: slice(8, 24)}

_counting = threading.Lock()


def resolve(name: str) -> list[str]:
    with suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(canonical(str(entry[4][0])) for entry in found))
    return []


def connect(caller: Caller, grants: Grants) -> None:
    address, port = _destination(caller)
    group = caller.group
    inode, _ = caller.descriptor(caller.integer(0))
    if inode in group.dialed and (existing := procfs.tcp_sockets().get(inode)):
        raise failure(errno.EALREADY if existing.is_connecting else errno.EISCONN)
    names = sorted(group.names.get(address, ())) or [address]
    objections = {name: objection(grants.network, name, address, port) for name in names}
    name = min(names, key=lambda name: objections[name] is not None)
    if port == _DNS_PORT and objections[name]:
        _in_background(caller, lambda: _serve_names(caller, grants))
        return
    group.record(name, port, address, objections[name])
    if objections[name]:
        raise failure(errno.EACCES)
    allowed = [name for name in names if not objections[name]]
    if proxied := route(grants, group.secrets, allowed, address, port):
        _in_background(caller, lambda: _hand_to_proxy(caller, proxied))
    else:
        _in_background(caller, lambda: _dial(caller, address, port, grants.limits.timeout))


def report_error(caller: Caller, last_loss: float) -> None:
    """Answers SO_ERROR, which is how a program asks what became of an interrupted `connect`.

    If a signal came before the supervisor saw that call, the kernel would report no error.
    """
    inode, _ = caller.descriptor(caller.integer(0))
    if time.monotonic() < last_loss + _LOSS_SECONDS and inode not in caller.group.dialed:
        protocol = os.getxattr(
            f"/proc/{caller.thread}/fd/{caller.integer(0)}", "system.sockprotoname"
        )
        if protocol.startswith(b"TCP") and inode not in procfs.tcp_sockets():
            caller.write(caller.arguments[3], struct.pack("i", errno.ECONNABORTED))
            caller.answer()
            return
    caller.let_through()


def _destination(caller: Caller) -> tuple[str, int]:
    raw = caller.read(caller.arguments[1], max(0, min(caller.integer(2), 28)))
    family = int.from_bytes(raw[:2], "little")
    if family not in _ADDRESS_AT:
        raise failure(errno.EACCES)
    address = socket.inet_ntop(family, raw[_ADDRESS_AT[socket.AddressFamily(family)]])
    return canonical(address), int.from_bytes(raw[2:4])


def _in_background(caller: Caller, work: Callable[[], None]) -> None:
    """A slow server must not hold up the supervisor."""
    group = caller.group

    def run() -> None:
        try:
            work()
        except (OSError, ValueError, RuntimeError) as error:
            caller.answer(getattr(error, "errno", None) or errno.ETIMEDOUT)
        finally:
            with _counting:
                group.helpers -= 1

    with _counting:
        if group.helpers >= MOST_HELPERS:
            raise failure(errno.ENOBUFS)
        group.helpers += 1
    threading.Thread(target=run, name="sandbox-egress", daemon=True).start()


def _dial(caller: Caller, address: str, port: int, timeout: float) -> None:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as connection:
        # Options set on the socket that this one replaces are lost. Most clients want this one.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if caller.descriptor(caller.integer(0))[1] & os.O_NONBLOCK:
            connection.setblocking(False)
            with suppress(BlockingIOError):
                connection.connect((address, port))
            _hand_over(caller, connection, errno.EINPROGRESS)
        else:
            connection.settimeout(min(timeout, _CONNECT_SECONDS))
            connection.connect((address, port))
            _hand_over(caller, connection)


def _hand_to_proxy(caller: Caller, proxied: Route) -> None:
    from sandbox.proxy.client import proxy  # slow to import, and many policies need no proxy

    proxy.get().serve(proxied, lambda end: _hand_over(caller, end), caller.group.record_request)


def _hand_over(caller: Caller, connection: socket.socket, error: int = 0) -> None:
    number = caller.integer(0)
    _, flags = caller.descriptor(number)
    connection.setblocking(not flags & os.O_NONBLOCK)
    caller.group.dialed.add(os.fstat(connection.fileno()).st_ino)
    caller.replace_descriptor(number, connection.fileno(), flags & os.O_CLOEXEC)
    caller.answer(error)


def _serve_names(caller: Caller, grants: Grants) -> None:
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as queries:
        with theirs:
            _hand_over(caller, theirs)
        known: dict[str, list[str] | None] = {}
        while length := int.from_bytes(queries.read(2)):
            question = dns.read_question(queries.read(length))
            if question.wants_address and question.name not in known:
                known = {question.name: _look_up(question.name, caller.group, grants)}
            packet = dns.answer(question, known.get(question.name))
            ours.sendall(len(packet).to_bytes(2) + packet)


def _look_up(name: str, group: Group, grants: Grants) -> list[str] | None:
    ports = [port for match in listed(grants.network, name) for port in match.ports]
    if not ports:
        group.record(name, None, None, NOT_LISTED)
        return None
    allowed = []
    for address in resolve(name):
        objections = [objection(grants.network, name, address, port) for port in ports]
        if all(objections):
            group.record(name, None, address, objections[0])
        else:
            group.names.setdefault(address, set()).add(name)
            allowed.append(address)
    return allowed or None
