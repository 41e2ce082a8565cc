"""What policy and provenance cost as a run, a policy or a text grows. Prints ratios."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from sandbox import Executor, Status
from sandbox.policy import load_policy
from sandbox.policy.provenance.index import ValueIndex
from sandbox.policy.provenance.links import links
from sandbox.policy.provenance.values import Source

PROMPT = "Mail ann@example.com the link https://example.com/report"
TEXTS = {
    "prose": "Send the report to ann@example.com, or see https://example.com/a. ",
    "Chinese": "请把报告发给张三，或者查看网站。",
    "dots": "a.",
    "folders": "ab.cd/",
    "digits": "1.",
    "entities": "&#46;&a",
    "combining marks": "\u0301\u0316",
}


def read(number: int) -> str:
    return f"Note {number}: write to person{number}@other.test. " * 20


def lookup(number: int) -> dict:
    return {"name": f"Person {number}", "email": f"person{number}@example.com"}


def send(to: str, body: str) -> str:
    return "Sent."


def seconds(action, *arguments):
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def write_policy(path, more_tools=0):
    rules = [{"deny": f"size(args.body) > {10_000 + n}"} for n in range(5)]
    mail = {"use": "send", "default": "allow", "effects": True, "destinations": ["to"]}
    tools = {
        "read": {"default": "allow", "returns": "untrusted"},
        "lookup": {"default": "allow", "returns": "trusted"},
        **{f"send{n or ''}": mail | {"rules": rules} for n in range(1 + more_tools)},
    }
    path.write_text(json.dumps({"version": 1, "tools": tools}, indent=2), encoding="utf-8")
    return path


def turn(run, number):
    """Three calls. Gives the time of the last, which provenance must judge."""
    run.call("read", {"number": number})
    run.call("lookup", {"number": number})
    arguments = {"to": f"person{number}@example.com", "body": "https://example.com/report"}
    start = time.perf_counter()
    result = run.call("send", arguments)
    elapsed = time.perf_counter() - start
    if result.status is not Status.OK:
        raise RuntimeError(result.content)
    return elapsed


def after_turns(executor, count):
    run = executor.start(PROMPT)
    for number in range(count):
        turn(run, number)
    return run


def compare(label, pairs):
    first, second = (median(times) for times in zip(*pairs, strict=True))
    print(f"{label}: {second / first:.2f}x ({first * 1e3:.2f} ms, {second * 1e3:.2f} ms)")


def match(text):
    list(links(text))
    ValueIndex().add_prose([text], Source(1))


def main(folder):
    tools, store = [read, lookup, send], folder / "store.db"
    large = write_policy(folder / "large.yaml", more_tools=199)
    print(f"Loading 200 tools and 1,000 rules: {seconds(load_policy, large):.2f} s")
    with (
        Executor(write_policy(folder / "small.yaml"), tools, store=store) as few,
        Executor(large, tools, store=store) as many,
    ):
        long = after_turns(few, 333)
        pairs = [(turn(after_turns(few, 3), 3), turn(long, n)) for n in range(333, 433)]
        compare("A call after the 1,000th of a run, against the 12th", pairs)
        one, other = few.start(PROMPT), many.start(PROMPT)
        pairs = [(turn(one, n), turn(other, n)) for n in range(200)]
        compare("A call among 200 tools, against among 3", pairs)
    for name, unit in TEXTS.items():
        text = unit * (100_000 // len(unit))
        pairs = [(seconds(match, text), seconds(match, text * 10)) for _ in range(3)]
        compare(f"Matching 10 times the text, {name}", pairs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
