"""What the back ends share in starting a process and in saying how it ended."""

import os
import signal
import sys
from collections.abc import Mapping
from typing import Any

import sandbox
from sandbox.grants import Grants
from sandbox.isolation.backend import Code

START_SECONDS = 60  # for a tool's imports, which the call's own timeout does not cover
SAMPLE_SECONDS = 0.02  # between looks at what a call uses
WATCH_SECONDS = 0.1  # the same, for a process that stays running
KEPT_ERRORS = 2_000  # bytes of a program's standard error
PACKAGE = os.path.dirname(os.path.realpath(sandbox.__file__))
PROGRAM_FOLDERS = (os.path.dirname(sys.executable), "/usr/local/bin", os.defpath)

CANCELLED = "The call was cancelled. It may have done part of its work."


def crashed(code: int | None) -> str:
    how = signal.strsignal(-code) if code and code < 0 else f"exit code {code}"
    return "The tool's process ended before it answered" + ("." if code is None else f" ({how}).")


def granted(grants: Grants) -> str:
    """What to tell the model when the wall seems to have refused something."""
    files = grants.files
    readable = ", ".join(dict.fromkeys(files.read + files.write))
    return (
        "The sandbox may have refused something. This tool is confined to the `files`, `network` "
        "and `limits.processes` that the policy grants it. "
        f"It may read: {readable or 'only installed software'}. "
        f"It may write: {', '.join(files.write) or 'only in $TMPDIR'}. "
        f"It may connect to: {', '.join(map(str, grants.network)) or 'no other machine'}. "
        f"It may have {grants.limits.processes} child processes."
    )


def command(module: str) -> list[str]:
    """Starts a module's `main`, in an interpreter that ignores the environment."""
    start = (
        f"import sys; sys.path.insert(0, {os.path.dirname(PACKAGE)!r}); "
        "import sandbox; del sys.path[0]; "
        f"from {module} import main; main()"
    )
    return [sys.executable, "-I", "-X", "utf8", "-c", start]


def zone_files() -> list[str]:
    """The time zone's data, where the environment names a place of its own for it."""
    named = (os.environ.get(name, "").removeprefix(":") for name in ("TZ", "TZDIR"))
    return [os.path.realpath(path) for path in named if os.path.isabs(path)]


def setup(code: Code, grants: Grants, scratch: str, extra: Mapping[str, str]) -> dict[str, Any]:
    """What `child.loading` needs."""
    environment = {
        "PATH": os.pathsep.join(PROGRAM_FOLDERS),
        "LANG": "C.UTF-8",
        "USER": "sandbox",
        # A pool of threads would not survive the fork, and each reserves a large buffer.
        "OPENBLAS_NUM_THREADS": "1",
    }
    if not code.runs_model_code:  # `nproc` would count one CPU, and a test's own .env not load
        environment |= {"OMP_NUM_THREADS": "1", "PYTHON_DOTENV_DISABLED": "1"}
    else:  # the wall has no inotify, without which development servers would stop
        polling = ("CHOKIDAR_USEPOLLING", "WATCHPACK_POLLING", "WATCHFILES_FORCE_POLLING")
        environment |= dict.fromkeys(polling, "true")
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
        "homes": [name for name in ("HOME", "TMPDIR") if name not in grants.env],
        "workdir": grants.workdir if wants_workdir and os.path.isdir(grants.workdir) else None,
        "output": grants.limits.output,
        "has_children": grants.limits.processes > 0,
    }
