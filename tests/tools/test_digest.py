"""An approval runs the tool that was approved. Each deploy here is a process of its own."""

import json
import subprocess
import sys

import pytest

PROJECT = {
    "policy.yaml": """\
version: 1
import: [tools.py]
tools:
  hidden: {use: plain, default: ask, files: {read: [data], hide: [data/private]}}
  reads: {use: plain, default: ask, files: {read: [data/private]}}
  writes: {use: plain, default: ask, files: {write: [out/one]}}
  connects: {use: plain, default: ask, network: [one.test]}
  has_env: {use: plain, default: ask, env: {MODE: test}}
  has_secret: {use: plain, default: ask, secrets: []}
  limited: {use: plain, default: ask, limits: {processes: 1}}
  placed: {use: plain, default: ask, runs_in: worker}
  swapped: {use: plain, default: ask}
"""
    + "".join(
        f"  {name}: ask\n"
        for name in "plain edited decorated scaled helped constant far late method bound".split()
    ),
    ".env": "PAY_KEY=canary-12345",
    "rates.py": "FAR = 1\nLATE = 1\nUNUSED = 1",
    "tools.py": """\
import functools, os
from rates import FAR
from sandbox import Tool, tool
STARTED = os.getpid()
RATES = {}
RATES["eu"] = 1
def times(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(n: int):
            return function(n) * factor
        return wrapper
    return decorate
def helper(n):
    return n + 0
def plain(n: int):
    return n if STARTED else 0  # a comment
def twin(n: int):
    return -n
def edited(n: int):
    return n * 1
@tool
@times(1)
def decorated(n: int):
    return n // 1
@times(factor=1)
def scaled(n: int):
    return n
def helped(n: int):
    return helper(n)
def constant(n: int):
    return n * RATES["eu"]
def far(n: int):
    return n * FAR
def late(n: int):
    from rates import LATE
    return n * LATE
class Bank:
    def convert(self, n):
        return n - 0
    def method(self, n: int):
        return self.convert(n)
def multiply(n: int, by: int):
    return n * by
TOOLS = [Tool(Bank().method), Tool(functools.partial(multiply, by=1), name="bound")]
""",
    "deploy.py": """\
import json, sys
from sandbox import Executor
with Executor("policy.yaml") as executor:
    if len(sys.argv) == 1:
        runs = {name: executor.start() for name in executor.policy.tools}
        calls = {name: (run.id, run.call(name, {"n": 5}).id) for name, run in runs.items()}
        for _, call in calls.values():
            executor.approvals.approve(call)
        print(json.dumps(calls))
    else:
        calls = json.loads(sys.argv[1]).items()
        ends = {name: executor.resume(run).proceed(call) for name, (run, call) in calls}
        print(json.dumps({name: [end.status, end.content] for name, end in ends.items()}))
""",
}
EDITS = {
    "hidden": (", hide: [data/private]", ""),
    "reads": ("{read: [data/private]}", "{read: [data]}"),
    "writes": ("out/one", "out"),
    "connects": ("one.test", "two.test"),
    "has_env": ("MODE: test", "MODE: live"),
    "has_secret": ("secrets: []", "secrets: [PAY_KEY]"),
    "limited": ("processes: 1", "processes: 9"),
    "placed": ("runs_in: worker", "runs_in: host"),
    "swapped": ("swapped: {use: plain", "swapped: {use: twin"),
    "edited": ("n * 1\n", "n * 1000\n"),
    "decorated": ("n // 1", "n * 1000"),
    "scaled": ("factor=1", "factor=1000"),
    "helped": ("n + 0", "n + 4995"),
    "constant": ('["eu"] = 1', '["eu"] = 1000'),
    "far": ("FAR = 1", "FAR = 1000"),
    "late": ("LATE = 1", "LATE = 1000"),
    "method": ("n - 0", "n + 4995"),
    "bound": ("by=1", "by=1000"),
    "plain": ("# a comment", "# another"),
}


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    for name in ("data/private", "out/one"):
        (folder / name).mkdir(parents=True)

    def deploy(files, *arguments):
        for name, text in files.items():
            (folder / name).write_text(text)
        state = {"XDG_STATE_HOME": str(folder / "state"), "SANDBOX_STORE": str(folder / "state/db")}
        command = [sys.executable, "-B", "deploy.py", *arguments]
        return subprocess.check_output(command, cwd=folder, env=state, text=True)

    calls, files = deploy(PROJECT), PROJECT
    for old, new in [*EDITS.values(), ("UNUSED = 1", "UNUSED = 2")]:
        assert sum(text.count(old) for text in files.values()) == 1
        files = {name: text.replace(old, new) for name, text in files.items()}
    return json.loads(deploy(files, calls))


@pytest.mark.parametrize("name", sorted(EDITS.keys() - {"plain"}))
def test_an_approval_does_not_outlive_a_change_to_code_or_grants(endings, name):
    status, content = endings[name]
    assert status == "denied"
    assert "changed" in content


def test_an_approval_outlives_a_restart_and_edits_to_other_code(endings):
    assert endings["plain"] == ["ok", "5"]
