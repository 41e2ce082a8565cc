"""Sockets as the proxy uses them: peeked at, read as HTTP, or joined to one another."""

import select
import socket
import ssl
from contextlib import suppress

import h11

from sandbox.proxy.routes import Refused

CHUNK = 1 << 18
STALL_SECONDS = 300  # for a peer that takes or gives nothing in the middle of a step
_LONGEST_HEAD = 1 << 17
_HUNG_UP = 0x2000  # POLLRDHUP, which some builds of Python do not name


class HttpStream:
    def __init__(self, stream: socket.socket, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self.socket = stream
        self.http = h11.Connection(role, _LONGEST_HEAD)

    def read(self, on_behalf_of: socket.socket | None = None) -> object:
        """The next event. The wait ends early if the tool that it is for has hung up."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            while (data := _take(self.socket)) is None:
                if self.socket not in wait(self.socket, unless_closed=on_behalf_of):
                    raise ConnectionAbortedError
            self.http.receive_data(data)
        return event

    def is_open(self) -> bool:
        """Between requests, anything to read means that the peer has closed or is out of step."""
        try:
            return _take(self.socket) is None
        except OSError:
            return False

    def next_cycle(self) -> bool:
        """Get ready for another request, if both sides have finished this one and will go on."""
        if is_done := {self.http.our_state, self.http.their_state} == {h11.DONE}:
            self.http.start_next_cycle()
        return is_done

    def write(self, *events: h11.Event) -> None:
        self.socket.settimeout(STALL_SECONDS)
        self.socket.sendall(b"".join(self.http.send(event) or b"" for event in events))


def wait(
    *streams: socket.socket, unless_closed: socket.socket | None = None, timeout: int | None = None
) -> list[socket.socket]:
    """Those that can be read."""
    poll = select.poll()
    for stream in streams:
        poll.register(stream, select.POLLIN)
    if unless_closed:
        poll.register(unless_closed, _HUNG_UP)
    ready = dict(poll.poll(timeout))
    return [stream for stream in streams if stream.fileno() in ready]


def first_line(stream: socket.socket) -> bytes:
    """The first line that is not blank, or the start of what is not text. Nothing is consumed."""
    seen = b""
    while len(seen) < _LONGEST_HEAD // 2:
        seen = _peek(stream, len(seen) + 1)
        line, ended, _ = seen.lstrip().partition(b"\n")
        if ended or (line and not line[:1].isalpha()):
            return line
    raise Refused("was sent a first line that is too long")


def server_name(stream: socket.socket) -> str | None:
    """The name in the TLS handshake that is waiting to be read. OpenSSL does the parsing."""
    names: list[str | None] = []

    def note(_: object, name: str | None, __: object) -> int:
        names.append(name)
        return ssl.ALERT_DESCRIPTION_ACCESS_DENIED

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = note
    incoming, seen = ssl.MemoryBIO(), 0
    reader = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while seen < _LONGEST_HEAD // 2:
        seen += incoming.write(_peek(stream, seen + 1)[seen:])
        try:
            reader.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLError:
            break
    if not names:
        raise Refused("was sent a TLS handshake that cannot be read")
    return names[0]


def relay(
    tool: socket.socket, host: socket.socket, to_host: bytes = b"", to_tool: bytes = b""
) -> None:
    """Copy both ways until the host has finished, or the tool has and the host stays silent."""
    unsent, reading = {tool: to_tool, host: to_host}, {tool, host}
    while host in reading or unsent[tool]:
        poll, is_moving = select.poll(), False
        for source, target in ((tool, host), (host, tool)):
            if source in reading and not unsent[target] and (data := _take(source)) is not None:
                unsent[target], is_moving = data, True
                if not data:
                    reading.remove(source)
                    socket.socket.shutdown(target, socket.SHUT_WR)  # TLS must go on being read
            if unsent[target]:
                target.setblocking(False)
                with suppress(BlockingIOError, ssl.SSLWantWriteError, ssl.SSLWantReadError):
                    unsent[target], is_moving = unsent[target][target.send(unsent[target]) :], True
        for stream, other in ((tool, host), (host, tool)):
            events = select.POLLIN * (stream in reading and not unsent[other])
            if events := events | select.POLLOUT * bool(unsent[stream]):
                poll.register(stream, events)
        is_whole = tool in reading and not unsent[host]
        if not is_moving and not poll.poll(None if is_whole else STALL_SECONDS * 1000):
            return


def _take(stream: socket.socket) -> bytes | None:
    """None if nothing has come. Over TLS, a readable socket may hold no data, and the reverse."""
    stream.setblocking(False)
    try:
        return stream.recv(CHUNK)
    except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
        return None


def _peek(stream: socket.socket, least: int) -> bytes:
    stream.setblocking(True)
    if len(stream.recv(least, socket.MSG_PEEK | socket.MSG_WAITALL)) < least:
        raise ConnectionAbortedError
    return stream.recv(_LONGEST_HEAD, socket.MSG_PEEK)
