"""The interface of an isolation back end, and the back ends that there are.

A back end starts three kinds of process: a worker for one call, a session for a run's calls, and
a program such as an MCP server. To add one, subclass `Backend`, list it in `BACKENDS`, and allow
its name in the policy.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, ClassVar, Protocol

from sandbox.errors import IsolationError
from sandbox.grants import Grants
from sandbox.isolation import machine
from sandbox.isolation.child.messages import ToolReply
from sandbox.models import Call, Isolation, Json, JsonObject, Usage
from sandbox.scope import Scope

_NOTHING_USED = Usage()


@dataclass(frozen=True)
class Code:
    """A tool's code, and where its imports come from."""

    entry: bytes  # a pickle
    path: tuple[str, ...]  # folders of libraries
    modules: Mapping[str, str] = field(default_factory=dict)  # the project's, with their files
    sources: Mapping[str, bytes] = field(default_factory=dict)  # the files that the host imported
    data: tuple[str, ...] = ()  # other files that it may read, such as its package's templates
    folders: tuple[str, ...] = ()  # that it may list
    # A user's tool that wrote to a relative path in its scratch folder would lose it unawares.
    is_users: bool = False
    runs_model_code: bool = False  # unrestricted, so it expects what any program does of Unix


@dataclass(slots=True)
class Ending:
    """How a call ended: with the tool's reply, at a limit, or with a problem."""

    reply: ToolReply | None = None
    limit: str | None = None
    timeout: float | None = None  # the call's own, if it asked for less than its limit
    problem: str | None = None  # for the model
    usage: Usage = _NOTHING_USED
    connections: tuple[JsonObject, ...] = ()
    notes: tuple[str, ...] = ()  # for the model, after the result


class Runner(Protocol):
    """Runs the calls of one tool, from any number of threads."""

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        """Raises IsolationError if, and only if, the call could not be started."""

    def end_run(self, run_id: str) -> None:
        """End whatever is kept for this run. A runner that keeps nothing inherits this."""
        return

    def close(self) -> None: ...


class Session(Protocol):
    """A worker that stays for more calls, and keeps its memory and its children.

    Its timeout is for each call, and its CPU limit for the time from one call to the next. Its
    other limits span its life.
    """

    # Why it has ended, if it has. Any call that gets no reply ends it.
    ending: Ending | None

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        """Calls take turns. Once it has ended, they return `ending`."""

    def is_current(self) -> bool:
        """False once its granted paths have changed."""

    def close(self) -> None: ...


class Sessions(Protocol):
    def start(self) -> Session:
        """Raises IsolationError if it cannot."""

    def close(self) -> None:
        """Also ends the sessions that it has started."""


class Program(Protocol):
    """A process that stays running, and speaks through its standard input and output."""

    output: IO[bytes]

    @property
    def limit(self) -> str | None:
        """The limit that it was killed for, if any."""

    def write(self, data: bytes) -> None: ...

    def is_current(self) -> bool:
        """False once its granted paths have changed. It must then be started anew."""

    def take_connections(self) -> tuple[JsonObject, ...]: ...

    def use_secrets(self, secrets: Mapping[str, str]) -> None:
        """The credentials that its run brought, for the proxy to put in."""

    def last_errors(self) -> str:
        """The end of its standard error, which is hostile text."""

    def kill(self) -> None:
        """Also ends any read or write that is under way."""

    def close(self) -> None: ...


class Backend(ABC):
    """Every back end gives a process a clean environment, and ends it at its limits."""

    name: ClassVar[Isolation]
    # Whether a process can reach only the files and network in its grants, and no other process.
    confines: ClassVar[bool]

    def obstacle(self) -> str | None:
        """Why it cannot work on this machine, if it cannot."""
        return None

    @abstractmethod
    def runner(self, code: Code, grants: Grants) -> Runner:
        """Starts nothing until the first call."""

    @abstractmethod
    def sessions(self, code: Code, grants: Grants) -> Sessions:
        """Starts nothing until the first session."""

    @abstractmethod
    def program(self, argv: Sequence[str], grants: Grants, libraries: Sequence[str]) -> Program:
        """Starts it now. Beyond its grants, it may read `libraries`."""


class KernelBackend(Backend):
    """Landlock, seccomp, resource limits and a supervisor."""

    name, confines = "kernel", True

    def obstacle(self) -> str | None:
        return machine.obstacle()

    def runner(self, code: Code, grants: Grants) -> Runner:
        if obstacle := self.obstacle():  # a policy can still be checked on such a machine
            return _Unavailable(obstacle)
        from sandbox.isolation.linux.runner import KernelRunner

        return KernelRunner(code, grants)

    def sessions(self, code: Code, grants: Grants) -> Sessions:
        if obstacle := self.obstacle():
            return _Unavailable(obstacle)
        from sandbox.isolation.linux.service import KernelSessions

        return KernelSessions(code, grants)

    def program(self, argv: Sequence[str], grants: Grants, libraries: Sequence[str]) -> Program:
        if obstacle := self.obstacle():
            raise IsolationError(obstacle)
        from sandbox.isolation.linux.service import Service

        return Service(argv, grants, libraries)


class ProcessBackend(Backend):
    """A plain process on any system, whose use of CPU, memory and processes is sampled."""

    name, confines = "process", False

    def runner(self, code: Code, grants: Grants) -> Runner:
        from sandbox.isolation.process import ProcessRunner

        return ProcessRunner(code, grants)

    def sessions(self, code: Code, grants: Grants) -> Sessions:
        from sandbox.isolation.process import ProcessRunner

        return ProcessRunner(code, grants)

    def program(self, argv: Sequence[str], grants: Grants, libraries: Sequence[str]) -> Program:
        from sandbox.isolation.process import UnconfinedProgram

        return UnconfinedProgram(argv, grants)


BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (KernelBackend, ProcessBackend)}


def confines(isolation: str | None) -> bool:
    """Whether a call with this isolation is held to its grants. One in the host is not."""
    return isolation in BACKENDS and BACKENDS[isolation].confines


@dataclass
class _Unavailable(Runner):
    obstacle: str

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        raise IsolationError(self.obstacle)

    def start(self) -> Session:
        raise IsolationError(self.obstacle)

    def close(self) -> None:
        pass
