"""A tool's connections. The supervisor makes each one itself, and hands over the socket."""

import errno
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sandbox.addresses import NOT_LISTED, canonical, listed, objection
from sandbox.grants import Grants
from sandbox.isolation.linux import dns, procfs, sockets
from sandbox.isolation.linux.caller import MOST_HELPERS, Caller, failure
from sandbox.isolation.linux.group import Group
from sandbox.proxy.routes import Route, route

_LOSS_SECONDS = 2  # how long a program may take to look into a call that was interrupted
_DNS_PORT = 53
_NO_LISTENER = "nothing of this run was listening there at the time"
_LOCALHOST = ("127.0.0.1", "::1")
_TOO_MANY = f"A call may have at most {MOST_HELPERS} connections at once. A further one failed."


def resolve(name: str) -> list[str]:
    with suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        return list(dict.fromkeys(canonical(str(entry[4][0])) for entry in found))
    return []


def connect(caller: Caller, to: sockets.Address, grants: Grants, *, has_loopback: bool) -> None:
    """With a loopback of its own, a call finds the host's ports closed rather than forbidden."""
    if to.family == socket.AF_UNIX:
        raise failure(errno.EACCES)
    address, port, group = canonical(to.host), to.port, caller.group
    names = sorted(group.names.get(address, ())) or [address]
    if has_loopback and address in _LOCALHOST:  # found in /etc/hosts, with no look-up
        names.append("localhost")
    objections = {name: objection(grants.network, name, address, port) for name in names}
    name = min(names, key=lambda name: objections[name] is not None)
    if group.helpers >= MOST_HELPERS and _TOO_MANY not in group.notes:
        group.notes.append(_TOO_MANY)
    if port == _DNS_PORT and objections[name]:
        caller.in_background(lambda: _serve_names(caller, grants))
        return
    if objections[name] and has_loopback and to.is_local:
        group.record(name, port, address, f"{objections[name]}, and {_NO_LISTENER}")
        raise failure(errno.ECONNREFUSED)
    group.record(name, port, address, objections[name])
    if objections[name]:
        raise failure(errno.EACCES)
    allowed = [name for name in names if not objections[name]]

    def routed() -> Route | None:
        return route(grants, allowed, address, port, group.run_id or str(group.pid), group.secrets)

    if proxied := routed():
        caller.in_background(lambda: _hand_to_proxy(caller, proxied, routed))
    else:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        sockets.soon(caller, lambda: sockets.dial(caller, family, (address, port)))


def report_error(caller: Caller, last_loss: float) -> None:
    """Answers SO_ERROR, which is how a program asks what became of an interrupted `connect`.

    If a signal came before the supervisor saw that call, the kernel would report no error.
    """
    if time.monotonic() < last_loss + _LOSS_SECONDS:
        inode = sockets.inode(caller)
        is_unused = inode not in caller.group.dialed and sockets.tcp_family(caller)
        if is_unused and inode not in procfs.tcp_sockets():
            caller.write(caller.arguments[3], struct.pack("i", errno.ECONNABORTED))
            caller.answer()
            return
    caller.let_through()


def _hand_to_proxy(caller: Caller, proxied: Route, renewed: Callable[[], Route | None]) -> None:
    from sandbox.proxy.client import proxy  # slow to import, and many policies need no proxy

    proxy.get().serve(proxied, renewed, partial(sockets.hand_over, caller), caller.group)


def _serve_names(caller: Caller, grants: Grants) -> None:
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as queries:
        with theirs:
            sockets.hand_over(caller, theirs)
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
