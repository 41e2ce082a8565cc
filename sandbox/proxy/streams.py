"""Sockets as the proxy uses them: peeked at, read as HTTP, or joined to one another."""

import re
import select
import socket
import ssl
import struct
from contextlib import suppress

import h11

from sandbox.proxy.routes import UNINSPECTED, Refused

CHUNK = 1 << 18
STALL_SECONDS = 300  # for a peer that takes or gives nothing in the middle of a step
HUNG_UP = 0x2000  # POLLRDHUP, which some builds of Python do not name
OPENING_SECONDS = 10  # for the rest of a first line or a TLS hello
_LONGEST_HEAD = 1 << 17
_TLS_RECORD = 1 << 14  # the most that one read gives over TLS
_NOT_READY = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError
# A method is a token (RFC 9110, section 5.6.2), and white space follows it.
_UNFINISHED_REQUEST_LINE = re.compile(rb"[\w!#$%&'*+.^`|~-]*+(?:[^\S\n][^\n]*+)?")


class Stream:
    """A socket that never blocks, and what is still to be sent on it."""

    def __init__(self, stream: socket.socket) -> None:
        stream.setblocking(False)
        self.socket = stream
        self.unsent = bytearray()
        self.is_cut = False  # nothing more will be sent

    def take(self) -> bytes | None:
        """None if nothing has come. Over TLS, only trying tells: `poll` may be wrong either way."""
        pieces = []
        with suppress(*_NOT_READY):
            pieces.append(self.socket.recv(CHUNK))
            while len(pieces[-1]) == _TLS_RECORD and len(pieces) * _TLS_RECORD < CHUNK:
                pieces.append(self.socket.recv(_TLS_RECORD))
        return b"".join(pieces) if pieces else None

    def flush(self) -> bool:
        """Sends what the socket will take, and says whether it took any."""
        before = len(self.unsent)
        with suppress(*_NOT_READY):
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        return len(self.unsent) < before

    def drain(self) -> None:
        while self.flush() or self.unsent:
            if self.unsent and not poll({self.socket: select.POLLOUT}, STALL_SECONDS):
                raise TimeoutError

    def cut(self) -> None:
        self.unsent.clear()
        self.is_cut = True
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_WR)  # TLS must go on being read

    def events(self, is_read: bool) -> int:
        return select.POLLIN * is_read | select.POLLOUT * bool(self.unsent)


class HttpStream(Stream):
    def __init__(self, stream: socket.socket, role: type[h11.CLIENT | h11.SERVER]) -> None:
        super().__init__(stream)
        self.http = h11.Connection(role, _LONGEST_HEAD)

    def receive(self) -> bool:
        if (data := self.take()) is not None:
            self.http.receive_data(data)
        return data is not None

    def read(self) -> object:
        """Waits for the next event."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            while not self.receive():
                wait(self.socket)
        return event

    def queue(self, *events: h11.Event) -> None:
        for event in events:
            self.unsent += self.http.send(event) or b""

    def is_open(self) -> bool:
        """Between requests, anything to read means that the peer has closed or is out of step."""
        try:
            return self.take() is None
        except OSError:
            return False

    def next_cycle(self) -> bool:
        """Get ready for another request, if both sides have finished this one and will go on."""
        states = {self.http.our_state, self.http.their_state}
        if is_done := states == {h11.DONE} and not self.is_cut:
            self.http.start_next_cycle()
        return is_done

    def finish(self) -> None:
        """Closing with some of a request unread would reset the connection, and lose the reply."""
        self.drain()
        if isinstance(self.socket, ssl.SSLSocket):
            with suppress(OSError):
                self.socket.unwrap()  # the alert tells a reply's end from a broken connection
        self.cut()
        while wait(self.socket, timeout=STALL_SECONDS) and socket.socket.recv(self.socket, CHUNK):
            pass


def poll(wanted: dict[socket.socket, int], timeout: float | None) -> dict[socket.socket, int]:
    """The sockets on which something has happened, and what."""
    polling = select.poll()
    for stream, events in wanted.items():
        if events:
            polling.register(stream, events)
    ready = dict(polling.poll(timeout and timeout * 1000))
    return {stream: ready[stream.fileno()] for stream in wanted if stream.fileno() in ready}


def wait(*streams: socket.socket, timeout: float | None = None) -> list[socket.socket]:
    """Those that can be read."""
    return list(poll(dict.fromkeys(streams, select.POLLIN), timeout))


def first_line(stream: socket.socket) -> bytes:
    """The first line that is not blank, or the start of what is not HTTP. Nothing is consumed."""
    seen = b""
    while _UNFINISHED_REQUEST_LINE.fullmatch(seen.lstrip()):
        seen = peek(stream, len(seen) + 1)
    return seen.lstrip().partition(b"\n")[0]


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
    while True:
        seen += incoming.write(peek(stream, seen + 1)[seen:])
        try:
            reader.do_handshake()
        except ssl.SSLWantReadError:
            continue
        except ssl.SSLError:
            break
    if not names:
        raise Refused("was sent a TLS handshake that cannot be read")
    return names[0]


def relay(tool: Stream, host: Stream, call: socket.socket) -> None:
    """Copies both ways until the host has finished, or the tool has and its call is over."""
    reading, ways = {tool, host}, ((tool, host), (host, tool))
    while host in reading or tool.unsent:
        has_moved = False
        for source, target in ways:
            if source in reading and not target.unsent and (data := source.take()) is not None:
                target.unsent += data
                has_moved = True
                if not data:
                    reading.remove(source)
                    target.cut()
            has_moved |= target.flush()
        if not has_moved:
            wanted = {a.socket: a.events(a in reading and not b.unsent) for a, b in ways}
            wanted[call] = HUNG_UP * (tool not in reading)
            ready = poll(wanted, STALL_SECONDS if host.unsent else None)
            if not ready or call in ready:
                return


def peek(stream: socket.socket, least: int) -> bytes:
    stream.setblocking(True)
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", OPENING_SECONDS, 0))
    got = len(stream.recv(least, socket.MSG_PEEK | socket.MSG_WAITALL))
    if not got:
        raise ConnectionAbortedError
    if not least <= got < _LONGEST_HEAD // 2:
        raise Refused(f"was sent a first line or a TLS hello that does not end. {UNINSPECTED}")
    return stream.recv(_LONGEST_HEAD, socket.MSG_PEEK)
