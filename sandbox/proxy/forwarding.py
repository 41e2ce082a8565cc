"""Passes one request on to its host, and the reply back. h11 writes both anew."""

from collections.abc import Callable
from contextlib import suppress

import h11

from sandbox.proxy.credentials import Exchange, Headers, Mask
from sandbox.proxy.routes import Refused, Site
from sandbox.proxy.rules import UNINSPECTED
from sandbox.proxy.streams import HttpStream, relay

_WHOLE_BODY = 1 << 20  # bytes: a reply up to this long is masked in one piece
_FRAMING = {b"host", b"content-length", b"transfer-encoding"}
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"te", b"upgrade", b"alt-svc"}
_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


class Forwarding:
    """Making one sends nothing to the host, so the request can first be put on record."""

    def __init__(self, tool: HttpStream, request: h11.Request, site: Site, is_safe: bool) -> None:
        exchange = Exchange(site, is_safe)
        asked = dict(request.headers)
        dropped = {b"expect", b"accept-encoding"} if site.credentials else {b"expect"}
        headers = [(n, exchange.header(n, v)) for n, v in _end_to_end(request, dropped)]
        headers += [(b"Accept-Encoding", b"identity")] if site.credentials else []
        headers += _WEBSOCKET if asked.get(b"upgrade", b"").lower() == b"websocket" else []
        try:
            target = exchange.target(request.target)
            self._head = h11.Request(method=request.method, target=target, headers=headers)
        except h11.LocalProtocolError:  # its message would quote the credential
            raise Refused("was to get a credential that cannot stand in a header") from None
        self._tool, self._site = tool, site
        if tool.http.they_are_waiting_for_100_continue:
            tool.write(h11.InformationalResponse(status_code=100, headers=[]))
        self._body = self._read_body()
        if isinstance(self._body, h11.Data):
            exchange.check_absent(self._body.data, "the body")
        self._mask = Mask(site.credentials, exchange.echoes)
        self.credentials = exchange.used
        # A login of these kinds holds for the connection. A server may take such a body for the
        # next request.
        login = asked.get(b"authorization", b"").lower()
        is_odd = request.method in (b"GET", b"HEAD") and isinstance(self._body, h11.Data)
        self.may_share = not (is_odd or login.startswith((b"ntlm", b"negotiate")))

    def send(self, host: HttpStream) -> None:
        events: list[h11.Event] = [self._head, self._body]
        while True:
            try:
                host.write(*events)
            except OSError:  # it may have answered early, and closed
                host.http.send_failed()
                return
            if isinstance(events[-1], h11.EndOfMessage):
                return
            events = [self._read_body()]

    def answer(self, host: HttpStream, on_status: Callable[[int], None]) -> list[h11.Event]:
        """Returns the reply's last events unsent, so that the host can be free before they go."""
        tool, head = self._tool, self._read_head(host)
        on_status(head.status_code)
        headers = self._masked(_end_to_end(head, set()))
        if isinstance(head, h11.InformationalResponse):
            tool.write(h11.InformationalResponse(status_code=101, headers=headers + _WEBSOCKET))
            relay(tool.socket, host.socket, tool.http.trailing_data[0], host.http.trailing_data[0])
            return []
        given = dict(head.headers)
        if self._site.credentials:
            codings = {value.lower() for name, value in head.headers if name == b"content-encoding"}
            if head.status_code == 206 or codings - {b"identity"}:
                raise Refused("sent a compressed or partial reply, which could hide a credential")
        length = None if b"transfer-encoding" in given else given.get(b"content-length")
        is_whole = bool(self._site.credentials and length and int(length) <= _WHOLE_BODY)
        events: list[h11.Event] = []
        if is_whole and (body := self._mask.whole(b"".join(iter(lambda: self._read(host), b"")))):
            headers = [(n, v) for n, v in headers if n.lower() != b"content-length"]
            headers.append((b"Content-Length", b"%d" % len(body)))
            events.append(h11.Data(body))
        reason = self._mask.whole(head.reason)
        events.insert(0, h11.Response(status_code=head.status_code, headers=headers, reason=reason))
        left = int(length) if length else None
        while host.http.their_state is h11.SEND_BODY:
            # Where all of the body has come, the end follows at once and nothing need go ahead.
            if events and left != 0:
                tool.write(*events)
                events = []
            data = self._read(host)
            left = left and left - len(data)
            if masked := self._mask.stream(data):
                events.append(h11.Data(masked))
        return [*events, h11.EndOfMessage()]

    def _read_body(self) -> h11.Data | h11.EndOfMessage:
        event = self._tool.read()
        if isinstance(event, h11.Data) or (
            isinstance(event, h11.EndOfMessage) and not event.headers
        ):
            return event
        raise Refused(f"was sent headers after the body. {UNINSPECTED}")

    def _read_head(self, host: HttpStream) -> h11.Response | h11.InformationalResponse:
        with suppress(h11.RemoteProtocolError):
            while isinstance(event := host.read(self._tool.socket), h11.InformationalResponse):
                if event.status_code == 101:
                    return event
            if isinstance(event, h11.Response):
                return event
        raise ConnectionResetError  # the tool sees what it would have seen: no reply

    def _read(self, host: HttpStream) -> bytes:
        """The next piece of the reply's body, or nothing at its end. Trailers are dropped."""
        try:
            event = host.read(self._tool.socket)
        except h11.RemoteProtocolError:
            raise ConnectionResetError from None
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    def _masked(self, headers: Headers) -> Headers:
        whole = self._mask.whole
        return [(n, v) if n.lower() in _FRAMING else (whole(n), whole(v)) for n, v in headers]


def _end_to_end(
    head: h11.Request | h11.Response | h11.InformationalResponse, dropped: set[bytes]
) -> Headers:
    """Without the headers that concern only one connection (RFC 9110, section 7.6.1)."""
    named = b",".join(value for name, value in head.headers if name == b"connection")
    dropped = (
        dropped | _HOP_BY_HOP | {name.strip() for name in named.lower().split(b",")} - _FRAMING
    )
    return [
        (name, value) for name, value in head.headers.raw_items() if name.lower() not in dropped
    ]
