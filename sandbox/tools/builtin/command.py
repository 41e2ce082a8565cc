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
from sandbox.output import Capture
from sandbox.tools.builtin.setup import Setup

_GIT_CONFIG = os.path.join(os.path.dirname(__file__), "gitconfig")
_PROJECT_PROGRAMS = ("node_modules/.bin", ".venv/bin")
_PIPE_CAPACITY = 16 * os.sysconf("SC_PAGESIZE") if sys.platform == "linux" else 65_536


def run_command(setup: Setup, argv: list[str], cwd: str = ".") -> dict[str, Any]:
    """Run a program, and return its exit code and output. No shell is involved.

    Args:
        argv: The program and its arguments, such as ["grep", "-rn", "TODO", "."].
        cwd: The folder to run it in, relative to the working folder.
    """
    if not argv:
        raise ValueError("argv is empty. Give the program, then its arguments.")
    if cwd != ".":
        os.chdir(setup.readable(cwd))
    program = shutil.which(argv[0])
    if program is None:
        advice = " Give each argument as an item of its own." if " " in argv[0] else ""
        raise FileNotFoundError(f"There is no program {argv[0]!r}.{advice}")

    # A little early, so that the output so far arrives before the host ends the worker.
    timeout = setup.limits.timeout - min(0.25, setup.limits.timeout / 5)
    streams = (Capture(setup.limits.output * 2 // 5), Capture(setup.limits.output * 2 // 5))
    run = _run_confined if setup.confined else _run_anywhere
    code = run(program, argv, streams, timeout)
    result = {"exit_code": code, "stdout": streams[0].take(), "stderr": streams[1].take()}
    if code is None:
        raise LimitReached("timeout", result)
    if sys.platform != "win32" and code == -signal.SIGXFSZ:
        raise LimitReached("disk", result)
    return result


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
    return {"program": shutil.which("sh"), "stdout": Capture(1).take()}


def _run_confined(
    program: str, argv: list[str], streams: tuple[Capture, Capture], timeout: float
) -> int | None:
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
            pipes[pipe].write(os.read(pipe, _PIPE_CAPACITY))
    return code


def _reap(pid: int) -> int | None:
    """Orphans come to this worker, and would count as processes until they are collected."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == pid:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _run_anywhere(
    program: str, argv: list[str], streams: tuple[Capture, Capture], timeout: float
) -> int | None:
    """Collects the output in files, since Windows cannot wait on pipes."""
    import subprocess  # nosec B404
    import tempfile

    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            code = subprocess.call(  # nosec B603  # a list that the policy has judged
                [program, *argv[1:]], stdout=out, stderr=err, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            code = None
        for file, stream in zip((out, err), streams, strict=True):
            file.seek(0)
            while chunk := file.read(_PIPE_CAPACITY):
                stream.write(chunk)
    return code
