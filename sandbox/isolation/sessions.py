"""Runners whose workers outlive a call: a run's Python session, and its background commands."""

import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

from sandbox.isolation.backend import Ending, Runner, Session, Sessions
from sandbox.isolation.per_run import PerRun
from sandbox.models import Call, Json
from sandbox.scope import Scope

MOST_COMMANDS = 8  # in the background, for each run

_NEW = "This call began a new Python session. The variables of any earlier one are lost."
_LOST = "The Python session has ended, and its variables are lost."
_FULL = f"This run has {MOST_COMMANDS} commands in the background. Stop one with stop_command."


class _Slot:
    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.session: Session | None = None

    def close(self) -> None:
        if self.session:
            self.session.close()


class SessionRunner(Runner):
    """Sends all of a run's calls to one worker, and says so whenever that is a new one."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._by_run: PerRun[_Slot] = PerRun()

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        with self._by_run.use(call.run_id, _Slot) as kept, kept.turn:
            session, notes = kept.session, list[str]()
            if not session or session.ending or not session.is_current():
                notes = [_NEW + _cause(session)]
                kept.close()
                session = kept.session = self._sessions.start()
            ending = session.run(call, context, scope)
            if not ending.reply:
                kept.session, notes = None, [_LOST]
            ending.notes += tuple(notes)
            return ending

    def end_run(self, run_id: str) -> None:
        self._by_run.end_run(run_id)

    def close(self) -> None:
        self._by_run.close()
        self._sessions.close()


def _cause(ended: Session | None) -> str:
    if ended and not ended.ending:
        return " The last one was ended because a granted path changed."
    if ended and ended.ending and ended.ending.limit:
        return f" The last one passed its {ended.ending.limit} limit between calls."
    return ""


class Commands:
    """Those that one run has in the background. Each has a session of its own."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_id: dict[str, Session] = {}
        self.finished: list[str] = []  # those whose end the model has seen, which can make room

    def remove(self, command_id: str) -> None:
        if session := self.by_id.pop(command_id, None):
            session.close()

    def close(self) -> None:
        for command_id in list(self.by_id):
            self.remove(command_id)


class CommandRunner(Runner):
    """For `run_command`."""

    def __init__(self, by_run: PerRun[Commands], plain: Runner, sessions: Sessions) -> None:
        self._by_run, self._plain, self._sessions = by_run, plain, sessions
        self._own_runs: WeakKeyDictionary[Commands, str] = WeakKeyDictionary()

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        if call.arguments.get("background"):
            with self._by_run.use(call.run_id, Commands) as commands, commands.lock:
                self._own_runs[commands] = call.run_id
                return self._start(commands, call, scope)
        if self._by_run.has(call.run_id):
            with self._by_run.use(call.run_id, Commands):  # so that its servers are not idle
                ending = self._plain.run(call, context, scope)
        else:
            ending = self._plain.run(call, context, scope)
        ending.timeout = call.arguments.get("timeout")
        return ending

    def end_run(self, run_id: str) -> None:
        self._by_run.end_run(run_id)

    def close(self) -> None:
        for run_id in list(self._own_runs.values()):
            self.end_run(run_id)
        self._sessions.close()
        self._plain.close()

    def _start(self, commands: Commands, call: Call, scope: Scope) -> Ending:
        while len(commands.by_id) >= MOST_COMMANDS:
            if not commands.finished:
                return Ending(problem=_FULL)
            commands.remove(commands.finished.pop(0))
        command_id = f"cmd_{os.urandom(4).hex()}"
        session = commands.by_id[command_id] = self._sessions.start()
        ending = session.run(_order(call, "start"), {}, scope)
        if ending.reply and not ending.reply.failed:
            ending.reply.value = {"id": command_id}
        else:
            commands.remove(command_id)
        return ending


class FollowUpRunner(Runner):
    """For `check_command` and `stop_command`, which ask the worker that started the command."""

    def __init__(self, by_run: PerRun[Commands], action: str) -> None:
        self._by_run, self._action = by_run, action

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        command_id = call.arguments["id"]
        if not self._by_run.has(call.run_id):
            return _no_such_command([])
        with self._by_run.use(call.run_id, Commands) as commands:
            if not (session := commands.by_id.get(command_id)):
                return _no_such_command(list(commands.by_id))
            ending = session.run(_order(call, self._action), {}, scope)
            reply = ending.reply
            if self._action == "stop" or not reply:
                commands.remove(command_id)
            elif isinstance(reply.value, dict) and not reply.value.get("running"):
                commands.finished = list(dict.fromkeys([*commands.finished, command_id]))
            return ending

    def close(self) -> None:
        pass


def _order(call: Call, action: str) -> Call:
    """As the entry in `command_background.py` takes it."""
    return replace(call, arguments={"action": action, "arguments": call.arguments})


def _no_such_command(known: list[str]) -> Ending:
    return Ending(
        problem="This run has no command with that id. Commands end when they are stopped, when "
        "the run is idle or closed, and when the application restarts. "
        f"It has: {', '.join(known) or 'none'}."
    )
