"""Times a whole gated, confined, logged call against peers, interleaved in one run.

pip install sandlock numpy    # and bubblewrap, from your system's packages
python benchmarks/calls.py [CALLS]
"""

import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from peers import Peer, bubblewrap, sandlock_fork, sandlock_run, unconfined

from sandbox import Executor, tool

PAUSE = 0.01  # an agent's pace
PYTHON = (sys.executable, "-I", "-c")
SUM = '{"a": 1, "b": 2}'
SUM_JOB = "import json, sys; args = json.loads(sys.argv[1]); print(args['a'] + args['b'])"
NUMPY_JOB = "import numpy; print(numpy.arange(1000).sum())"
POLICY = """
version: 1
budget: {calls: 1000000}
tools:
  add:
    default: allow
    rules: [{deny: 'args.a < 0'}]
  run_command: allow
  run_python: {default: allow, options: {restricted: false, imports: [numpy]}}
"""


@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def ours(executor, name, arguments):
    run = executor.start("A benchmark.")

    def seconds(times=1):
        started = time.perf_counter()
        for _ in range(times):
            result = run.call(name, arguments)
            assert result.status == "ok", result
        return time.perf_counter() - started

    return seconds


def paced(title, contenders, calls, in_a_row=10):
    times = {name: [] for name in contenders}
    for turn in range(-1, calls // in_a_row):  # the first turn warms up
        for name, seconds in contenders.items():
            for _ in range(in_a_row):
                time.sleep(PAUSE)
                taken = seconds()
                if turn >= 0:
                    times[name].append(taken * 1000)
    print(f"\n{title:44} median ms   p99 ms    ratio")
    base = statistics.median(times["ours"])
    for name, taken in times.items():
        median = statistics.median(taken)
        p99 = statistics.quantiles(taken, n=100, method="inclusive")[98]
        print(f"  {name:42}{median:10.2f}{p99:9.2f}{median / base:8.1f}x")


def flat_out(title, executor, callers, calls, turns=4):
    """Our callers are threads. Sandlock's have to be processes."""
    each = max(calls // callers, 1)
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(callers))
        peers = [stack.enter_context(closing(Peer())) for _ in range(callers)]
        teams = {
            "ours": [ours(executor, "add", SUM) for _ in range(callers)],
            "sandlock fork(1)": [partial(peer.seconds, sandlock_fork) for peer in peers],
        }
        seconds = dict.fromkeys(teams, 0.0)
        for _ in range(turns):
            for name, team in teams.items():
                started = time.perf_counter()
                list(pool.map(lambda caller: caller(times=each), team))
                seconds[name] += time.perf_counter() - started
    print(f"\n{title:44}   calls/s             ratio")
    for name, taken in seconds.items():
        rate = turns * each * callers / taken
        print(f"  {name:42}{rate:10.0f}{taken / seconds['ours']:17.1f}x")


def compare(executor, peer, calls):
    small = {
        "ours": ours(executor, "add", SUM),
        "sandlock fork(1)": partial(peer.seconds, sandlock_fork),
        "subprocess.run, unconfined": partial(peer.seconds, unconfined, *PYTHON, SUM_JOB, SUM),
        "sandlock run, with limits": partial(peer.seconds, sandlock_run, *PYTHON, SUM_JOB, SUM),
    }
    paced("Add two numbers", small, calls)
    paced("The same, each after the others' calls", small, calls, in_a_row=1)

    command = {
        "ours": ours(executor, "run_command", {"argv": ["true"]}),
        "sandlock run, with limits": partial(peer.seconds, sandlock_run, "true"),
    }
    if shutil.which("bwrap"):
        command["bubblewrap"] = partial(peer.seconds, bubblewrap, "true")
    paced("Run `true`", command, calls)

    numpy = {
        "ours": ours(executor, "run_python", {"code": NUMPY_JOB}),
        "sandlock run, with limits": partial(peer.seconds, sandlock_run, *PYTHON, NUMPY_JOB),
    }
    paced("One line of numpy", numpy, max(calls // 5, 10))

    flat_out("Back to back", executor, 1, calls)
    flat_out("32 callers", executor, 32, 2 * calls)


def main(calls=500):
    with tempfile.TemporaryDirectory() as folder, closing(Peer()) as peer:
        policy = Path(folder, "policy.yaml")
        policy.write_text(POLICY)
        with Executor(policy, [add], store=Path(folder, "store.db")) as executor:
            compare(executor, peer, int(calls))


if __name__ == "__main__":
    main(*sys.argv[1:])
