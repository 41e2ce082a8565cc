"""The proxy's process. It serves each connection of a tool in a thread, and ends with its host."""

import errno
import json
import pickle  # nosec B403  # only the host writes to it
import resource
import socket
import ssl
import sys
import threading
from contextlib import suppress
from http import HTTPStatus

import h11

from sandbox.proxy import rules, streams, upstream
from sandbox.proxy.certificates import Authority, server_context
from sandbox.proxy.forwarding import Forwarding
from sandbox.proxy.routes import UNINSPECTED, Refused, Route, Site
from sandbox.proxy.streams import HttpStream, Stream
from sandbox.proxy.upstream import Pool, Target

_TLS_HANDSHAKE = b"\x16"
_LONGEST_ORDER = 1 << 18
_NO_REQUEST = (
    "was sent no request after the TLS handshake, in which the tool was shown the certificate of "
    f"the sandbox's proxy, with HTTP/1.1 only, and not the host's own TLS. {UNINSPECTED}"
)


def main() -> None:
    control = socket.socket(fileno=int(sys.argv.pop()))
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    authority, pool = pickle.loads(control.recv(_LONGEST_ORDER)), Pool()  # nosec B301
    while True:
        while not streams.wait(control, timeout=upstream.IDLE_SECONDS):
            pool.sweep()
        order, descriptors, *_ = socket.recv_fds(control, _LONGEST_ORDER, 2)
        if not order:
            return
        ends = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        with suppress(ValueError, RuntimeError):  # out of descriptors or threads: only it fails
            tool, reports = ends
            parts = pickle.loads(order), tool, reports, authority, pool  # nosec B301
            threading.Thread(target=Connection(*parts).serve, daemon=True).start()


