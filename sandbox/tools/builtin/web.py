"""Makes an HTTP request."""

import encodings.idna  # noqa: F401 - loaded once, not in every worker
import socket
import urllib.request
from http.client import HTTPResponse
from typing import Any, Literal
from urllib.error import URLError
from urllib.parse import quote, urljoin, urlsplit

from sandbox.addresses import NOT_LISTED, listed, objection
from sandbox.output import cut
from sandbox.tools.builtin.setup import Setup

_MOST_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}


def http_request(
    setup: Setup,
    url: str,
    method: Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"] = "GET",
    headers: dict[str, str] | None = None,
    body: str | None = None,
) -> dict[str, Any]:
    """Make an HTTP request, and return the status, headers and text of the response.

    Args:
        url: An http or https address.
        method: The HTTP method.
        headers: Request headers.
        body: The text to send.
    """
    if any(name.strip().lower() == "host" for name in headers or {}):
        raise ValueError("The Host header comes from the URL, and cannot be set.")
    headers = {n: v for n, v in (headers or {}).items() if n.lower() != "accept-encoding"}
    url = quote(url, safe="".join(map(chr, range(0x21, 0x7F))))
    for _ in range(_MOST_REDIRECTS + 1):
        with _send(setup, url, method, headers, body) as response:
            target = urljoin(url, response.headers.get("Location", ""))
            # Rules judged this host, and the headers were meant for it: any other takes a new call.
            is_followed = method in ("GET", "HEAD") and _is_same_site(url, target)
            if response.status not in _REDIRECTS or not is_followed:
                return _describe(response, url, setup.limits.output * 3 // 4)
        url = target
    raise ConnectionError(f"There were more than {_MOST_REDIRECTS} redirects.")


def _send(
    setup: Setup, url: str, method: str, headers: dict[str, str], body: str | None
) -> HTTPResponse:
    parts = urlsplit(url)
    if parts.scheme not in _PORTS or not parts.hostname or "@" in parts.netloc:
        raise ValueError("Give an http or https URL, with no user name in it.")
    host, port = parts.hostname.rstrip("."), parts.port or _PORTS[parts.scheme]
    if not setup.confined:
        _check_destination(setup, host, port)
    opener = urllib.request.OpenerDirector()  # no proxies, redirects or other schemes
    secure = parts.scheme == "https"
    opener.add_handler(urllib.request.HTTPSHandler() if secure else urllib.request.HTTPHandler())
    data = body.encode() if body else None
    request = urllib.request.Request(url, data, headers, method=method)
    try:
        response: HTTPResponse = opener.open(request)
    except URLError as error:
        raise ConnectionError(f"Could not reach {host}:{port}: {error.reason}") from None
    return response


def _check_destination(setup: Setup, host: str, port: int) -> None:
    """With no kernel wall, the tool keeps to its grant by itself."""
    matches = [match for match in listed(setup.network, host) if port in match.ports]
    if not matches:
        raise PermissionError(f"{host}:{port} {NOT_LISTED}.")
    for *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
        if problem := objection(setup.network, host, str(address[0]), port):
            raise PermissionError(f"{host}:{port} {problem}.")


def _is_same_site(url: str, target: str) -> bool:
    old, new = urlsplit(url), urlsplit(target)
    return old.netloc == new.netloc and new.scheme in (old.scheme, "https")


def _describe(response: HTTPResponse, url: str, room: int) -> dict[str, Any]:
    most = 4 * room + 200  # so much that `cut` sees it is too long, in any charset
    data = response.read(most)
    if len(data) < most and response.length:
        raise ConnectionError(f"The response broke off {response.length} bytes before its end.")
    charset = response.headers.get_content_charset("utf-8")
    try:
        text = cut(data.decode(charset, errors="replace"), room)
    except LookupError:
        raise ValueError(f"The response is in an unknown character set, {charset!r}.") from None
    return {"status": response.status, "url": url, "headers": dict(response.headers), "body": text}
