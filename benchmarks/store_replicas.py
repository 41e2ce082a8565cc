"""Calls a second of two replicas on one PostgreSQL, with and without a delay of 2 ms.

python -m benchmarks.store_replicas [--against PYTHON] [--seconds 3]

Run it in the clone. It starts a PostgreSQL of its own, which syncs no commit. PYTHON is an
interpreter with another version of the package.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import psycopg

from tests.store.postgres import Server

DELAY = 0.002
REPLICAS, CALLERS, ROUNDS = 2, 16, 3
POLICY = "version: 1\nbudget: {calls: 1000000}\ntools: {calculator: allow}"
# For each line of input, every caller makes confined calls in its own run for that many seconds.
REPLICA = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from sandbox import Executor

def call(run, end):
    count = 0
    while time.monotonic() < end:
        assert run.call("calculator", {"expression": f"{count} + 1"}).status == "ok"
        count += 1
    return count

with Executor("policy.yaml") as executor, ThreadPoolExecutor(int(sys.argv[1])) as threads:
    runs = [executor.start("Add.") for _ in range(int(sys.argv[1]))]
    for line in sys.stdin:
        start = time.monotonic()
        count = sum(threads.map(call, runs, [start + float(line)] * len(runs)))
        print(count / (time.monotonic() - start), flush=True)
"""


def started(stack, command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return stack.enter_context(subprocess.Popen(command, **pipes, **options))


def fleet(stack, server, folder, python, delay):
    proxy = started(
        stack, [sys.executable, "-m", "tests.store.proxy", str(server.port), str(delay)]
    )
    url = server.new_database().replace(f":{server.port}/", f":{int(proxy.stdout.readline())}/")
    env = {**os.environ, "SANDBOX_STORE": url, "SANDBOX_KEYS": tempfile.mkdtemp(dir=folder)}
    env["XDG_STATE_HOME"] = str(folder / "state")
    command = [python, "-B", "-c", REPLICA, str(CALLERS)]
    replicas = [started(stack, command, cwd=folder / "work", env=env) for _ in range(REPLICAS)]
    rate(replicas, 0.5)
    return replicas


def rate(replicas, seconds):
    for replica in replicas:
        print(seconds, file=replica.stdin, flush=True)
    return sum(float(replica.stdout.readline()) for replica in replicas)


def costs(server, replicas, seconds):
    """What one call costs the database."""

    def totals():
        [(written,)] = connection.execute("SELECT pg_current_wal_lsn() - '0/0'").fetchall()
        processes = psutil.Process(server.process.pid).children()
        return sum(sum(each.cpu_times()[:2]) for each in processes), int(written)

    with psycopg.connect(server.url(), autocommit=True) as connection:
        before = totals()
        calls = rate(replicas, seconds) * seconds
        cpu, written = ((b - a) / calls for a, b in zip(before, totals(), strict=True))
    return f"A call costs the database {cpu * 1000:.2f} ms of CPU and {written:,.0f} bytes of WAL."


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--against", metavar="PYTHON")
    parser.add_argument("--seconds", type=float, default=3)
    options = parser.parse_args()
    setups = {"no delay": (sys.executable, 0), "2 ms": (sys.executable, DELAY)}
    if options.against:
        setups["2 ms, the other version"] = (options.against, DELAY)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "work").mkdir()
        (folder / "work" / "policy.yaml").write_text(POLICY)
        stack.callback((server := Server()).remove)
        fleets = {name: fleet(stack, server, folder, *each) for name, each in setups.items()}
        rounds = [{n: rate(f, options.seconds) for n, f in fleets.items()} for _ in range(ROUNDS)]
        cost = costs(server, fleets["2 ms"], options.seconds)
    print(cost)
    for name in setups:
        ratio = statistics.median(each["2 ms"] / each[name] for each in rounds)
        rates = ", ".join(f"{each[name]:.0f}" for each in rounds)
        print(f"{name:<26}{rates:>18} calls a second; with 2 ms it is {ratio:.2f} times that")


if __name__ == "__main__":
    main()
