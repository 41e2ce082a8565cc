"""Reaches a server by its URL, over Streamable HTTP. Nothing confines such a server."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

import httpx2
from mcp.client.streamable_http import streamable_http_client

from sandbox.grants import Grants
from sandbox.mcp.link import Quota, Streams
from sandbox.models import JsonObject

_CONNECT_SECONDS = 10


class RemoteLink:
    """The SDK follows no redirect to another origin, so the headers go to this one alone."""

    def __init__(self, url: str, headers: Mapping[str, str], grants: Grants) -> None:
        self._url = url
        # A compressed answer could grow far past its quota in one step.
        self._headers = {**headers, "accept-encoding": "identity"}
        self._grants = grants
        self._limit: str | None = None
        self._refusal = ""

    @asynccontextmanager
    async def transport(self, on_list_changed: Callable[[], object]) -> AsyncIterator[Streams]:
        timeout = httpx2.Timeout(_CONNECT_SECONDS, read=None, pool=None)
        hooks = {"response": [self._meter]}
        async with (
            httpx2.AsyncClient(headers=self._headers, timeout=timeout, event_hooks=hooks) as http,
            streamable_http_client(
                self._url,
                http_client=http,
                max_sse_event_size=None,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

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

    def close(self) -> None:
        pass

    async def _meter(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._refusal = f"HTTP status {response.status_code}" if response.is_error else ""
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
