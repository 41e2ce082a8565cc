"""One session with a server: the SDK's client, on a loop of its own, for callers that block."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

import anyio
from mcp import Client, MCPError, types
from mcp.client.oauth import AuthorizationRequiredError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from sandbox.mcp.link import AS_JSON, Link, LoginNeeded, ServerFailure
from sandbox.mcp.listing import Listing
from sandbox.models import JsonObject
from sandbox.redaction import map_text
from sandbox.scope import Scope
from sandbox.text import one_line, visible

RECHECK_SECONDS = 60  # not every server says when its tools change
_CLOSING_SECONDS = 6
_TOO_SLOW = "it did not answer in time. If it is slow to start, raise its `timeout`"
_THREAD = "sandbox-server"


def _as_plain_line(record: logging.LogRecord) -> bool:
    """The SDK logs a server's words as they came, and by default that goes to the terminal."""
    if record.threadName == _THREAD:
        record.msg, record.args, record.exc_info = one_line(record.getMessage()[:500]), (), None
    return True


for _name in ("client", "mcp.client.streamable_http", "mcp.shared.jsonrpc_dispatcher"):
    logging.getLogger(_name).addFilter(_as_plain_line)


class ServerConnection:
    """It offers the server nothing: no roots, no sampling and no questions to the user."""

    def __init__(self, link: Link, scrub: Callable[[str], str], *, shakes_hands: bool) -> None:
        self.link = link
        self._scrub: Callable[[str], str] = lambda text: scrub(link.scrub(text))
        self._listing = Listing(self._scrub)
        self.definitions: dict[str, JsonObject] = {}
        self._mode = "legacy" if shakes_hands else "auto"
        self._recheck_at = 0.0
        self._client: Client | None = None
        self._failure: BaseException | None = None
        self._lock = threading.Lock()
        self._is_closed = False
        self._loop = asyncio.new_event_loop()
        self._settled, self._closing = asyncio.Event(), asyncio.Event()
        self._thread = threading.Thread(target=self._live, name=_THREAD, daemon=True)
        self._thread.start()

    def is_usable(self) -> bool:
        return not (self._is_closed or self._failure) and self.link.is_current()

    def is_refused(self, timeout: float, scope: Scope) -> bool:
        """Waits for the server's first answer, and tells whether that was an error."""
        try:
            self._ask(lambda client: anyio.sleep(0), timeout, scope)
        except TimeoutError:
            pass  # the next request finds that its time has run out
        except ServerFailure:
            return type(_leaf(self._failure)) is MCPError
        return False

    def refreshed(self, timeout: float, scope: Scope) -> Self:
        """Reads the definitions anew, if that is due. A failure closes the connection."""
        if time.monotonic() >= self._recheck_at:
            self._recheck_at = time.monotonic() + RECHECK_SECONDS
            try:
                self.definitions = self._ask(self._listing.read, timeout, scope)
            except BaseException as error:
                reason = self.explain(error)
                self.close()
                if (
                    isinstance(error, ServerFailure | TimeoutError)
                    and type(error) is not LoginNeeded
                ):
                    raise ServerFailure(reason) from None
                raise
        return self

    def explain(self, error: BaseException) -> str:
        """For a person. A server's errors hold tracebacks, which the model is never shown."""
        link, scrub = self.link, self._scrub
        reason = one_line(scrub(str(error))[:500]).rstrip(".") or _TOO_SLOW
        if limit := link.take_limit():
            reason = f"it passed its {limit} limit"
        for refused in [entry for entry in link.take_connections() if not entry["allowed"]][:3]:
            reason += one_line(scrub(f"; {refused['host']} {refused['reason']}"))
        words = visible(scrub(link.last_errors())[-1_000:].strip())
        return f"{reason}. Its last words:\n{words}" if words else f"{reason}."

    def call_tool(
        self, name: str, arguments: JsonObject, timeout: float, scope: Scope
    ) -> JsonObject:
        result = self._ask(lambda client: _call_tool(client, name, arguments), timeout, scope)
        return dict(map_text(result, self.link.scrub))

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSING_SECONDS)
        self.link.close()

    def _ask[T](self, request: Callable[[Client], Awaitable[T]], timeout: float, scope: Scope) -> T:
        """Raises TimeoutError, or ServerFailure, also when the scope is cancelled."""

        async def when_open() -> T:
            if not self._failure:
                await self._settled.wait()
            if self._failure or not self._client:
                raise ServerFailure(_cause(self._failure))
            return await request(self._client)

        with self._lock:
            if self._is_closed:
                raise ServerFailure("it was closed")
            future = asyncio.run_coroutine_threadsafe(when_open(), self._loop)
        try:
            with scope.on_cancel(future.cancel):
                return future.result(timeout)
        except TimeoutError:
            raise
        except Exception as error:
            if isinstance(error, SessionNotFoundError):
                self._failure = error
            if isinstance(_leaf(self._failure or error), AuthorizationRequiredError):
                raise LoginNeeded from None
            raise ServerFailure(_cause(error)) from None
        finally:
            future.cancel()

    def _live(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())

    async def _until_closed(self) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._hold_session)
            await self._closing.wait()
            tasks.cancel_scope.cancel()

    async def _hold_session(self) -> None:
        try:
            async with Client(
                self.link.transport(self._note_change),
                message_handler=self._on_message,
                middleware=[self._listing.set_odd_ones_aside],
                client_info=types.Implementation(name="toolcall-sandbox", version="1"),
                # The SDK would check a hostile schema, with patterns that have no time limit.
                validate_tool_results=False,
                cache=None,
                mode=self._mode,
            ) as client:
                await self._follow_changes(client)
        except Exception as error:
            self._failure = error
        finally:
            self._settled.set()

    async def _follow_changes(self, client: Client) -> None:
        """Since 2026-07-28, a server tells of changes only to a client that listens."""
        tools = client.server_capabilities.tools
        with suppress(Exception):  # an older server, or one that will not be listened to
            if tools and tools.list_changed:
                async with client.listen(tools_list_changed=True) as changes:
                    self._open(client)
                    async for _ in changes:
                        self._note_change()
        if self._client:
            self._note_change()  # one may have been missed
        self._open(client)
        await anyio.sleep_forever()

    def _open(self, client: Client) -> None:
        self._client = client
        self._settled.set()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._note_change()

    def _note_change(self) -> None:
        self._recheck_at = 0.0


async def _call_tool(client: Client, name: str, arguments: JsonObject) -> JsonObject:
    try:
        # Not `client.call_tool`, which may send a call again.
        result = await client.session.call_tool(name, arguments)
    except ConnectionClosedError, SessionNotFoundError:
        raise
    except MCPError as error:
        return {"content": [{"type": "text", "text": error.message}], "isError": True}
    return result.model_dump(**AS_JSON)


def _leaf(error: BaseException | None) -> BaseException | None:
    return _leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _cause(error: BaseException | None) -> str:
    error = _leaf(error)
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    return str(error or "") or "no answer came"
