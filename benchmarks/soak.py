"""Many mixed calls, a tenth of them hostile, crashing or timing out. Fails if anything leaks.

Each run also has a session, a background command and a request through the proxy, and the policy is
reloaded while calls are under way.

python benchmarks/soak.py [CALLS]
"""

import contextlib
import ctypes
import glob
import os
import sqlite3
import sys
import tempfile
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil

from sandbox import Executor

CALLERS = 8
STAGES = 10
RUN_CALLS = 50
KEY = "key-of-the-soak-0123456789"
POLICY = """
version: 1
credentials: {SOAK_KEY: "localhost:PORT"}
tools:
  run_python: {default: allow, options: {session: true}}
  check_command: allow
  fetch:
    default: allow
    after_untrusted: allow
    secrets: [SOAK_KEY]
    network: [{host: "localhost:PORT", private: true}]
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


def fetch(url: str):
    """Ask the benchmark's own server, with the placeholder that stands for its key."""
    request = urllib.request.Request(url, headers={"Authorization": os.environ["SOAK_KEY"]})
    return urllib.request.urlopen(request).read().decode()


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.headers["Authorization"] == KEY else 401)
        self.end_headers()
        self.wfile.write(self.path.encode())

    def log_message(self, *_):
        pass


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


def converse(executor, first, canary, url):
    """One run. A reload may end its session and its command, but only with a word."""
    run, token = executor.start(), f"t{first}"
    assert run.call("run_python", {"code": f"token = {token!r}"}).status == "ok"
    argv = ["sh", "-c", f"echo {token}; sleep 600"]
    command = run.call("run_command", {"argv": argv, "background": True}).value
    for number in range(first + 5, first + RUN_CALLS):
        name, arguments, *expected = mix(number, canary)
        result = run.call(name, arguments)
        assert [result.status, result.value] == expected, (number, result)
    result = run.call("fetch", {"url": f"{url}/{token}"})
    assert result.value == f"/{token}", result
    result = run.call("run_python", {"code": "token"})
    assert token in result.content or "new Python session" in result.content, result
    result = run.call("check_command", command)
    assert token in result.content or "no command with that id" in result.content, result
    run.close()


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


def soak(folder, calls, port):
    policy, store = folder / "policy.yaml", folder / "store.db"
    policy.write_text(POLICY.replace("PORT", str(port)))
    stages = []
    with (
        Executor(policy, [echo, fetch, misbehave], store=store) as executor,
        ThreadPoolExecutor(CALLERS) as callers,
    ):
        one_run = partial(converse, executor, canary=str(policy), url=f"http://localhost:{port}")
        for start in range(0, calls, calls // STAGES):
            *firsts, last_run = range(start, start + calls // STAGES, RUN_CALLS)
            runs = callers.map(one_run, firsts)
            next(runs)
            executor.reload()
            list(runs)
            one_run(last_run)  # so that every tool has its template, however late the reload came
            stages.append(footprint(folder))
            print(f"{start + calls // STAGES:>7} calls: {stages[-1]}", flush=True)

    with contextlib.closing(sqlite3.connect(store)) as database:
        counts = dict(database.execute("select kind, count(*) from records group by kind"))
    assert counts["decision"] == counts["outcome"] == calls, counts
    for name, last in stages[-1].items():
        assert last <= 1.25 * max(stage[name] for stage in stages[:3]) + 8, f"{name} grew"
    assert not psutil.Process().children(recursive=True)


if __name__ == "__main__":
    os.environ["SOAK_KEY"] = KEY
    server = ThreadingHTTPServer(("127.0.0.1", 0), Echo)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        started = time.monotonic()
        soak(
            Path(tempfile.tempdir),
            int(sys.argv[1]) if sys.argv[1:] else 100_000,
            server.server_port,
        )
        print(f"Nothing grew, and every call has its record. {time.monotonic() - started:.0f} s")
