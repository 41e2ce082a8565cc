"""What many tools in one module cost, and arguments and results of many records. Prints ratios."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from sandbox import Executor, Status

TOOLS = 100
RECORDS = [{"id": n, "name": f"name {n}", "price": n / 4, "sold": True} for n in range(9_000)]
TEXT = "word " * (len(json.dumps(RECORDS)) // 5)


def take_text(given: str) -> None: ...
def take_records(given: list[dict]) -> None: ...
def give_text() -> str:
    return TEXT


def give_records() -> list[dict]:
    return RECORDS


def seconds(executor: Executor, name: str, arguments: str) -> float:
    run = executor.start()
    time.sleep(0.02)  # so that a worker is ready
    started = time.perf_counter()
    result = run.call(name, arguments)
    assert result.status is Status.OK, result.content
    return time.perf_counter() - started


def many_tools(folder: Path) -> None:
    names = [f"add_{n}" for n in range(TOOLS)]
    functions = "".join(f"def {name}(x: int):\n    return x + 1\n" for name in names)
    (folder / "many.py").write_text(f"import requests\n{functions}")
    policy = {"version": 1, "import": ["many"], "tools": dict.fromkeys(names, "allow")}
    (folder / "many.yaml").write_text(json.dumps(policy))
    with Executor(folder / "many.yaml", store=folder / "store.db") as executor:
        warm = median(seconds(executor, names[0], '{"x": 1}') for _ in range(30))
        first = median(seconds(executor, name, '{"x": 1}') for name in names[1:])
        host = psutil.Process()
        memory = sum(child.memory_full_info().pss for child in host.children(recursive=True))
        print(f"first call of another tool: {first / warm:.1f}x a warm call")
        print(f"{TOOLS} tools, all used: {memory / 1e6:.0f} MB, {host.num_fds()} descriptors")


def many_records(folder: Path) -> None:
    sent = {
        take_text: {"given": TEXT},
        take_records: {"given": RECORDS},
        give_text: {},
        give_records: {},
    }
    tools = {tool.__name__: "allow" for tool in sent}
    (folder / "large.yaml").write_text(
        json.dumps({"version": 1, "limits": {"output": "1MB"}, "tools": tools})
    )
    with Executor(folder / "large.yaml", sent, store=folder / "store.db") as executor:
        text_in, records_in, text_out, records_out = (
            median(seconds(executor, tool.__name__, json.dumps(arguments)) for _ in range(15))
            for tool, arguments in sent.items()
        )
    print(f"500 kB of arguments as records: {records_in / text_in:.1f}x the same as text")
    print(f"500 kB of result as records: {records_out / text_out:.1f}x the same as text")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        many_tools(Path(scratch))
        many_records(Path(scratch))
