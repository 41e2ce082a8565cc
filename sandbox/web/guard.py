"""What every request passes before any route sees it."""

import asyncio
import ipaddress
from collections.abc import Callable, Collection
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandbox.errors import StoreError
from sandbox.store.tokens import Role, Token, Tokens
from sandbox.text import size
from sandbox.web.problems import Problem, RequestLimit, as_problem

MAX_BODY = 4_000_000  # bytes
MAX_FORM = 13_000_000  # the longest arguments, at the 12 bytes that a form may take for a character
MAX_ANONYMOUS_BODY = 4_000
BODY_TIMEOUT = 30.0  # seconds
MOST_OTHERS = 64  # requests under way for each role but the callers, and without a token

_CSP = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self';"
    " form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", _CSP.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),  # with no-referrer, a form's Origin would be null
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
]
_PRIVATE_HEADERS = [*_HEADERS, (b"cache-control", b"no-store")]


class Guard:
    def __init__(
        self,
        app: ASGIApp,
        tokens: Tokens,
        hosts: Collection[str],
        most_calls: int,
        refuse: Callable[[Request, Problem], Response],
    ) -> None:
        self._app = app
        self._tokens = tokens
        self._hosts = frozenset({"localhost", *(host.lower() for host in hosts)})
        self._refuse = refuse
        # Apart, so that busy agents never lock out the people who could stop them.
        self._limits: dict[Role | None, RequestLimit] = {
            role: RequestLimit(MOST_OTHERS, f"requests from {role}s") for role in Role
        }
        self._limits[Role.CALLER] = RequestLimit(most_calls, "requests from callers")
        self._limits[None] = RequestLimit(MOST_OTHERS, "requests without a token")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        static = scope["path"].startswith("/static/")

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = _HEADERS if static else _PRIVATE_HEADERS
                message["headers"] = [*message["headers"], *added]
            await send(message)

        try:
            self._check_host(request)
            _check_origin(request)
            public = static or scope["path"] in ("/login", "/healthz")
            scope["token"] = token = None if public else await self._identify(request)
            with self._limits[token.role if token else None]:
                most = MAX_BODY if is_api(request) else MAX_FORM
                body = await _read(request, most if token else MAX_ANONYMOUS_BODY)
                await self._app(scope, _replay(body, receive), send_with_headers)
        except (Problem, StoreError) as error:
            await self._refuse(request, as_problem(error))(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass

    def _check_host(self, request: Request) -> None:
        host = request.headers.get("host", "")
        if not _is_ours(host, self._hosts):
            raise Problem(421, f"This server is not {host[:100]!r}. If it is, add --allow-host.")

    async def _identify(self, request: Request) -> Token:
        """The API takes only a bearer token, and the console only a session's cookie."""
        if is_api(request):
            scheme, _, secret = request.headers.get("authorization", "").partition(" ")
            secret = secret.strip() if scheme.lower() == "bearer" else ""
            token, find = self._tokens.remembered(secret), self._tokens.find
        else:
            secret = request.cookies.get(cookie_name(request), "")
            token, find = None, self._tokens.signed_in
        if not secret:
            raise Problem(401, "Send a token, as `Authorization: Bearer TOKEN`.")
        token = token or await asyncio.to_thread(find, secret)
        if token is None:
            raise Problem(401, "This token is unknown, or has been revoked.")
        return token


def is_api(request: Request) -> bool:
    return bool(request.scope["path"].startswith(("/v1/", "/openapi.json", "/metrics")))


def cookie_name(request: Request) -> str:
    # Browsers share a host's cookies among its ports.
    return f"sandbox_{request.url.port or 0}"


@lru_cache(maxsize=64)
def _is_ours(host: str, names: frozenset[str]) -> bool:
    """An IP address is always accepted, since DNS rebinding needs a name."""
    try:
        parts = urlsplit(f"//{host}")
        if parts.netloc != host or "@" in host or parts.port == 0:
            return False
        return parts.hostname in names or bool(ipaddress.ip_address(parts.hostname or ""))
    except ValueError:
        return False


def _check_origin(request: Request) -> None:
    origin, host = request.headers.get("origin"), request.headers["host"]
    if origin is None and (is_api(request) or request.method in ("GET", "HEAD")):
        return
    # Behind a proxy that ends TLS, a request from an https page arrives as http.
    if origin not in (f"https://{host}", f"{request.scope['scheme']}://{host}"):
        raise Problem(403, "This request does not come from a page of this server.")


async def _read(request: Request, limit: int) -> bytes:
    too_large = Problem(413, f"The body is larger than {size(limit)}. Send less at a time.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise Problem(408, f"The body did not arrive within {BODY_TIMEOUT:g} seconds.") from None
    return bytes(body)


def _replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
