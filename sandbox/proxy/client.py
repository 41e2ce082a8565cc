"""The host's end of the proxy: starts its process, and hands it the tools' connections."""

import errno
import json
import os
import pickle  # nosec B403  # only written here
import re
import socket
import ssl
import subprocess  # nosec B404
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import certifi

from sandbox.forks import PerProcess
from sandbox.grants import Grants
from sandbox.models import JsonObject
from sandbox.proxy.certificates import new_authority
from sandbox.proxy.routes import TRUST_VARIABLES, Route, authorities, inspected

_SECONDS = 30  # for the proxy to start, and to reach a host
_PASSED_ON = ("SSL_CERT_DIR", "TMPDIR")
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


class Caller(Protocol):
    """The processes that made a connection."""

    connections: list[JsonObject]
    notes: list[str]
    on_release: list[Callable[[Any], None]]

    def record_request(self, entry: JsonObject) -> bool:
        """If it gives False, the request is not sent."""


class Proxy:
    """Its process runs for as long as some template may need it."""

    def __init__(self) -> None:
        self._authority = new_authority()
        self._lock = threading.Lock()
        self._closing = threading.Lock()  # a descriptor's number is free for reuse once closed
        self._users = 0
        self._command: Sequence[str] = ()

    @contextmanager
    def in_use(self, command: Sequence[str]) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._command = command
                self._start()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stop()

    def trust(self, grants: Grants, folder: str) -> dict[str, str]:
        """Writes the certificates that a tool needs, and gives the variables that point to them.

        Where all of its TLS ends at the proxy, one certificate is enough, and loads far sooner.
        """
        if not (any(ends_here := inspected(grants)) or authorities(grants)):
            return {}
        ours, bundle = Path(folder, "proxy.pem"), Path(folder, "authorities.pem")
        ours.write_bytes(self._authority.certificate)
        others = [] if all(ends_here) else _usual_authorities(grants)
        bundle.write_bytes(b"\n".join([self._authority.certificate, *others]))
        return dict.fromkeys(TRUST_VARIABLES, str(bundle)) | {
            "SANDBOX_PROXY_CERTIFICATE": str(ours)
        }

    def serve(
        self,
        route: Route,
        renewed: Callable[[], Route | None],
        hand_over: Callable[[socket.socket], None],
        caller: Caller,
    ) -> None:
        """Lasts as long as the connection, and no longer than the caller."""
        reports, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)

        def hang_up(_: object) -> None:
            with self._closing, suppress(OSError):
                reports.shutdown(socket.SHUT_RDWR)

        caller.on_release.append(hang_up)
        try:
            with theirs:
                for_tool = self._order(route, theirs)
            with for_tool:
                reports.settimeout(_SECONDS)
                if number := int(reports.recv(16) or errno.ECONNRESET):
                    raise OSError(number, os.strerror(number))
                hand_over(for_tool)
            reports.settimeout(None)
            _take_reports(reports, route, renewed, caller)
        finally:
            with suppress(ValueError):
                caller.on_release.remove(hang_up)
            with self._closing:
                reports.close()

    def _order(self, route: Route, reports: socket.socket) -> socket.socket:
        with self._lock:
            if not self._users:
                raise OSError(errno.ECONNRESET, "The proxy has been stopped.")
            if self._process.poll() is not None:
                self._stop()
                self._start()
            for_tool, for_proxy = self._tcp_pair()
            with for_proxy:
                descriptors = [for_proxy.fileno(), reports.fileno()]
                socket.send_fds(self._control, [pickle.dumps(route)], descriptors)
        return for_tool

    def _tcp_pair(self) -> tuple[socket.socket, socket.socket]:
        """Clients set TCP's options on their socket, so a pair of Unix sockets would not do."""
        with suppress(BlockingIOError):
            self._listener.setblocking(False)
            while True:  # whatever else on this machine has connected is turned away
                self._listener.accept()[0].close()
        self._listener.settimeout(_SECONDS)
        near = socket.create_connection(self._listener.getsockname(), _SECONDS)
        while (accepted := self._listener.accept())[1] != near.getsockname():
            accepted[0].close()
        for end in (near, accepted[0]):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return near, accepted[0]

    def _start(self) -> None:
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.settimeout(_SECONDS)
        with theirs:
            theirs.setblocking(True)
            self._process = subprocess.Popen(  # nosec B603  # our own interpreter
                [*self._command, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={name: os.environ[name] for name in _PASSED_ON if name in os.environ},
                start_new_session=True,
            )
        self._control.send(pickle.dumps(self._authority))

    def _stop(self) -> None:
        self._listener.close()
        self._control.close()
        self._process.kill()
        self._process.wait()


proxy = PerProcess(Proxy)


def _take_reports(
    reports: socket.socket, route: Route, renewed: Callable[[], Route | None], caller: Caller
) -> None:
    entry: JsonObject = {}
    note = ""  # holds only until the connection has a request
    while report := json.loads(reports.recv(1 << 16) or b"{}"):
        answer = b"+"
        if "method" in report:
            with suppress(ValueError):
                caller.notes.remove(note)
        if "wants" in report:
            answer = pickle.dumps(renewed())
        elif "status" in report:
            entry["status"] = report["status"]
        elif "note" in report:
            note = f"{report['host']} {report['note']}."
            asked = (each["host"] for each in caller.connections if "method" in each)
            if report["host"] not in asked and note not in caller.notes:
                caller.notes.append(note)
        else:
            entry = {"host": route.sites[0].name, "port": route.port, "reason": None}
            entry |= {"address": route.address, "allowed": "reason" not in report} | report
            if not caller.record_request(entry):
                return
        reports.send(answer, socket.MSG_NOSIGNAL)


def _usual_authorities(grants: Grants) -> list[bytes]:
    """Certificates alone are copied, since such a file may hold a key too."""
    paths = {certifi.where(), ssl.get_default_verify_paths().cafile, *authorities(grants)}
    texts = (Path(path).read_bytes() for path in paths if path)
    return sorted({found for text in texts for found in _CERTIFICATE.findall(text)})
