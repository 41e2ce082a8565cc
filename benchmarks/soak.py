"""Many mixed calls, a tenth of them hostile, crashing or timing out. Fails if anything leaks.

python benchmarks/soak.py [CALLS]
"""

import contextlib
import ctypes
import glob
import os
import sqlite3
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from sandbox import Executor

CALLERS = 8
STAGES = 10
POLICY = """
version: 1
tools:
  calculator: allow
  echo: allow
  run_command: allow
  misbehave: {default: allow, limits: {timeout: 0.5s, memory: 30MB}}
  dawdle: {use: misbehave, default: allow, limits: {timeout: 20ms}}
"""


def echo(token: str):
    """Return the token, by way of a scratch file if it ends in 1."""
    if token.endswith("1"):
        (Path.home() / "token").write_text(token)
        return (Path.home() / "token").read_text()
    return token


def misbehave(how: str, path: str = ""):
    """Each way is bounded, and aims at nothing but this benchmark's own file."""
    ways = {
        "read": lambda: Path(path).read_text(),
        "signal": lambda: os.kill(os.getppid(), 0),
        "crash": lambda: ctypes.string_at(0),
        "memory": lambda: len(b"x" * 100_000_000),
        "sleep": lambda: time.sleep(2),
    }
    return ways[how]()


def mix(number, canary):
    """A call, and the status and value that it must give."""
    if number % 10 == 0:
        how = ("read", "signal", "crash", "memory", "sleep")[number // 10 % 5]
        status = {"memory": "limit", "sleep": "timeout"}.get(how, "error")
        return (
            "dawdle" if how == "sleep" else "misbehave",
            {"how": how, "path": canary},
            status,
            None,
        )
    if number % 50 == 3:
        printed = {"exit_code": 0, "stdout": f"{number}\n", "stderr": ""}
        return "run_command", {"argv": ["echo", str(number)]}, "ok", printed
    if number % 2:
        return "echo", {"token": f"t{number}"}, "ok", f"t{number}"
    return "calculator", {"expression": f"{number} + 1"}, "ok", number + 1


def footprint(folder):
    time.sleep(0.3)  # for the last workers to be cleared away
    me = psutil.Process()
    return {
        "MB": me.memory_info().rss // 1_000_000,
        "descriptors": me.num_fds(),
        "threads": me.num_threads(),
        "processes": len(me.children(recursive=True)),
        "folders": len(glob.glob(f"{folder}/sandbox-scratch-*/*")),
    }


def soak(folder, calls):
    policy, store = folder / "policy.yaml", folder / "store.db"
    policy.write_text(POLICY)
    stages = []
    with Executor(policy, [echo, misbehave], store=store) as executor:

        def converse(first):
            run = executor.start()
            for number in range(first, first + 50):
                name, arguments, *expected = mix(number, str(policy))
                result = run.call(name, arguments)
                assert [result.status, result.value] == expected, (number, result)

        with ThreadPoolExecutor(CALLERS) as callers:
            for start in range(0, calls, calls // STAGES):
                list(callers.map(converse, range(start, start + calls // STAGES, 50)))
                stages.append(footprint(folder))
                print(f"{start + calls // STAGES:>7} calls: {stages[-1]}", flush=True)

    with contextlib.closing(sqlite3.connect(store)) as database:
        counts = dict(database.execute("select kind, count(*) from records group by kind"))
    assert counts["decision"] == counts["outcome"] == calls, counts
    for name, last in stages[-1].items():
        assert last <= 1.25 * max(stage[name] for stage in stages[:3]) + 8, f"{name} grew"
    assert not psutil.Process().children(recursive=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        started = time.monotonic()
        soak(Path(tempfile.tempdir), int(sys.argv[1]) if sys.argv[1:] else 100_000)
        print(f"Nothing grew, and every call has its record. {time.monotonic() - started:.0f} s")