class Connection:
    def __init__(
        self,
        route: Route,
        tool: socket.socket,
        reports: socket.socket,
        authority: Authority,
        pool: Pool,
    ) -> None:
        self._route, self._tool, self._reports = route, tool, reports
        self._authority, self._pool = authority, pool
        self._dialed: socket.socket | None = None  # made beforehand, and not yet spoken on
        self._own: dict[Target, HttpStream] = {}  # those that are not in the pool
        self._may_share = True
        self._request: dict[str, object] = {}  # what is known of the request under way

    def serve(self) -> None:
        with self._reports, self._tool, suppress(OSError, h11.ProtocolError):
            try:
                # A host that is down must fail the tool's `connect`, as it would unconfined.
                if not self._pool.reaches(self._route):
                    self._dialed = upstream.dial(self._route)
            except OSError as error:
                self._reports.send(b"%d" % (error.errno or errno.ETIMEDOUT))
                return
            self._reports.send(b"0")
            try:
                self._tell_protocol()
            except Refused as refusal:
                self._report(reason=str(refusal))
            finally:
                self._close_hosts()

    def _tell_protocol(self) -> None:
        route, tool = self._route, self._tool
        speaks_first = tool in streams.wait(*filter(None, (tool, self._dialed)))
        if speaks_first and streams.peek(tool, 1).startswith(_TLS_HANDSHAKE):
            self._serve_tls(route.site(streams.server_name(tool) or route.address))
        elif not any(site.inspect for site in route.sites):
            self._relay()
        elif speaks_first and b"HTTP/" in streams.first_line(tool).upper():
            self._serve_http(HttpStream(tool, h11.SERVER), None)
        elif not (route.port in (80, 443) or any(site.is_guarded for site in route.sites)):
            self._relay()
        elif speaks_first or streams.peek(self._plain(), 1):
            raise Refused(f"was to speak something other than HTTP. {UNINSPECTED}")

    def _serve_tls(self, site: Site) -> None:
        self._request = {"host": site.name}
        if not site.inspect:
            self._relay()
            return
        # The host's certificate comes first, so that a bad one fails the tool's handshake.
        self._host(self._target(site, is_tls=True))
        context = server_context(self._authority, site.name)
        # Said beforehand, since a client that gives up may end its call before we can tell.
        self._report(note=_NO_REQUEST)
        self._tool.settimeout(streams.STALL_SECONDS)
        try:
            tool = context.wrap_socket(self._tool, server_side=True)
        except ssl.SSLError as error:
            if "ALERT" in str(error.reason):
                raise Refused(
                    "was not reached, since the client refused the proxy's certificate. Give the "
                    "host `inspect: false` under `network`"
                ) from None
            raise
        with tool:
            self._serve_http(HttpStream(tool, h11.SERVER), site.name)

    def _relay(self) -> None:
        with self._plain() as host:
            streams.relay(Stream(self._tool), Stream(host), self._reports)

    def _serve_http(self, tool: HttpStream, tls_name: str | None) -> None:
        try:
            while True:
                self._request = {"host": tls_name} if tls_name else {}
                if not isinstance(request := tool.read(), h11.Request):
                    break
                self._forward(tool, request, tls_name)
                if not tool.next_cycle():
                    break
        except h11.RemoteProtocolError as error:
            if not tool.http.trailing_data[1]:  # or else the tool has merely hung up
                what = str(error).partition(":")[0]  # the rest quotes a query or a header
                self._refuse(tool, f"was sent malformed HTTP ({what[:100]})")
        except Refused as refusal:
            self._refuse(tool, str(refusal))
        finally:
            self._close_hosts()
            tool.drain()  # even of a reply that broke off, the tool gets what came
        tool.finish()

    def _forward(self, tool: HttpStream, request: h11.Request, tls_name: str | None) -> None:
        # The query is left out of the record, since it often holds codes and signatures.
        path = request.target.decode().partition("?")[0]
        self._request |= {"method": request.method.decode()[:20], "path": path[:300]}
        if any(site.credentials for site in self._route.sites):
            # A process that outlives its call may since have been given other secrets.
            self._route = pickle.loads(self._report(wants="route"))  # nosec B301
        site = rules.site_of(request, self._route, tls_name)
        self._request["host"] = site.name
        rules.check(request, site)
        is_safe = tls_name is not None or self._route.is_loopback
        forwarding = Forwarding(tool, request, site, is_safe, self._reports)
        self._report(credentials=forwarding.credentials)
        target = self._target(site, is_tls=tls_name is not None)
        host = self._host(target)
        forwarding.run(host, lambda status: self._report(status=status))
        self._may_share &= forwarding.may_share
        if host.http.trailing_data != (b"", False) or not host.next_cycle():
            self._own.pop(target).socket.close()
        elif self._may_share:
            self._pool.give_back(target, self._own.pop(target))
        tool.drain()

    def _refuse(self, tool: HttpStream, reason: str) -> None:
        self._report(reason=reason)
        if tool.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise ConnectionAbortedError  # a reply has begun, and must not look complete
        message = f"Refused by the sandbox: {self._request.get('host', 'The host')} {reason}."
        body = json.dumps({"error": {"message": message}}).encode()
        headers = [("Content-Type", "application/json"), ("Connection", "close")]
        headers.append(("Content-Length", str(len(body))))
        status = HTTPStatus.FORBIDDEN
        tool.queue(h11.Response(status_code=status, headers=headers, reason=status.phrase))
        if self._request.get("method") != "HEAD":
            tool.queue(h11.Data(body))

    def _target(self, site: Site, is_tls: bool) -> Target:
        route = self._route
        authorities = route.authorities if is_tls else None
        return Target(route.run, route.address, route.port, site, authorities)

    def _close_hosts(self) -> None:
        for stream in filter(None, [self._dialed, *(host.socket for host in self._own.values())]):
            stream.close()

    def _host(self, target: Target) -> HttpStream:
        if target in self._own and not self._own[target].is_open():
            self._own.pop(target).socket.close()
        if self._dialed and streams.wait(self._dialed, timeout=0):
            self._plain().close()  # the host has tired of waiting
        if target not in self._own:
            self._own[target] = self._pool.take(target) or upstream.speak_http(
                self._plain(), target
            )
        return self._own[target]

    def _plain(self) -> socket.socket:
        dialed, self._dialed = self._dialed, None
        return dialed or upstream.dial(self._route)

    def _report(self, **facts: object) -> bytes:
        """Waits until it is in the call's record. Nothing goes on for a call that has ended."""
        self._reports.send(json.dumps(self._request | facts).encode())
        if not (answer := self._reports.recv(_LONGEST_ORDER)):
            raise ConnectionAbortedError
        return answer
