"""The interface of an isolation back end, and the back ends that there are.

A back end starts processes: a worker for each call of a tool, and long-lived programs such as MCP
servers. To add one, subclass `Backend`, list it in `BACKENDS`, and allow its name in the policy.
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


@dataclass(frozen=True)
class Code:
    """A tool's code, and where its imports come from."""

    entry: bytes  # a pickle
    path: tuple[str, ...]  # folders of libraries
    modules: Mapping[str, str] = field(default_factory=dict)  # the project's, with their files
    sources: Mapping[str, bytes] = field(default_factory=dict)  # the files that the host imported
    # A user's tool that wrote to a relative path in its scratch folder would lose it unawares.
    is_users: bool = False


@dataclass(slots=True)
class Ending:
    """How a call ended: with the tool's reply, at a limit, or with a problem."""

    reply: ToolReply | None = None
    limit: str | None = None
    problem: str | None = None  # for the model
    usage: Usage = field(default_factory=Usage)
    connections: tuple[JsonObject, ...] = ()


class Runner(Protocol):
    """Runs the calls of one tool, from any number of threads."""

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        """Raises IsolationError if, and only if, the call could not be started."""

    def end_run(self, run_id: str) -> None:
        """End whatever is kept for this run. A runner that keeps nothing inherits this."""
        return

    def close(self) -> None: ...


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

    def close(self) -> None:
        pass
