"""The log with a million records, against the log with a thousand, interleaved in one run.

python benchmarks/audit_scale.py [RECORDS] [--postgres URL URL]    # two empty databases

It needs about 2 GB in the temporary folder, and Linux, for the peak memory of a command.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx

from sandbox import Executor
from sandbox.audit import AuditLog
from sandbox.gate.recorder import Recorder
from sandbox.store import open_store, runs
from sandbox.store.tokens import Role, Tokens

SMALL = 1_000
RUN = 20  # records: the run's own, its prompt, and two for each of nine calls
FIRST_RUN = f"run_{0:020x}"
COMMAND = [sys.executable, "-m", "sandbox"]
# A command's own peak. Its resource usage would include this process's, from before the exec.
MEASURED = (
    "import atexit, sys; from sandbox.cli import main;"
    "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); main()"
)
FILTERS = [
    "",
    "tool=tool1",
    "tool=rare",
    "status=error",
    "status=pending",
    "tool=tool1&status=timeout",
    f"run={FIRST_RUN}",
]
PAGES = ["/", "/runs", f"/runs/{FIRST_RUN}", "/activity", "/integrity", "/log?text=nowhere"]


def store_time(folder):
    """Prints what the store adds to a real confined call, and gives that call's two records."""
    (folder / "policy.yaml").write_text("version: 1\ntools: {calculator: allow}")
    spent = []

    def timed(method):
        def wrapper(*arguments):
            start = time.perf_counter()
            try:
                return method(*arguments)
            finally:
                spent[-1] += time.perf_counter() - start

        return wrapper

    Recorder.start, Recorder.finish = timed(Recorder.start), timed(Recorder.finish)
    with Executor(folder / "policy.yaml", store=folder / "real.db") as executor:
        run = executor.start("Add.")
        for pace, pause, count in (("back to back", 0, 3000), ("10 ms apart", 0.01, 1000)):
            spent.clear()
            for number in range(count):
                spent.append(0)
                result = run.call("calculator", {"expression": f"{number} + 1"})
                time.sleep(pause)
            median, p99 = statistics.median(spent), statistics.quantiles(spent, n=100)[-1]
            print(f"Both records of a call, {pace}: {median * 1e6:.0f} µs, p99 {p99 * 1e6:.0f} µs")
        return [record.body for record in AuditLog(executor.store).call(result.id).records]


def fill(location, size, decision, outcome):
    """The rare tool, status and tenant are all in the oldest records: a scan's worst case."""
    with open_store(location) as store:
        for first in range(0, size // RUN, 250):
            with store.write() as writer:
                for number in range(first, min(first + 250, size // RUN)):
                    add_run(writer, number, decision, outcome)
        return {
            name: Tokens(store).create(name, Role.APPROVER, context)
            for name, context in (("all", {}), *((n, {"tenant": n}) for n in ("large", "rare")))
        }


def add_run(writer, number, decision, outcome):
    run_id, early = f"run_{number:020x}", number < 10
    context = {"tenant": "rare" if early else "large" if number % 2 else f"t{number % 97}"}
    writer.append("run", run_id, {"context": context, "policy": decision["policy"]})
    writer.sql("INSERT INTO contexts VALUES (?, ?)", (*runs.pairs(context), run_id))
    writer.append("user", run_id, {"text": "Add."})
    for n in range(number * 9, number * 9 + 9):
        call = (f"call_{n:020x}", "rare" if early and n % 2 else f"tool{n % 5}")
        status = "timeout" if early and n % 3 == 0 else "error" if n % 7 == 0 else "ok"
        writer.append("decision", run_id, decision, *call, "running")
        writer.append("outcome", run_id, outcome, *call, status)


def compare(name, actions, rounds):
    times = [[], []]
    for _ in range(rounds + 1):
        for action, taken in zip(actions, times, strict=True):
            start = time.perf_counter()
            action()
            taken.append(time.perf_counter() - start)
    small, large = (statistics.median(taken[1:]) * 1000 for taken in times)
    print(f"{name:<58}{small:8.1f} ms{large:8.1f} ms{large / small:6.2f}x", flush=True)


def compare_commands(locations):
    options = [re.sub("(^|&)(?=.)", " --", each).split() for each in FILTERS]
    for each in (*options, ["--until=2020-01-01"], ["--since=1h"]):
        commands = [[*COMMAND, "audit", "list", *each, "--store", where] for where in locations]
        actions = [partial(subprocess.run, c, check=True, capture_output=True) for c in commands]
        compare(" ".join(["audit list", *each]), actions, 5)


def compare_consoles(locations, tokens):
    with ExitStack() as stack:
        clients, cookies = [], {}
        for location in locations:
            command = [*COMMAND, "serve", "--console-only", "--port=0", "--store", location]
            server = stack.enter_context(
                subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
            )
            stack.callback(server.terminate)
            url = next(line for line in server.stderr if "Serving on" in line).split()[-1]
            clients.append(stack.enter_context(httpx.Client(base_url=url, trust_env=False)))

        def get(client, token, path):
            if token not in cookies:
                origin = {"origin": str(client.base_url).rstrip("/")}
                signed_in = client.post("/login", data={"token": token}, headers=origin)
                cookies[token] = signed_in.headers["set-cookie"].split(";")[0]
            client.get(path, headers={"cookie": cookies[token]}).raise_for_status()

        visits = [("all", path) for path in (*PAGES, *(f"/log?{each}" for each in FILTERS))]
        visits += [(who, path) for who in ("large", "rare") for path in ("/", "/log", "/runs")]
        for who, path in visits:
            actions = [partial(get, c, t[who], path) for c, t in zip(clients, tokens, strict=True)]
            compare(f"console {path}" + f" ({who} tenant)" * (who != "all"), actions, 15)


def stream(name, *arguments):
    start = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, "audit", *map(str, arguments)]
    said = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    peak = int(re.search(r"VmHWM:\s*(\d+)", said)[1]) / 1000
    seconds = time.perf_counter() - start
    print(f"{name:<34}{seconds:6.1f} s{peak:6.0f} MB{said.count('%'):4} reports of progress")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("records", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--postgres", nargs=2, metavar="URL")
    options = parser.parse_args()
    sizes = (SMALL, options.records)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SANDBOX_KEYS"] = str(folder / "keys")
        bodies = store_time(folder)
        locations = options.postgres or [str(folder / f"{n}.db") for n in ("small", "large")]
        tokens = [fill(where, size, *bodies) for where, size in zip(locations, sizes, strict=True)]
        if options.postgres:
            for location in locations:
                with open_store(location) as store:
                    store.database.read("ANALYZE")  # as autovacuum would, within a minute
        print(f"{'Median time, by records':<58}{sizes[0]:>11,}{sizes[1]:>11,}")
        compare_commands(locations)
        compare_consoles(locations, tokens)
        for location, size in zip(locations, sizes, strict=True):
            with open_store(location) as store:
                key = store.key.public
            export, table = folder / f"{size}.jsonl", folder / f"{size}.csv"
            stream(f"verify, {size:,}", "verify", "--store", location)
            stream(f"export, {size:,}", "export", "--store", location, "-o", export)
            stream(f"verify the export, {size:,}", "verify", export, "--key", key)
            stream(f"export as CSV, {size:,}", "export", "--store", location, "-o", table)


if __name__ == "__main__":
    main()
