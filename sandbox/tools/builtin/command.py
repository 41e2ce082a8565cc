"""Runs a program, as a child of the worker."""

import os
import select
import shutil
import signal
import sys
import time
from contextlib import suppress
from typing import Any

from sandbox import pidfd
from sandbox.errors import LimitReached
from sandbox.isolation.child.reply import MetWall
from sandbox.output import Capture
from sandbox.tools.builtin.setup import Setup

Streams = tuple[Capture, Capture]

PIPE_CAPACITY = 16 * os.sysconf("SC_PAGESIZE") if sys.platform == "linux" else 65_536
_GIT_CONFIG = os.path.join(os.path.dirname(__file__), "gitconfig")
_PROJECT_PROGRAMS = ("node_modules/.bin", ".venv/bin")
# The kernel tells only the program that it was refused, so its words are all there is to go by.
_REFUSALS = (
    *("permission denied", "not permitted", "eacces", "eperm", "accessdenied"),
    *("not resolve", "name resolution", "service not known", "eai_again", "enotfound"),
)


def run_command(
    setup: Setup,
    argv: list[str],
    cwd: str = ".",
    stdin: str | None = None,
    timeout: float | None = None,
    background: bool = False,
) -> dict[str, Any]:
    """Run a program, and return its exit code and output. No shell is involved.

    Args:
        argv: The program and its arguments, such as ["grep", "-rn", "TODO", "."].
        cwd: The folder to run it in, relative to the working folder.
        stdin: Text for its standard input.
        timeout: Stop it after this many seconds.
        background: Return an id at once and leave it running, as for a server. Otherwise,
            whatever the program has started ends with it.
    """
    program, streams = find(setup, argv, cwd, stdin, timeout), captures(setup)
    # A little early, so that the output so far arrives before the host ends the worker.
    longest = setup.limits.timeout - min(0.25, setup.limits.timeout / 5)
    seconds = min(timeout or longest, longest)
    if setup.confined:
        code = _run_confined(program, argv, streams, seconds)
    else:
        from sandbox.tools.builtin.command_background import Running

        code = Running(program, argv, streams, reaps=False).wait(seconds)
    result = report(setup, code, streams)
    if code is None:
        raise LimitReached("timeout", result)
    if sys.platform != "win32" and code == -signal.SIGXFSZ:
        raise LimitReached("disk", result)
    return result


def check_command(id: str, wait: float = 0) -> None:
    """Get a background command's new output, and whether it still runs.

    Args:
        id: What run_command returned.
        wait: Wait up to this many seconds for it to end.
    """
    raise NotImplementedError  # this gives the schema; `command_background` answers the call


def stop_command(id: str) -> None:
    """End a background command and all that it has started. Returns the rest of its output.

    Args:
        id: What run_command returned.
    """
    raise NotImplementedError  # as for check_command


def prepare(setup: Setup) -> None:
    os.environ.setdefault("GIT_CONFIG_SYSTEM", _GIT_CONFIG)
    for name in _PROJECT_PROGRAMS:
        folder = os.path.realpath(os.path.join(setup.workdir, name))
        # Not where the tool can write: a planted "git" would pass a rule on argv[0].
        if setup.files.can_read(folder) and not setup.files.can_write(folder):
            os.environ["PATH"] = folder + os.pathsep + os.environ["PATH"]


def warm_up(setup: Setup) -> object:
    with suppress(TypeError):  # it reads the environment first, and starts nothing
        os.posix_spawn("", ["sh"], os.environ, file_actions=[()])
    select.select([], [], [], 0)
    return {"program": shutil.which("sh"), **report(setup, 0, captures(setup))}


def find(setup: Setup, argv: list[str], cwd: str, stdin: str | None, timeout: float | None) -> str:
    """Returns the program's path, with this worker's folder and input made ready for it."""
    if not argv:
        raise ValueError("argv is empty. Give the program, then its arguments.")
    if timeout is not None and timeout <= 0:
        raise ValueError("timeout is a number of seconds above 0. Or leave it out.")
    if cwd != ".":
        os.chdir(setup.readable(cwd))
    program = shutil.which(argv[0])
    if program is None:
        advice = " Give each argument as an item of its own." if " " in argv[0] else ""
        raise FileNotFoundError(f"There is no program {argv[0]!r}.{advice}")
    if stdin:
        import tempfile

        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(stdin.encode())
            file.seek(0)
            os.dup2(file.fileno(), 0)
    return program


def captures(setup: Setup) -> Streams:
    return Capture(setup.limits.output * 2 // 5), Capture(setup.limits.output * 2 // 5)


def report(setup: Setup, code: int | None, streams: Streams) -> dict[str, Any]:
    out, err = streams[0].take(), streams[1].take()
    result = {"exit_code": code, "stdout": out, "stderr": err}
    complaints = (err + out if code else err).lower()
    if setup.confined and complaints and any(words in complaints for words in _REFUSALS):
        return MetWall(result)
    return result


def _run_confined(program: str, argv: list[str], streams: Streams, timeout: float) -> int | None:
    """Waits for the program, not for its pipes, which a straggler may hold open."""
    deadline = time.monotonic() + timeout
    (out, out_end), (err, err_end) = os.pipe(), os.pipe()
    pid = os.posix_spawn(
        program,
        argv,
        os.environ,
        file_actions=[(os.POSIX_SPAWN_DUP2, out_end, 1), (os.POSIX_SPAWN_DUP2, err_end, 2)],
        setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
    )
    pipes = {out: streams[0], err: streams[1]}
    exited = pidfd.open_process(pid)
    code = None
    while code is None and (left := deadline - time.monotonic()) > 0:
        ready = select.select([*pipes, exited], [], [], min(left, 0.05))[0]
        code = _reap(pid)
        if code is not None:
            ready = select.select([*pipes], [], [], 0)[0]
        for pipe in pipes.keys() & ready:
            pipes[pipe].write(os.read(pipe, PIPE_CAPACITY))
    return code


def _reap(pid: int) -> int | None:
    """Orphans come to this worker, and would count as processes until they are collected."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == pid:
            return os.waitstatus_to_exitcode(ended[1])
    return None
