"""One server of a policy: started for each run that needs it, checked against its pins, called."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sandbox.errors import IsolationError, Refusal
from sandbox.grants import Limits
from sandbox.isolation.backend import Ending
from sandbox.isolation.job import CANCELLED, START_SECONDS
from sandbox.isolation.per_run import PerRun
from sandbox.mcp.link import Link, ServerFailure
from sandbox.mcp.pins import spelled
from sandbox.mcp.results import Answered
from sandbox.models import Call, Json, JsonObject, Usage
from sandbox.scope import Scope
from sandbox.store.redaction import map_text
from sandbox.text import one_line, visible

if TYPE_CHECKING:
    from sandbox.mcp.connection import ServerConnection

LEAST_START_SECONDS = 10  # a short timeout for calls must still let an interpreter start
_FOR_EVER = 10**9
_REMEMBERED_RUNS = 10_000

CHANGED = (
    "This call did not run: the server has changed this tool, which is held back until a person "
    "accepts the change with `sandbox servers accept`. Tell the user."
)
_BUSY = "This call did not run: the server is busy with other calls. Try it again later."
_NOT_STARTED = "This call did not run: its server could not be started or reached. Tell the user."
_FORGOT = "\n[The server was started anew, so it has forgotten this run's earlier calls.]"
_NO_ANSWER = "The server gave no usable answer. It may have done part of its work."
_TOO_SLOW = "it did not answer in time. If it is slow to start, raise its `timeout`"
_FLOODED = "The server's answer was too large to read. Ask for less, or for one part."

log = logging.getLogger("sandbox.servers")


@dataclass
class Server:
    """Unless it is shared, each run has a session of its own, and with it a local process."""

    name: str
    link: Callable[[], Link]
    limits: Limits
    scrub: Callable[[str], str]
    is_local: bool
    is_shared: bool
    pinned: dict[str, JsonObject] = field(default_factory=dict)  # what the model is shown
    changed: frozenset[str] = frozenset()  # the tools that differed at the latest comparison

    def __post_init__(self) -> None:
        self.start_seconds = max(self.limits.timeout, LEAST_START_SECONDS)
        # `initialize` is tried before `server/discover`, which crashes servers on early SDKs.
        self.shakes_hands = self.is_local
        self._sessions: PerRun[_Session] = PerRun(idle=_FOR_EVER) if self.is_shared else PerRun()
        self._called_by: dict[str, None] = {}  # the latest runs, whose sessions may have idled out

    def look(self) -> dict[str, JsonObject]:
        """Start it only to read its present definitions. Raises ServerFailure."""
        with closing(_Session(self)) as session:
            return session.look()

    def check(self, tool: str, run_id: str, scope: Scope) -> None:
        """Raises Refusal if the tool has changed."""
        with self._session(run_id) as session:
            if tool in session.changed_tools(scope):
                raise Refusal(CHANGED)

    def call(self, tool: str, call: Call, scope: Scope) -> Ending:
        with self._session(call.run_id) as session:
            has_forgotten = not session.was_called and call.run_id in self._called_by
            ending = session.call(tool, call.arguments, scope)
        if isinstance(ending, Answered) and self.is_local and not self.is_shared:
            ending.note = _FORGOT * has_forgotten
            self._called_by[call.run_id] = None
            if len(self._called_by) > _REMEMBERED_RUNS:
                self._called_by = dict.fromkeys(list(self._called_by)[_REMEMBERED_RUNS // 2 :])
        return ending

    def end_run(self, run_id: str) -> None:
        self._sessions.end_run(run_id)

    def close(self) -> None:
        self._sessions.close()

    def _session(self, run_id: str) -> AbstractContextManager["_Session"]:
        return self._sessions.use("" if self.is_shared else run_id, lambda: _Session(self))


class _Session:
    """A local server takes one call at a time, so ending it costs that call and no other."""

    def __init__(self, server: Server) -> None:
        self.was_called = False
        self._server = server
        self._connection: ServerConnection | None = None
        self._changed: frozenset[str] = frozenset()
        self._turn = threading.Lock()
        self._is_closed = False
        self._failed_start: tuple[Scope, ServerFailure] | None = None

    def look(self) -> dict[str, JsonObject]:
        deadline = self._deadline()
        return self._definitions(self._connect(deadline, Scope()), deadline, Scope())

    def changed_tools(self, scope: Scope) -> frozenset[str]:
        """An idle server is asked, if a comparison is due."""
        if self._turn.acquire(blocking=False):
            try:
                self._ready(scope)
            except ServerFailure as failure:
                self._failed_start = scope, failure  # the call reports it, and does not wait again
            finally:
                self._turn.release()
        return self._changed

    def call(self, tool: str, arguments: JsonObject, scope: Scope) -> Ending:
        with ExitStack() as turn:
            if not self._wait_for_turn(scope):
                return Ending(problem=CANCELLED if scope.cancelled else _BUSY)
            turn.callback(self._turn.release)
            try:
                connection = self._ready(scope)
            except ServerFailure as failure:
                if scope.cancelled:
                    return Ending(problem=CANCELLED)
                log.error("The server %s did not start: %s", self._server.name, failure)
                return Ending(problem=_NOT_STARTED)
            if tool in self._changed:
                return Ending(problem=CHANGED, connections=connection.link.take_connections())
            if not self._server.is_local:
                turn.close()
            self.was_called = True
            return self._exchange(connection, tool, arguments, scope)

    def close(self) -> None:
        self._is_closed = True
        if self._connection:
            self._connection.close()

    def _wait_for_turn(self, scope: Scope) -> bool:
        deadline = time.monotonic() + START_SECONDS + self._server.limits.timeout
        while not scope.cancelled and time.monotonic() < deadline:
            if self._turn.acquire(timeout=0.05):
                return True
        return False

    def _ready(self, scope: Scope) -> "ServerConnection":
        if self._failed_start and self._failed_start[0] is scope:
            raise self._failed_start[1]
        if connection := self._connection:
            with suppress(ServerFailure):  # nothing has been called yet, so starting anew is safe
                if connection.is_usable():
                    return self._checked(connection, self._deadline(), scope)
            connection.close()
        deadline = self._deadline()
        return self._checked(self._connect(deadline, scope), deadline, scope)

    def _deadline(self) -> float:
        return time.monotonic() + self._server.start_seconds

    def _connect(self, deadline: float, scope: Scope) -> "ServerConnection":
        from sandbox.mcp.connection import ServerConnection

        if self._is_closed or scope.cancelled:
            raise ServerFailure("it is no longer needed")
        shakes_hands = self._server.shakes_hands
        try:
            connection = ServerConnection(self._server.link(), shakes_hands=shakes_hands)
        except (IsolationError, OSError) as error:
            raise ServerFailure(str(error)) from None
        self._connection = connection
        if self._is_closed:  # meanwhile, in another thread
            connection.close()
        if shakes_hands and connection.is_refused(deadline - time.monotonic(), scope):
            connection.close()
            self._server.shakes_hands = False
            return self._connect(deadline, scope)
        return connection

    def _checked(
        self, connection: "ServerConnection", deadline: float, scope: Scope
    ) -> "ServerConnection":
        if connection.is_due_for_check():
            server, present = self._server, self._definitions(connection, deadline, scope)
            self._changed = frozenset(
                name
                for name, pinned in server.pinned.items()
                if spelled(present.get(name, {})) != spelled(pinned)
            )
            for name in sorted(self._changed - server.changed):
                log.warning(
                    "The server %s has changed its tool %s, which is now held back. "
                    "`sandbox servers accept` shows the change.",
                    server.name,
                    name,
                )
            server.changed = self._changed
        return connection

    def _definitions(
        self, connection: "ServerConnection", deadline: float, scope: Scope
    ) -> dict[str, JsonObject]:
        try:
            tools = connection.list_tools(deadline - time.monotonic(), scope)
            found = {
                tool["name"]: {k: v for k, v in tool.items() if k not in ("_meta", "icons")}
                for tool in map_text(tools, self._server.scrub)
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
        self, connection: "ServerConnection", tool: str, arguments: JsonObject, scope: Scope
    ) -> Ending:
        started, ending = time.monotonic(), Answered()
        try:
            ending.result = connection.call_tool(
                tool, arguments, self._server.limits.timeout, scope
            )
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
                log.error(
                    "The server %s failed: %s",
                    self._server.name,
                    self._explain(connection, failure),
                )
                ending.problem = _NO_ANSWER
        finally:
            if ending.result is None and self._server.is_local:
                connection.close()
        ending.usage = Usage(time.monotonic() - started)
        ending.connections = connection.link.take_connections()
        return ending

    def _explain(self, connection: "ServerConnection", error: BaseException) -> str:
        """For a person. A server's errors hold tracebacks, which the model is never shown."""
        link = connection.link
        reason = one_line(self._server.scrub(str(error))[:500]).rstrip(".") or _TOO_SLOW
        if limit := link.take_limit():
            reason = f"it passed its {limit} limit"
        for refused in [entry for entry in link.take_connections() if not entry["allowed"]][:3]:
            reason += one_line(self._server.scrub(f"; {refused['host']} {refused['reason']}"))
        words = visible(self._server.scrub(link.last_errors())[-1_000:].strip())
        return f"{reason}. Its last words:\n{words}" if words else f"{reason}."


class ServerRunner:
    """Runs one of a server's tools."""

    def __init__(self, server: Server, tool: str) -> None:
        self.server, self.tool = server, tool

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        return self.server.call(self.tool, call, scope)

    def end_run(self, run_id: str) -> None:
        self.server.end_run(run_id)

    def close(self) -> None:
        self.server.close()
