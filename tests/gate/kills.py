"""Callers, approvers and an operator share a store, and are killed at random moments.

Run as `python -m tests.gate.kills FOLDER`. It prints what the log and the effects then show.
"""

import itertools
import json
import os
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from sandbox.approvals import Approvals, Stops
from sandbox.audit import AuditLog
from sandbox.errors import SandboxError
from sandbox.store import open_store, runs
from tests.store.processes import open_executor, spawn

POLICY = """
version: 1
workdir: workspace
budget: {calls: 1000000}
tools:
  act:
    default: allow
    runs_in: host
    after_untrusted: allow
    rules: [{ask: "true", approvers: {count: 2}}]
"""


def caller(run_id):
    run = open_executor().resume(run_id)
    for number in itertools.count():
        while run.call("act", {"name": str(number)}, key=str(number)).status == "pending":
            time.sleep(0.002)


def approver(name):
    approvals, chance = Approvals(open_store()), random.Random()
    while True:
        time.sleep(0.002)
        for call_id in approvals.ids():
            with suppress(SandboxError):
                approvals.approve(call_id, by=name)
                if chance.random() < 0.4:
                    approvals.withdraw(call_id, by=name)


def operator(run_id):
    stops = Stops(open_store())
    while True:
        with suppress(SandboxError):
            stops.lift(run_id=run_id)
        time.sleep(0.25)
        stops.stop(run_id=run_id)
        time.sleep(0.01)


def faults(store, run_id):
    """Replays each call's records: a start must follow two approvals that still stand."""
    standing, started = {}, set()
    for record in runs.records(store.read, run_id):
        names = standing.setdefault(record.call_id, set())
        if record.kind == "answer":
            names.add(record.body["approver"])
        elif record.kind == "withdrawal":
            names.discard(record.body["approver"])
        elif record.status == "running":
            started.add(record.call_id)
            if len(names) < 2:
                yield f"{record.call_id} started on the approval of {names}"
    effects = Counter(
        line.split()[1] for line in Path("workspace/effects").read_text().splitlines()
    )
    yield from (f"{call} ran {n} times" for call, n in effects.items() if n > 1)
    yield from (f"{call} ran unrecorded" for call in effects.keys() - started)
    if not AuditLog(store).verify().ok:
        yield "the log does not verify"


def main():
    Path("workspace").mkdir()
    Path("policy.yaml").write_text(POLICY)
    with open_executor() as executor:
        run_id = executor.start().id
    roles = [(caller, run_id)] * 2 + [(approver, n) for n in "aab"] + [(operator, run_id)]
    alive, chance = [spawn(*role) for role in roles], random.Random(0)
    try:
        for _ in range(60):
            time.sleep(chance.uniform(0.05, 0.25))
            victim = chance.randrange(len(roles))
            assert alive[victim].is_alive()
            alive[victim].kill()
            alive[victim].join()
            alive[victim] = spawn(*roles[victim])
    finally:
        for process in alive:
            process.kill()
            process.join()
    with open_store() as store:
        records = list(runs.records(store.read, run_id))
        counts = {
            "ran": sum(record.status == "ok" for record in records),
            "withdrawn": sum(record.kind == "withdrawal" for record in records),
            "stopped": sum("stopped_by" in record.body for record in records),
        }
        return {"faults": list(faults(store, run_id)), "counts": counts}


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    print(json.dumps(main()))
