"""Judges the head of a request. What two servers could read in different ways is refused."""

import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import unquote, unquote_plus

import h11

from sandbox.proxy.routes import UNBOUND, UNINSPECTED, Refused, Route, Site

_HOST = re.compile(r"(?:\[(?P<address>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,5}))?")
# With these, some servers act on another method, path or site than the request names.
_OVERRIDES = """
    x-http-method x-http-method-override x-method-override x-original-method x-original-url
    x-original-uri x-rewrite-url x-forwarded-host x-forwarded-prefix x-host forwarded
    x-forwarded-server x-forwarded-uri x-original-host x-http-host-override
""".split()
# PHP reads a dot or a bracket in a name as an underscore. Google's APIs take the last spelling.
_METHOD_IN_QUERY = re.compile(r"(?:^|[&;]) *(?:[_.\[]method|\$httpMethod)\b", re.I)
# Clients offer these unasked, and go on in HTTP/1.1 if the offer is ignored.
_OPTIONAL_UPGRADE = re.compile(rb"h2c|TLS/[\d.]+", re.I)
_UNCLEAR_PATH = re.compile(r"[\0-\x1f\x7f\\?#\ufffd]|/[/;]|%[0-9a-f]{2}|%u|/[. ]+(?:[/;]|$)", re.I)


def site_of(request: h11.Request, route: Route, tls_name: str | None) -> Site:
    """The site that a request is for. Over TLS, it must be the one that the handshake named."""
    if request.http_version not in (b"1.0", b"1.1") or not request.target.startswith(b"/"):
        raise Refused(f"was sent something other than a plain HTTP/1.1 request. {UNINSPECTED}")
    headers = dict(request.headers)
    if not (host := _HOST.fullmatch(headers.get(b"host", b"").decode("ascii", "replace"))):
        raise Refused("was sent a request with no valid Host header")
    site = route.site(host["address"] or host["name"])
    if tls_name not in (None, site.name) or int(host["port"] or route.port) != route.port:
        raise Refused("was sent a Host header that does not match the connection")
    if b"transfer-encoding" in headers and (
        b"content-length" in headers or request.http_version == b"1.0"
    ):
        raise Refused("was sent a request whose length is ambiguous")
    return site


def check(request: h11.Request, site: Site) -> None:
    headers = {re.sub(r"[\W_]", "-", name.decode()): value for name, value in request.headers}
    method, (path, _, query) = request.method.decode(), request.target.decode().partition("?")
    if method.upper() == "CONNECT" or "#" in path + query:
        raise Refused(f"was sent something other than a plain HTTP/1.1 request. {UNINSPECTED}")
    is_upgrade = "upgrade" in headers and not _OPTIONAL_UPGRADE.fullmatch(headers["upgrade"])
    if is_upgrade and (site.is_guarded or not wants_websocket(request)):
        raise Refused(f"is inspected, so it takes no upgrade header. {UNINSPECTED}")
    if not site.is_guarded:
        return
    if site.credentials and headers.keys() & {"range", "request-range"}:
        raise Refused(f"has `credentials`, so it takes no range header. {UNBOUND}")
    if header := next((name for name in _OVERRIDES if name in headers), None):
        raise Refused(f"has `credentials` or `requests`, so it takes no {header} header")
    if method.upper() in ("TRACE", "TRACK"):
        raise Refused(f"has `credentials` or `requests`, so it takes no {method}")
    if not site.requests:
        return
    has_body = "transfer-encoding" in headers or int(headers.get("content-length", 0))
    if (has_body and method in ("GET", "HEAD")) or _METHOD_IN_QUERY.search(unquote_plus(query)):
        raise Refused("has `requests`, so it takes no GET with a body, and no _method")
    if not permits(site.requests, method, path):
        allowed = ", ".join(map(" ".join, site.requests))
        raise Refused(f"may not be sent {method[:20]} {path[:200]}. Its `requests` are {allowed}")


def wants_websocket(request: h11.Request) -> bool:
    return dict(request.headers).get(b"upgrade", b"").lower() == b"websocket"


def permits(requests: Sequence[tuple[str, str]], method: str, path: str) -> bool:
    """Servers differ on whether %2F divides a path and `;` ends a segment. Each must match."""
    decoded = unquote(path)
    if _UNCLEAR_PATH.search(unicodedata.normalize("NFKC", decoded)):
        return False
    readings = [decoded.split("/"), [unquote(segment) for segment in path.split("/")]]
    bare = [[segment.partition(";")[0] for segment in each] for each in readings]
    return any(
        allowed in ("*", method, "GET" if method == "HEAD" else method)
        and all(_matches(pattern.split("/"), segments) for segments in readings)
        and (";" in pattern or all(_matches(pattern.split("/"), segments) for segments in bare))
        for allowed, pattern in requests
    )


def _matches(pattern: list[str], segments: list[str]) -> bool:
    """A `*` stays within one segment, except that a last `/*` covers all that follows."""
    if pattern[-1] == "*":
        segments = segments[: len(pattern)]
    globs = (re.sub(r"[\[?]", r"[\g<0>]", part) for part in pattern)
    return len(pattern) == len(segments) and all(map(fnmatchcase, segments, globs, strict=False))
