"""One request through the SDK, sync or async, and its reply as plain JSON.

The SDK signs, sends and retries. The body is read here, because the SDK's own streams hide
whether they reached their end mark, which is all that tells a whole reply from a broken one.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from operator import attrgetter
from typing import Any

import httpx2
import openai

from sandbox.agent.apis import Exchange
from sandbox.agent.values import Unusable
from sandbox.agent.waiting import Waiting
from sandbox.models import Json, JsonObject

MAX_EVENT = 64 * 2**20  # the last event of the Responses API holds the whole reply
_MALFORMED = (ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError)

Client = openai.OpenAI | openai.AsyncOpenAI


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except _MALFORMED as error:
        raise Unusable("the reply was not in the form of the OpenAI API") from error


async def fetch(
    client: Client,
    exchange: Exchange,
    request: JsonObject,
    on_text: Callable[[str], None],
    waiting: Waiting,
) -> tuple[Json, bool]:
    """The body of the reply, and whether its text went to `on_text` on the way."""
    create = attrgetter(exchange.method)(client).with_raw_response.create
    reader = _Reader(exchange, on_text)
    try:
        if isinstance(client, openai.AsyncOpenAI):
            await waiting.finish(_read_async(create, request, reader))
        else:
            await _read_sync(create, request, reader, waiting)
    # Before its version 3, the SDK is built on httpx.
    except (httpx2.RequestError, sys.modules.get("httpx", httpx2).RequestError) as error:
        if not reader.has_end_mark:
            raise Unusable(f"the stream broke ({type(error).__name__})") from error
    return reader.body(), reader.whole is None


class _Reader:
    def __init__(self, exchange: Exchange, on_text: Callable[[str], None]) -> None:
        self._exchange = exchange
        self._on_text = on_text
        self._error: JsonObject | None = None
        self.whole: bytes | None = None
        self.has_end_mark = False

    def take(self, data: str) -> None:
        if data.startswith("[DONE]"):
            self.has_end_mark = True
        elif data:
            with reading():
                event = json.loads(data)
                if event.get("error"):
                    self._error = event
                text = self._exchange.add(event)
            if text:
                self._on_text(text)

    @reading()
    def body(self) -> Json:
        if self.whole is not None:
            return json.loads(self.whole)
        if not (self._error or self.has_end_mark or self._exchange.finished):
            raise Unusable("the stream ended before the reply did")
        return self._error or self._exchange.collected()


def _is_stream(response: httpx2.Response) -> bool:
    """Some servers answer in one piece when asked for a stream."""
    return "text/event-stream" in response.headers.get("content-type", "")


async def _read_sync(create: Any, request: JsonObject, reader: _Reader, waiting: Waiting) -> None:
    response = (await waiting.call(lambda: create(**request))).http_response
    try:
        if _is_stream(response):
            events = iter(httpx2.EventSource(response, MAX_EVENT))
            while event := await waiting.call(lambda: next(events, None)):
                reader.take(event.data)
        else:
            reader.whole = await waiting.call(response.read)
    finally:
        response.close()


async def _read_async(create: Any, request: JsonObject, reader: _Reader) -> None:
    async with aclosing((await create(**request)).http_response) as response:
        if _is_stream(response):
            async for event in httpx2.EventSource(response, MAX_EVENT):
                reader.take(event.data)
        else:
            reader.whole = await response.aread()
