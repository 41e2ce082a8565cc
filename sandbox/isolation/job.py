"""What every kind of isolation is given, and what it gives back."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import sandbox
from sandbox.grants import Grants
from sandbox.isolation.child.loading import MOST_PRINTED
from sandbox.models import Call, Json, JsonObject, Usage
from sandbox.output import to_json
from sandbox.scope import Scope

START_SECONDS = 60  # for a tool's imports, which the call's own timeout does not cover
SAMPLE_SECONDS = 0.02
PACKAGE = os.path.dirname(os.path.realpath(sandbox.__file__))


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
    """How a run ended: with a reply, which is hostile, or without one."""

    reply: bytes | None = None
    limit: str | None = None
    problem: str | None = None  # for the model
    usage: Usage = field(default_factory=Usage)
    connections: tuple[JsonObject, ...] = ()


class Runner(Protocol):
    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending: ...

    def end_run(self, run_id: str) -> None:
        """End whatever is kept for this run. A runner that keeps nothing inherits this."""
        return

    def close(self) -> None: ...


CANCELLED = "The call was cancelled. It may have done part of its work."
GARBLED = "The tool's process sent a reply that makes no sense."


def crashed(code: int | None) -> str:
    import signal

    if code is None:
        how = ""
    elif code < 0:
        how = f" ({signal.strsignal(-code)})"
    else:
        how = f" (exit code {code})"
    return f"The tool's process ended before it answered{how}."


def request(call: Call, context: Mapping[str, Json]) -> bytes:
    return to_json([call.arguments, [call.id, call.run_id, dict(context), call.file_state]]).encode()


def longest_reply(grants: Grants) -> int:
    return 6 * (grants.limits.output + MOST_PRINTED) + 1000  # "\u0001" is 6 bytes


def command(module: str) -> list[str]:
    """Starts a module of `child`, in an interpreter that ignores the environment."""
    start = (
        f"import sys; sys.path.insert(0, {os.path.dirname(PACKAGE)!r}); "
        "import sandbox; del sys.path[0]; "
        f"from sandbox.isolation.child.{module} import main; main()"
    )
    return [sys.executable, "-I", "-X", "utf8", "-c", start]


def zone_files() -> list[str]:
    """The time zone's data, where the environment names a place of its own for it."""
    named = (os.environ.get(name, "").removeprefix(":") for name in ("TZ", "TZDIR"))
    return [os.path.realpath(path) for path in named if os.path.isabs(path)]


def setup(code: Code, grants: Grants, scratch: str, extra: Mapping[str, str]) -> dict[str, Any]:
    """What `child.loading` needs."""
    programs = [os.path.dirname(sys.executable), "/usr/local/bin", os.defpath]
    environment = {
        "PATH": os.pathsep.join(programs),
        "LANG": "C.UTF-8",
        "USER": "sandbox",
        "PYTHON_DOTENV_DISABLED": "1",
        # A pool of threads would not survive the fork, and each reserves a large buffer.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    # A tool's "today" must be the application's.
    environment |= {name: os.environ[name] for name in ("TZ", "TZDIR") if name in os.environ}
    files = grants.files
    wants_workdir = code.is_users or files.read or files.write
    return {
        "entry": code.entry,
        "path": list(code.path),
        "modules": dict(code.modules),
        "sources": {path: text for path, text in code.sources.items() if not files.hides(path)},
        "environment": {**environment, **extra, **grants.env, **grants.secrets},
        "scratch": scratch,
        "workdir": grants.workdir if wants_workdir and os.path.isdir(grants.workdir) else None,
        "output": grants.limits.output,
    }
