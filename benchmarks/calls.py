"""Times a whole gated, confined, logged call against peers, interleaved in one run.

pip install sandlock numpy    # and bubblewrap, from your system's packages
python benchmarks/calls.py [ROUNDS]
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sandlock import Sandbox

from sandbox import Executor, tool

PAUSE = 0.01  # an agent's pace
READABLE = [
    p for p in {"/usr", "/lib", "/lib64", "/bin", sys.prefix, sys.base_prefix} if os.path.exists(p)
]
NUMPY_JOB = "import numpy; print(numpy.arange(1000).sum())"
POLICY = """
version: 1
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

    def call():
        result = run.call(name, arguments)
        assert result.status == "ok", result

    return call


def sandlock_run(*argv):
    def call():
        result = Sandbox(fs_readable=READABLE, max_memory="512M", max_processes=64).run(argv, 30)
        assert result.success, result

    return call


def sandlock_fork():
    """No gate, and no timeout, memory or process limit."""
    Sandbox(fs_readable=READABLE, init_fn=lambda: None, work_fn=lambda _: 1 + 2).fork(1)


def spawn(*argv):
    return lambda: subprocess.run(argv, check=True, capture_output=True)


def paced(title, contenders, rounds):
    times = {name: [] for name in contenders}
    for number in range(-3, rounds):  # the first rounds warm up
        for name, call in contenders.items():
            time.sleep(PAUSE)
            started = time.perf_counter()
            call()
            if number >= 0:
                times[name].append((time.perf_counter() - started) * 1000)
    print(f"\n{title:44} median ms   p99 ms    ratio")
    base = statistics.median(times["ours"])
    for name, taken in times.items():
        median, p99 = statistics.median(taken), statistics.quantiles(taken, n=100)[98]
        print(f"  {name:42}{median:10.2f}{p99:9.2f}{median / base:8.1f}x")


def flat_out(title, makers, callers, calls):
    seconds = dict.fromkeys(makers, 0.0)
    with ThreadPoolExecutor(callers) as pool:
        for _ in range(4):
            for name, make in makers.items():
                each = [make() for _ in range(callers)]
                started = time.perf_counter()
                list(pool.map(lambda call: [call() for _ in range(calls // callers)], each))
                seconds[name] += time.perf_counter() - started
    print(f"\n{title:44}   calls/s             ratio")
    for name, taken in seconds.items():
        rate = 4 * (calls // callers * callers) / taken
        print(f"  {name:42}{rate:10.0f}{taken / seconds['ours']:17.1f}x")


def main(rounds=300):
    with tempfile.TemporaryDirectory() as folder:
        policy = Path(folder, "policy.yaml")
        policy.write_text(POLICY + "budget: {calls: 1000000}")
        with Executor(policy, [add], store=Path(folder, "store.db")) as executor:
            compare(executor, int(rounds))


def compare(executor, rounds):
    python = (sys.executable, "-I", "-c")
    small = {
        "ours": ours(executor, "add", '{"a": 1, "b": 2}'),
        "sandlock fork(1)": sandlock_fork,
        "subprocess.run, unconfined": spawn(*python, "print(1 + 2)"),
        "sandlock run, with limits": sandlock_run(*python, "print(1 + 2)"),
    }
    paced("Add two numbers", small, rounds)

    command = {
        "ours": ours(executor, "run_command", {"argv": ["true"]}),
        "sandlock run, with limits": sandlock_run("true"),
    }
    if shutil.which("bwrap"):
        binds = [word for path in READABLE for word in ("--ro-bind", path, path)]
        wall = ["--unshare-all", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
        command["bubblewrap"] = spawn("bwrap", *binds, *wall, "true")
    paced("Run `true`", command, rounds)

    numpy = {
        "ours": ours(executor, "run_python", {"code": NUMPY_JOB}),
        "sandlock run, with limits": sandlock_run(*python, NUMPY_JOB),
    }
    paced("One line of numpy", numpy, max(rounds // 5, 10))

    makers = {
        "ours": lambda: ours(executor, "add", '{"a": 1, "b": 2}'),
        "sandlock fork(1)": lambda: sandlock_fork,
    }
    flat_out("Back to back", makers, 1, rounds)
    flat_out("32 callers", makers, 32, max(rounds, 32))


if __name__ == "__main__":
    main(*sys.argv[1:])
