"""Reaches a server by its URL, over Streamable HTTP. Nothing confines such a server."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

import httpx2
from mcp.client.streamable_http import streamable_http_client

from sandbox.grants import Grants
from sandbox.mcp.link import Link, Quota, ServerFailure, Streams, is_per_run
from sandbox.models import JsonObject
from sandbox.redaction import Scrubber

_CONNECT_SECONDS = 10
_UNCOMPRESSED = {"accept-encoding": "identity"}  # or an answer could pass its quota in one step
_NOT_BROUGHT = (
    "it needs {name}, which each run must bring. To pin its tools, use the policy once with {name} "
    "set in the environment."
)
_HOW_TO_SIGN_IN = ". If it uses OAuth, run `sandbox servers login`."


class RemoteLink(Link):
    """The SDK follows no redirect to another origin, so the headers go to this one alone."""

    def __init__(
        self, url: str, headers: Mapping[str, str], grants: Grants, auth: httpx2.Auth | None
    ) -> None:
        self._url, self._auth = url, auth
        self._tokens: dict[str, str] = {}  # each that was sent, with what stands in for it
        self._scrubber = Scrubber(self._tokens)
        self._written = headers  # with a ${NAME} for each secret
        self._headers: dict[str, str] = {}
        self._grants = grants
        self._limit: str | None = None
        self._refusal = ""

    @asynccontextmanager
    async def transport(self, on_list_changed: Callable[[], object]) -> AsyncIterator[Streams]:
        timeout = httpx2.Timeout(_CONNECT_SECONDS, read=None, pool=None)
        hooks: dict[str, list[Callable[..., object]]] = {
            "request": [self._add_secrets],
            "response": [self._meter],
        }
        async with (
            httpx2.AsyncClient(
                headers=_UNCOMPRESSED, auth=self._auth, timeout=timeout, event_hooks=hooks
            ) as http,
            streamable_http_client(
                self._url,
                http_client=http,
                max_sse_event_size=None,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def use_secrets(self, secrets: Mapping[str, str]) -> None:
        headers = dict(self._written)
        for name, value in self._grants.secrets.items():
            if is_per_run(name, self._grants):
                if not (value := secrets.get(name, "")):
                    raise ServerFailure(_NOT_BROUGHT.format(name=name))
                self._conceal(value, name)
            headers = {key: text.replace(f"${{{name}}}", value) for key, text in headers.items()}
        self._headers = headers

    def is_current(self) -> bool:
        return True

    def take_limit(self) -> str | None:
        limit, self._limit = self._limit, None
        return limit

    def take_connections(self) -> tuple[JsonObject, ...]:
        [place] = self._grants.network
        entry = {"host": place.host, "port": place.ports[0], "address": None}
        return ({**entry, "allowed": True, "reason": None},)

    def last_errors(self) -> str:
        return self._refusal

    def scrub(self, text: str) -> str:
        return self._scrubber.text(text)

    def close(self) -> None:
        pass

    async def _add_secrets(self, request: httpx2.Request) -> None:
        request.headers.update(self._headers)
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._auth and token:
            self._conceal(token, "OAuth token")

    def _conceal(self, token: str, name: str) -> None:
        if token not in self._tokens:
            self._tokens[token] = f"[secret {name}]"
            self._scrubber = Scrubber(self._tokens)

    async def _meter(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._refusal = f"HTTP status {response.status_code}" if response.is_error else ""
            self._refusal += _HOW_TO_SIGN_IN * (response.status_code == 401)
        if response.headers.get("content-encoding", "identity") != "identity":
            raise httpx2.ReadError("The answer is compressed, which was not asked for.")
        if isinstance(response.stream, httpx2.AsyncByteStream):
            quota = Quota(self._grants.limits.output)
            response.stream = _Metered(response.stream, quota, self._note_flood)

    def _note_flood(self) -> None:
        self._limit = "output"


class _Metered(httpx2.AsyncByteStream):
    def __init__(
        self, stream: httpx2.AsyncByteStream, quota: Quota, on_flood: Callable[[], None]
    ) -> None:
        self._stream, self._quota, self._on_flood = stream, quota, on_flood

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            if not self._quota.admits(chunk):
                self._on_flood()
                raise httpx2.ReadError("The answer is too large.")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
