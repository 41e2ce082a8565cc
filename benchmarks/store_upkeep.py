"""Time and peak memory of the commands that read a whole log, at two sizes; and of searches.

python -m benchmarks.store_upkeep [RECORDS] [--postgres]

Run it in the clone, on Linux. A million records need about 3 GB in the temporary folder, and
several minutes. With --postgres it starts a server of its own.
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
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sandbox.audit import AuditLog, Query
from sandbox.store import Change, Entry, Statement, open_store, runs

RUN = 20  # records: the run's own, its prompt, and two for each of nine calls
NAMES = "Müller Okafor 张三 Иванов García Nguyen Haddad Smith".split()
DECISION = {"policy": "a" * 64, "definition": "b" * 64, "isolation": "kernel", "verdict": "allow"}
# A command's own peak. Its resource usage would include this process's, from before the exec.
MEASURED = (
    "import atexit, sys; from sandbox.cli import main;"
    "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); main()"
)


def fill(store, first, stop):
    """The rare word, tool, status and tenant are all in the oldest records: a scan's worst case."""
    for start in range(first // RUN, stop // RUN, 250):
        entries, rows = [], []
        for number in range(start, min(start + 250, stop // RUN)):
            add_run(entries, rows, number)
        store.commit(Change(entries, statements=rows))
    store.sign()


def add_run(entries, rows, number):
    run_id, early = f"run_{number:020x}", number < 10
    context = {"tenant": "rare" if early else "large" if number % 2 else f"t{number % 97}"}
    entries.append(Entry("run", run_id, {"context": context, "policy": DECISION["policy"]}))
    entries.append(Entry("user", run_id, {"text": "Look up these orders."}))
    rows.append(Statement("INSERT INTO runs VALUES (?)", (run_id,)))
    rows.append(Statement("INSERT INTO contexts VALUES (?, ?)", (*runs.pairs(context), run_id)))
    for n in range(number * 9, number * 9 + 9):
        call = (f"call_{n:020x}", "rare" if early and n % 2 else f"tool{n % 5}")
        status = "timeout" if early and n % 3 == 0 else "error" if n % 7 == 0 else "ok"
        name = "Zwölfer" if early else NAMES[n % len(NAMES)]
        outcome = {"content": f"Order {n * 7919} for {name} was sent.", "seconds": 0.001}
        decision = {**DECISION, "arguments": {"order": n * 7919}}
        entries.append(Entry("decision", run_id, decision, *call, "running"))
        entries.append(Entry("outcome", run_id, outcome, *call, status))


def command(*arguments):
    start = time.perf_counter()
    line = [sys.executable, "-c", MEASURED, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stdout + done.stderr[:1000]
    peak = int(re.search(r"VmHWM:\s*(\d+)", done.stderr)[1]) / 1000
    return f"{time.perf_counter() - start:7.1f} s{peak:5.0f} MB"


def timed(action):
    times = []
    for _ in range(5):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times) * 1000:14.1f} ms"


def measure(folder, size):
    with open_store() as store:
        fill(store, 0, size * 9 // 10)
        cutoff = datetime.now(UTC)
        fill(store, size * 9 // 10, size)
        key = store.key.public
    yield "verify", command("audit", "verify")
    yield "export", command("audit", "export", "-o", folder / "log.jsonl")
    yield "verify the export", command("audit", "verify", folder / "log.jsonl", "--key", key)
    (folder / "log.jsonl").unlink()
    yield "reindex", command("store", "reindex")
    with open_store() as store:
        if store.database.shared:
            store.read("ANALYZE")  # as autovacuum would, within a minute
        log, tenant = AuditLog(store), AuditLog(store, {"tenant": "rare"})
        for text in ("zwölfer", str(123 * 7919), "张三", "sent", "nowhere"):
            yield f"search for {text}", timed(lambda t=text: log.search(Query(text=t)))
        yield "count a common word", timed(lambda: log.count(Query(text="sent")))
        yield "runs with a rare word", timed(lambda: log.runs(Query(text="zwölfer")))
        yield "a common word, a rare tenant", timed(lambda: tenant.search(Query(text="sent")))
        yield (
            "a common word, a rare tool",
            timed(lambda: log.search(Query(tool="rare", text="sent"))),
        )
        day = Query(since=cutoff - timedelta(days=1))
        yield "the last day", timed(lambda: log.search(day))
    yield "backup", command("store", "backup", folder / "backup.db")
    (folder / "backup.db").unlink()
    yield "erase ten runs", command("audit", "erase", "--context", '{"tenant": "rare"}')
    yield "prune nine tenths", command("audit", "prune", "--before", cutoff.isoformat())
    yield "verify what is left", command("audit", "verify")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("records", type=int, nargs="?", default=100_000)
    parser.add_argument("--postgres", action="store_true")
    options = parser.parse_args()
    for size in (options.records // 10, options.records):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            os.environ.update(SANDBOX_KEYS=str(folder), SANDBOX_STORE=str(folder / "store.db"))
            if options.postgres:
                from tests.store.postgres import Server

                stack.callback((server := Server()).remove)
                os.environ["SANDBOX_STORE"] = server.new_database()
            print(f"{size:,} records")
            for name, figure in measure(folder, size):
                print(f"  {name:<32}{figure}", flush=True)


if __name__ == "__main__":
    main()
