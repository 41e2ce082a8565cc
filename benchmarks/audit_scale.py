"""The log with a million records, against the log with a thousand, interleaved in one run.

python benchmarks/audit_scale.py [RECORDS] [--postgres URL URL]    # two empty databases

It needs about 2 GB in the temporary folder.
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
import store_upkeep

from sandbox.audit import AuditLog
from sandbox.store import open_store
from sandbox.store.tokens import Role, Tokens

SMALL = 1_000
FIRST_RUN = f"run_{0:020x}"
COMMAND = [sys.executable, "-m", "sandbox"]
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


def fill(location, size):
    with open_store(location) as store:
        store_upkeep.fill(store, 0, size)
        AuditLog(store).index()
        return {
            name: Tokens(store).create(name, Role.APPROVER, context)
            for name, context in (("all", {}), *((n, {"tenant": n}) for n in ("large", "rare")))
        }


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


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("records", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--postgres", nargs=2, metavar="URL")
    options = parser.parse_args()
    sizes = (SMALL, options.records)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SANDBOX_KEYS"] = str(folder / "keys")
        locations = options.postgres or [str(folder / f"{n}.db") for n in ("small", "large")]
        tokens = [fill(where, size) for where, size in zip(locations, sizes, strict=True)]
        if options.postgres:
            for location in locations:
                with open_store(location) as store:
                    store.database.read("ANALYZE")  # as autovacuum would, within a minute
        print(f"{'Median time, by records':<58}{sizes[0]:>11,}{sizes[1]:>11,}")
        compare_commands(locations)
        compare_consoles(locations, tokens)


if __name__ == "__main__":
    main()
