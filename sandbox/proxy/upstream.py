"""Connections to hosts. They outlive a call, so that the next one needs no handshake."""

import socket
import ssl
import threading
import time
from functools import lru_cache
from typing import NamedTuple

import certifi
import h11

from sandbox.proxy.routes import Refused, Route, Site
from sandbox.proxy.streams import HttpStream, wait

IDLE_SECONDS = 60
_MOST_IDLE = 256
_CONNECT_SECONDS = 10


class Target(NamedTuple):
    """Calls share a connection only within a run, and with the same credentials and rules."""

    run: str
    address: str
    port: int
    site: Site
    authorities: tuple[str, ...] | None  # None: plain HTTP


class Pool:
    def __init__(self) -> None:
        self._idle: list[tuple[Target, HttpStream, float]] = []
        self._lock = threading.Lock()

    def reaches(self, route: Route) -> bool:
        self.sweep()
        place = route.run, route.address, route.port
        return any(target[:3] == place for target, *_ in self._idle)

    def take(self, target: Target) -> HttpStream | None:
        self.sweep()
        with self._lock:
            entry = next((entry for entry in reversed(self._idle) if entry[0] == target), None)
            if entry:
                self._idle.remove(entry)
        return entry[1] if entry else None

    def give_back(self, target: Target, stream: HttpStream) -> None:
        with self._lock:
            self._idle.append((target, stream, time.monotonic()))

    def sweep(self) -> None:
        """An idle connection that can be read has been closed, or is out of step."""
        with self._lock:
            readable = wait(*(stream.socket for _, stream, _ in self._idle), timeout=0)
            oldest = time.monotonic() - IDLE_SECONDS
            kept: list[tuple[Target, HttpStream, float]] = []
            for entry in reversed(self._idle):
                if len(kept) < _MOST_IDLE and entry[2] > oldest and entry[1].socket not in readable:
                    kept.append(entry)
                else:
                    entry[1].socket.close()
            self._idle = kept[::-1]


def dial(route: Route) -> socket.socket:
    stream = socket.create_connection((route.address, route.port), _CONNECT_SECONDS)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return stream


def speak_http(stream: socket.socket, target: Target) -> HttpStream:
    if target.authorities is not None:
        stream.settimeout(_CONNECT_SECONDS)
        try:
            stream = _context(target.authorities).wrap_socket(
                stream, server_hostname=target.site.name
            )
        except ssl.SSLCertVerificationError as error:
            raise Refused(
                f"has a certificate that the proxy does not trust ({error.verify_message}). Name "
                "its authority's file as SSL_CERT_FILE in the tool's `env`"
            ) from None
        except OSError as error:
            raise Refused(f"did not complete a TLS handshake ({error.strerror or error})") from None
    return HttpStream(stream, h11.CLIENT)


@lru_cache(maxsize=64)
def _context(authorities: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # many private authorities would fail it
    context.set_alpn_protocols(["http/1.1"])
    for path in (certifi.where(), *authorities):  # what most Python clients trust
        context.load_verify_locations(path)
    return context
