"""Passes one request on to its host, and the reply back. h11 writes both anew."""

import select
import socket
from collections.abc import Callable

import h11

from sandbox.proxy import streams
from sandbox.proxy.credentials import Exchange, Headers, Mask
from sandbox.proxy.routes import UNBOUND, UNINSPECTED, Refused, Site
from sandbox.proxy.rules import wants_websocket
from sandbox.proxy.streams import HttpStream

_WHOLE_BODY = 1 << 20  # bytes: a reply up to this long is masked in one piece
_FRAMING = {b"host", b"content-length", b"transfer-encoding"}
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"upgrade", b"alt-svc"}
_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


class Forwarding:
    """Making one sends nothing to the host, so the request can first be put on record.

    The request and the reply then flow at once, since a host may answer before it has read all.
    """

    _host: HttpStream

    def __init__(
        self, tool: HttpStream, request: h11.Request, site: Site, is_safe: bool, call: socket.socket
    ) -> None:
        self._tool, self._site, self._call = tool, site, call
        self._exchange = exchange = Exchange(site, is_safe)
        dropped = {b"accept-encoding"} if site.credentials else set()
        headers = [(n, exchange.header(n, v)) for n, v in _end_to_end(request, dropped)]
        headers += [(b"Accept-Encoding", b"identity")] if site.credentials else []
        headers += _WEBSOCKET if wants_websocket(request) else []
        try:
            target = exchange.target(request.target)
            head = h11.Request(method=request.method, target=target, headers=headers)
        except h11.LocalProtocolError:  # its message would quote the credential
            raise Refused("was to get a credential that cannot stand in a header") from None
        self._start: list[h11.Event] = [head]
        if site.credentials and not tool.http.they_are_waiting_for_100_continue:
            self._start.append(self._checked(tool.read()))
        self._mask = Mask(site.credentials, exchange.echoes)
        self.credentials = exchange.used
        # A login of these kinds holds for the connection. A server may take such a body for the
        # next request.
        asked = dict(request.headers)
        login = asked.get(b"authorization", b"").lower()
        is_odd = request.method in (b"GET", b"HEAD") and len(_FRAMING & asked.keys()) > 1
        self.may_share = not (is_odd or login.startswith((b"ntlm", b"negotiate")))

    def run(self, host: HttpStream, on_status: Callable[[int], object]) -> None:
        """Leaves the end of the reply unsent, so that the host can be free before it goes."""
        self._host, tool = host, self._tool
        host.queue(*self._start)
        while isinstance(head := self._read(), h11.InformationalResponse):
            if head.status_code == 101:
                on_status(101)
                self._pass_head(head, self._masked(head) + _WEBSOCKET)
                tool.unsent += host.http.trailing_data[0]
                host.unsent += tool.http.trailing_data[0]
                streams.relay(tool, host, self._call)
                return
            if tool.http.their_http_version == b"1.1":
                self._pass_head(head, self._masked(head))
        if not isinstance(head, h11.Response):
            raise ConnectionResetError
        on_status(head.status_code)
        self._pass_reply(head)
        while (tool.http.their_state is h11.SEND_BODY or host.unsent) and not host.is_cut:
            self._move()  # the host has answered early, and may still want the rest

    def _pass_reply(self, head: h11.Response) -> None:
        tool, headers, given = self._tool, self._masked(head), dict(head.headers)
        length = None if b"transfer-encoding" in given else given.get(b"content-length")
        if tool.http.their_state is h11.SEND_BODY:
            headers.append((b"Connection", b"close"))
        body, event = bytearray(), None
        if self._site.credentials:
            codings = {value.lower() for name, value in head.headers if name == b"content-encoding"}
            if head.status_code == 206 or codings - {b"identity"}:
                raise Refused(
                    f"sent a compressed or partial reply, which could hide a credential. {UNBOUND}"
                )
            if length and int(length) <= _WHOLE_BODY:
                while isinstance(event := self._read(), h11.Data):
                    body += event.data
        if masked := self._mask.whole(bytes(body)):
            headers = [(n, v) for n, v in headers if n.lower() != b"content-length"]
            headers.append((b"Content-Length", b"%d" % len(masked)))
        self._pass_head(head, headers)
        while not isinstance(event, h11.EndOfMessage):
            event = self._read()
            data = bytes(event.data) if isinstance(event, h11.Data) else b""
            if piece := self._mask.stream(data):
                tool.queue(h11.Data(piece))
        trailers = self._masked(event) if tool.http.their_http_version == b"1.1" else []
        tool.queue(*[h11.Data(masked)] * bool(masked), h11.EndOfMessage(headers=trailers))

    def _pass_head(self, head: h11.Response | h11.InformationalResponse, headers: Headers) -> None:
        reason = self._mask.whole(head.reason)
        self._tool.queue(type(head)(status_code=head.status_code, headers=headers, reason=reason))

    def _read(self) -> object:
        """The next event of the reply."""
        while True:
            try:
                if (event := self._host.http.next_event()) is not h11.NEED_DATA:
                    return event
            except h11.RemoteProtocolError:  # its message might quote a credential
                if self._host.http.trailing_data[1]:
                    raise ConnectionResetError from None  # the tool sees the host hang up
                raise Refused(f"sent a reply that is not valid HTTP/1.1. {UNINSPECTED}") from None
            self._move()

    def _move(self) -> None:
        """Sends and receives what it can, or else waits. Neither side is read far ahead."""
        tool, host = self._tool, self._host
        is_uploading = tool.http.their_state is h11.SEND_BODY and not host.is_cut
        has_moved = False
        if is_uploading and not host.unsent:
            while tool.http.their_state is h11.SEND_BODY:
                if (event := tool.http.next_event()) is h11.NEED_DATA:
                    break
                host.queue(self._checked(event))
            has_moved = tool.http.their_state is not h11.SEND_BODY or tool.receive()
        try:
            has_moved |= host.flush()
        except OSError:  # it may have answered early, and closed
            host.cut()
            return
        has_moved |= tool.flush()
        is_downloading = host.http.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY)
        if (is_downloading and not tool.unsent and host.receive()) or has_moved:
            return
        is_sent = not (is_uploading or host.unsent)
        ready = streams.poll(
            {
                tool.socket: tool.events(is_uploading and not host.unsent)
                | streams.HUNG_UP * (is_sent and not host.is_cut),
                host.socket: host.events(is_downloading and not tool.unsent),
                self._call: streams.HUNG_UP * (not host.unsent),
            },
            streams.STALL_SECONDS if host.unsent or tool.unsent else None,
        )
        if not ready or self._call in ready:
            raise ConnectionAbortedError
        if is_sent and ready.get(tool.socket, 0) & ~select.POLLOUT:
            host.cut()  # whether the tool has left or is still listening, the host sees what it did

    def _checked(self, event: object) -> h11.Data | h11.EndOfMessage:
        if isinstance(event, h11.Data):
            self._exchange.check_absent(event.data, "the body")
        elif not isinstance(event, h11.EndOfMessage) or event.headers:
            raise Refused(f"was sent headers after the body. {UNINSPECTED}")
        return event

    def _masked(self, head: h11.Response | h11.InformationalResponse | h11.EndOfMessage) -> Headers:
        whole, headers = self._mask.whole, _end_to_end(head, set())
        return [(n, v) if n.lower() in _FRAMING else (whole(n), whole(v)) for n, v in headers]


def _end_to_end(
    head: h11.Request | h11.Response | h11.InformationalResponse | h11.EndOfMessage,
    dropped: set[bytes],
) -> Headers:
    """Without the headers that concern only one connection (RFC 9110, section 7.6.1)."""
    named = b",".join(value for name, value in head.headers if name == b"connection")
    dropped = (
        dropped | _HOP_BY_HOP | {name.strip() for name in named.lower().split(b",")} - _FRAMING
    )
    return [
        (name, value) for name, value in head.headers.raw_items() if name.lower() not in dropped
    ]
