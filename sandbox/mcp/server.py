"""One server of a policy: started when it is needed, checked against its pins, and called."""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from sandbox.errors import IsolationError
from sandbox.grants import Limits
from sandbox.isolation.job import CANCELLED, START_SECONDS, Ending
from sandbox.mcp.link import Link, ServerFailure
from sandbox.mcp.pins import spelled
from sandbox.mcp.results import Answered
from sandbox.models import Call, Json, JsonObject, Usage
from sandbox.scope import Scope
from sandbox.store.redaction import map_text
from sandbox.text import one_line, visible

if TYPE_CHECKING:
    from sandbox.mcp.connection import Connection

HELD = (
    "This call did not run: the server has changed this tool, which is held back until a person "
    "accepts the change with `sandbox servers accept`. Tell the user."
)
_BUSY = "This call did not run: the server is busy with other calls. Try it again later."
_NOT_STARTED = "This call did not run: its server could not be started or reached. Tell the user."
_NO_ANSWER = "The server gave no usable answer. It may have done part of its work."
_FLOODED = "The server's answer was too large to read. Ask for less, or for one part."

log = logging.getLogger("sandbox.servers")

# A forked host leaves its parent's sessions alone, and must not finalize their objects either.
_inherited: list[object] = []


class Server:
    """A local server takes one call at a time, so ending it costs that call and no other."""

    def __init__(
        self,
        name: str,
        link: Callable[[], Link],
        limits: Limits,
        scrub: Callable[[str], str],
        *,
        is_local: bool,
    ) -> None:
        self.name = name
        self.expected: dict[str, JsonObject] = {}  # the definitions that the model is shown
        self.held: frozenset[str] = frozenset()
        self._link, self._limits, self._scrub, self._is_local = link, limits, scrub, is_local
        self._is_closed = False
        # The newer greeting comes second, since it crashes a local server on an early SDK.
        self._shakes_hands = is_local
        self._start_afresh()

    def look(self) -> dict[str, JsonObject]:
        """Start it only to read its present definitions. Raises ServerFailure."""
        try:
            return self._definitions(self._connect(Scope()), Scope())
        finally:
            if self._connection:
                self._connection.close()

    def holds(self, tool: str) -> bool:
        """Whether the tool is held back. An idle server is asked, if a comparison is due."""
        self._follow_fork()
        if self._turn.acquire(blocking=False):
            try:
                with suppress(ServerFailure):  # the call itself will say so
                    self._ready(Scope())
            finally:
                self._turn.release()
        return tool in self.held

    def call(self, tool: str, arguments: JsonObject, scope: Scope) -> Ending:
        self._follow_fork()
        with ExitStack() as turn:
            if not self._wait_for_turn(scope):
                return Ending(problem=CANCELLED if scope.cancelled else _BUSY)
            turn.callback(self._turn.release)
            try:
                connection = self._ready(scope)
            except ServerFailure as failure:
                if scope.cancelled:
                    return Ending(problem=CANCELLED)
                log.error("The server %s did not start: %s", self.name, failure)
                return Ending(problem=_NOT_STARTED)
            if tool in self.held:
                return Ending(problem=HELD, connections=connection.link.take_connections())
            if not self._is_local:
                turn.close()
            return self._exchange(connection, tool, arguments, scope)

    def close(self) -> None:
        self._is_closed = True
        if self._pid == os.getpid() and self._connection:
            self._connection.close()

    def _follow_fork(self) -> None:
        if self._pid != os.getpid():
            _inherited.append(self._connection)
            self._start_afresh()

    def _start_afresh(self) -> None:
        self._connection: Connection | None = None
        self._turn = threading.Lock()
        self._pid = os.getpid()

    def _wait_for_turn(self, scope: Scope) -> bool:
        deadline = time.monotonic() + START_SECONDS + self._limits.timeout
        while not scope.cancelled and time.monotonic() < deadline:
            if self._turn.acquire(timeout=0.05):
                return True
        return False

    def _ready(self, scope: Scope) -> "Connection":
        if connection := self._connection:
            with suppress(ServerFailure):  # nothing has been called yet, so starting anew is safe
                if connection.is_usable():
                    return self._checked(connection, scope)
            connection.close()
        return self._checked(self._connect(scope), scope)

    def _connect(self, scope: Scope) -> "Connection":
        from sandbox.mcp.connection import Connection

        if self._is_closed or scope.cancelled:
            raise ServerFailure("it is no longer needed")
        try:
            self._connection = connection = Connection(
                self._link(), shakes_hands=self._shakes_hands
            )
        except (IsolationError, OSError) as error:
            raise ServerFailure(str(error)) from None
        if self._is_closed:  # meanwhile, in another thread
            connection.close()
        if self._shakes_hands and connection.is_refused(START_SECONDS, scope):
            connection.close()
            self._shakes_hands = False
            return self._connect(scope)
        return connection

    def _checked(self, connection: "Connection", scope: Scope) -> "Connection":
        if connection.is_due_for_check():
            present = self._definitions(connection, scope)
            held = frozenset(
                name
                for name, pinned in self.expected.items()
                if spelled(present.get(name, {})) != spelled(pinned)
            )
            for name in sorted(held - self.held):
                log.warning(
                    "The server %s has changed its tool %s, which is now held back. "
                    "`sandbox servers accept` shows the change.",
                    self.name,
                    name,
                )
            self.held = held
        return connection

    def _definitions(self, connection: "Connection", scope: Scope) -> dict[str, JsonObject]:
        try:
            tools = connection.list_tools(START_SECONDS, scope)
            found = {
                tool["name"]: {k: v for k, v in tool.items() if k not in ("_meta", "icons")}
                for tool in map_text(tools, self._scrub)
            }
            if len(found) < len(tools):
                raise ServerFailure("it lists two tools under one name")
        except BaseException as error:
            reason = self._explain(connection, error)
            connection.close()
            if isinstance(error, ServerFailure | TimeoutError):
                raise ServerFailure(reason) from None
            raise
        return found

    def _exchange(
        self, connection: "Connection", tool: str, arguments: JsonObject, scope: Scope
    ) -> Ending:
        started, ending = time.monotonic(), Answered()
        try:
            ending.result = connection.call_tool(tool, arguments, self._limits.timeout, scope)
        except TimeoutError:
            ending.limit = "timeout"
        except ServerFailure as failure:
            if scope.cancelled:
                ending.problem = CANCELLED
            elif (limit := connection.link.take_limit()) == "output":
                ending.problem = _FLOODED
            elif limit:
                ending.limit = limit
            else:
                log.error("The server %s failed: %s", self.name, self._explain(connection, failure))
                ending.problem = _NO_ANSWER
        finally:
            if ending.result is None and self._is_local:
                connection.close()
        ending.usage = Usage(time.monotonic() - started)
        ending.connections = connection.link.take_connections()
        return ending

    def _explain(self, connection: "Connection", error: BaseException) -> str:
        """For a person. A server's errors hold tracebacks, which the model is never shown."""
        link = connection.link
        reason = one_line(self._scrub(str(error))[:500]).rstrip(".") or "it did not answer in time"
        if limit := link.take_limit():
            reason = f"it passed its {limit} limit"
        for refused in [entry for entry in link.take_connections() if not entry["allowed"]][:3]:
            reason += one_line(self._scrub(f"; {refused['host']} {refused['reason']}"))
        words = visible(self._scrub(link.last_errors())[-1_000:].strip())
        return f"{reason}. Its last words:\n{words}" if words else f"{reason}."


class ServerRunner:
    """Runs one of a server's tools."""

    def __init__(self, server: Server, tool: str) -> None:
        self.server, self.tool = server, tool

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        return self.server.call(self.tool, call.arguments, scope)

    def close(self) -> None:
        self.server.close()
