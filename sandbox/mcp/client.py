"""One server of a policy: started for each run that needs it, checked against its pins, called."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sandbox.errors import IsolationError, Refusal
from sandbox.grants import Limits
from sandbox.isolation.backend import Ending
from sandbox.isolation.job import CANCELLED, START_SECONDS
from sandbox.isolation.per_run import PerRun
from sandbox.mcp.link import Link, LoginNeeded, ServerFailure
from sandbox.mcp.pins import spelled
from sandbox.mcp.results import Answered
from sandbox.models import Call, Json, JsonObject, Usage
from sandbox.scope import Scope

if TYPE_CHECKING:
    from sandbox.mcp.connection import ServerConnection

LEAST_START_SECONDS = 10  # a short timeout for calls must still let an interpreter start
_FOR_EVER = 10**9

CHANGED = (
    "This call did not run: the server has changed this tool, which is held back until a person "
    "accepts the change with `sandbox servers accept`. Tell the user."
)
_BUSY = "This call did not run: the server is busy with other calls. Try it again later."
_NOT_STARTED = "This call did not run: its server could not be started or reached. Tell the user."
_SIGNED_OUT = (
    "This call did not run: a person must sign in to its server with `sandbox servers login`. "
    "Tell the user."
)
_FORGOT = "The server was started anew, so it has forgotten this run's earlier calls."
_NO_ANSWER = "The server gave no usable answer. It may have done part of its work."
_CHANGE_NOTICE = "The server %s has changed its tool %s. `sandbox servers accept` shows how."
_FLOODED = "The server's answer was too large to read. Ask for less, or for one part."

log = logging.getLogger("sandbox.servers")
# Which runs have called which servers, to tell a restart from a start. It outlasts a reload.
_called: deque[tuple[str, str]] = deque(maxlen=10_000)


@dataclass
class Server:
    """Runs all of its tools. Unless it is shared, each run has a session or process of its own."""

    name: str
    link: Callable[[str], Link]  # for a run's id, which is empty if the link serves no one run
    limits: Limits
    scrub: Callable[[str], str]
    is_local: bool
    is_shared: bool
    uses: dict[str, str] = field(default_factory=dict)  # its own name for each offered tool
    pinned: dict[str, JsonObject] = field(default_factory=dict)  # what the model is shown
    changed: frozenset[str] = frozenset()  # the tools that differed at the latest comparison

    def __post_init__(self) -> None:
        self.start_seconds = max(self.limits.timeout, LEAST_START_SECONDS)
        # `initialize` is tried before `server/discover`, which crashes servers on early SDKs.
        self.shakes_hands = self.is_local
        self._sessions: PerRun[_Session] = PerRun(idle=_FOR_EVER) if self.is_shared else PerRun()

    def look(self) -> dict[str, JsonObject]:
        """Start it only to read its present definitions. Raises ServerFailure."""
        with closing(_Session(self)) as session:
            return session.connect(Scope()).definitions

    def check(self, name: str, run_id: str, scope: Scope) -> None:
        """Raises Refusal if the tool that the policy calls `name` has changed."""
        with self._session(run_id) as session:
            if self.uses[name] in session.changed_tools(scope):
                raise Refusal(CHANGED)

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        with self._session(call.run_id) as session:
            return session.call(self.uses[call.tool], call.arguments, scope)

    def end_run(self, run_id: str) -> None:
        self._sessions.end_run(run_id)

    def close(self) -> None:
        self._sessions.close()

    def _session(self, run_id: str) -> AbstractContextManager[_Session]:
        owner = "" if self.is_shared else run_id
        return self._sessions.use(owner, lambda: _Session(self, owner))


class _Session:
    """A local server takes one call at a time, so ending it costs that call and no other."""

    def __init__(self, server: Server, run_id: str = "") -> None:
        self._server, self._run_id = server, run_id
        self._last_called: ServerConnection | None = None
        self._connection: ServerConnection | None = None
        self._changed: frozenset[str] = frozenset()
        self._compared: object = None  # the definitions that `_changed` was worked out from
        self._turn = threading.Lock()
        self._is_closed = False
        self._failed_start: tuple[Scope, ServerFailure] | None = None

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
                is_signed_out = isinstance(failure, LoginNeeded)
                return Ending(problem=_SIGNED_OUT if is_signed_out else _NOT_STARTED)
            if tool in self._changed:
                return Ending(problem=CHANGED, connections=connection.link.take_connections())
            if not self._server.is_local:
                turn.close()
            ending = self._exchange(connection, tool, arguments, scope)
            if self._server.is_local and self._run_id and connection is not self._last_called:
                self._last_called, caller = connection, (self._server.name, self._run_id)
                ending.notes = (_FORGOT,) * (caller in _called)
                _called.append(caller)
            return ending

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

    def connect(self, scope: Scope) -> ServerConnection:
        """The open connection, or a new one, with its definitions up to date."""
        if connection := self._connection:
            with suppress(ServerFailure):  # nothing has been called yet, so starting anew is safe
                if connection.is_usable():
                    connection.link.use_secrets(scope.secrets)
                    return connection.refreshed(self._server.start_seconds, scope)
            connection.close()
        from sandbox.mcp.connection import ServerConnection

        if self._is_closed or scope.cancelled:
            raise ServerFailure("it is no longer needed")
        server, shakes_hands = self._server, self._server.shakes_hands
        deadline = time.monotonic() + server.start_seconds
        try:
            link = server.link(self._run_id)
            link.use_secrets(scope.secrets)
            connection = ServerConnection(link, server.scrub, shakes_hands=shakes_hands)
        except (IsolationError, OSError, Refusal) as error:
            raise ServerFailure(str(error)) from None
        self._connection = connection
        if self._is_closed:  # meanwhile, in another thread
            connection.close()
        if shakes_hands and connection.is_refused(server.start_seconds, scope):
            connection.close()
            server.shakes_hands = False
            return self.connect(scope)
        return connection.refreshed(deadline - time.monotonic(), scope)

    def _ready(self, scope: Scope) -> ServerConnection:
        if self._failed_start and self._failed_start[0] is scope:
            raise self._failed_start[1]
        server, connection = self._server, self.connect(scope)
        if (present := connection.definitions) is not self._compared:
            self._compared = present
            self._changed = frozenset(
                name
                for name, pinned in server.pinned.items()
                if spelled(present.get(name, {})) != spelled(pinned)
            )
            for name in sorted(self._changed - server.changed):
                log.warning(_CHANGE_NOTICE, server.name, name)
            server.changed = self._changed
        return connection

    def _exchange(
        self, connection: ServerConnection, tool: str, arguments: JsonObject, scope: Scope
    ) -> Answered:
        server, started, ending = self._server, time.monotonic(), Answered()
        try:
            ending.result = connection.call_tool(tool, arguments, server.limits.timeout, scope)
        except TimeoutError:
            ending.limit = "timeout"
        except LoginNeeded:
            ending.problem = _SIGNED_OUT
        except ServerFailure as failure:
            if scope.cancelled:
                ending.problem = CANCELLED
            elif (limit := connection.link.take_limit()) == "output":
                ending.problem = _FLOODED
            elif limit:
                ending.limit = limit
            else:
                log.error("The server %s failed: %s", server.name, connection.explain(failure))
                ending.problem = _NO_ANSWER
        finally:
            if ending.result is None and server.is_local:
                connection.close()
        ending.usage = Usage(time.monotonic() - started)
        ending.connections = connection.link.take_connections()
        return ending
