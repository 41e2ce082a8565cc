"""Times the library's and the command line's ways in, and sizes an idle tool.

python benchmarks/interfaces.py
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from sandbox import Executor

POLICY = """
version: 1
limits: {output: 2MB}
budget: {calls: 100000}
tools: {calculator: allow, echo: allow}
"""


def echo(value: str | list[dict]):
    """Return the value."""
    return value


def table(title, contenders, rounds, pause=0.01):
    """Interleaved medians, each also as a multiple of the first."""
    times = {name: [] for name in contenders}
    for number in range(-2, rounds):
        for name, call in contenders.items():
            time.sleep(pause)
            started = time.perf_counter()
            call()
            if number >= 0:
                times[name].append((time.perf_counter() - started) * 1000)
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    print(f"\n{title}")
    for name, median in medians.items():
        print(f"  {name:40}{median:9.2f} ms{median / next(iter(medians.values())):8.2f}x")


def library(run):
    sum_ = '{"expression": "1 + 2"}'
    sent = [{"id": "a", "type": "function", "function": {"name": "calculator", "arguments": sum_}}]
    with asyncio.Runner() as loop:
        ways = {
            "run.call": lambda: run.call("calculator", sum_),
            "run.execute": lambda: run.execute(sent),
            "run.acall": lambda: loop.run(run.acall("calculator", sum_)),
            "run.execute, four calls": lambda: run.execute(sent * 4),
        }
        table("One calculation", ways, 200, pause=0.02)  # for the workers of a batch to be replaced


def sizes(run):
    def echoing(value):
        text = json.dumps({"value": value})
        assert run.call("echo", text).value == value
        return lambda: run.call("echo", text)

    kinds = {
        "text": lambda size: "Some words, 文字. " * (size // 27),
        "records": lambda size: [{"id": n, "name": "a name"} for n in range(size // 32)],
    }
    for kind, make in kinds.items():
        cases = {f"{size // 1000} kB": echoing(make(size)) for size in (5_000, 50_000, 500_000)}
        table(f"Arguments and result, as {kind}", cases, 20)


def commands(folder):
    def command(*argv):
        env = os.environ | {"SANDBOX_STORE": str(folder / "store.db")}
        return lambda: subprocess.run(argv, cwd=folder, env=env, check=True, capture_output=True)

    sandbox = Path(sys.executable).with_name("sandbox")
    ways = {
        'python -c "import openai"': command(sys.executable, "-c", "import openai"),
        "sandbox --help": command(sandbox, "--help"),
        "sandbox audit list": command(sandbox, "audit", "list"),
        "sandbox call": command(sandbox, "call", "calculator", '{"expression": "1 + 2"}'),
    }
    table("From start to exit", ways, 15, pause=0)


def idle_memory(run):
    run.call("calculator", {"expression": "1"})
    time.sleep(0.2)
    tree = psutil.Process().children(recursive=True)
    total = sum(process.memory_full_info().pss for process in tree)
    print(f"An idle tool: {len(tree)} processes, {total / 1e6:.1f} MB (PSS)")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "both.yaml").write_text(POLICY)
        (folder / "policy.yaml").write_text(POLICY.replace(", echo: allow", ""))
        with Executor(folder / "both.yaml", [echo], store=folder / "library.db") as executor:
            for measure in (idle_memory, library, sizes):
                measure(executor.start())
        commands(folder)


if __name__ == "__main__":
    main()
