import datetime
import subprocess
import sys
import textwrap
from zoneinfo import ZoneInfo

import pytest

from sandbox.registry.offer import Offer
from sandbox.tools.builtin.calculator import calculator


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("17 * 23", 391),
        ("2^3+1", 9),
        ("-2**2", -4),
        ("（1+2）×4÷8", 1.5),
        ("round(math.pi, 2)", 3.14),
    ],
)
def test_calculator(expression, expected):
    assert calculator(expression) == expected


@pytest.mark.parametrize(
    "expression",
    ["9**9**9", "pow(9, 9**9)", "factorial(10**9)", "10**3000 * 10**3000", "1e308 * 10",
     "(-1)**0.5", "1/0", "'a' * 3", "().__class__", "__import__('os')", "1,000", "max(1,000)",
     "2 +",
     "-" * 1999 + "1", ""],
    ids=lambda text: text[:20],
)  # fmt: skip
def test_calculator_refuses(expression, make_executor):
    run = make_executor("limits: {cpu: 1s}\ntools: {calculator: allow}").start()
    assert run.call("calculator", {"expression": expression}).status == "error"


def test_current_time(make_executor):
    run = make_executor("tools: {get_current_time: allow}").start()
    found = run.call("get_current_time", {"timezone": "Asia/Shanghai"}).value
    moment = datetime.datetime.fromisoformat(found["time"])
    assert abs(datetime.datetime.now(ZoneInfo("UTC")) - moment).total_seconds() < 60
    assert (found["time"][-6:], found["weekday"]) == ("+08:00", moment.strftime("%A"))
    assert "Europe/Oslo'" in run.call("get_current_time", {"timezone": "Europe/Olso"}).content
    assert "not an IANA" in run.call("get_current_time", {"timezone": "../../x"}).content


def test_current_time_is_the_users_own_by_default(make_executor, monkeypatch):
    monkeypatch.setenv("TZ", "Asia/Shanghai")
    run = make_executor("tools: {get_current_time: allow}").start()
    assert run.call("get_current_time", {}).value["time"].endswith("+08:00")


@pytest.fixture(params=["kernel", "process"])
def files(request, make_executor, tmp_path):
    (tmp_path / "workspace/out").mkdir(parents=True)
    names = ("read_file", "list_files", "write_file", "edit_file", "delete_file")
    policy = "workdir: workspace\nlimits: {output: 1kB, disk: 10kB}\n"
    policy += "files: {read: [.], write: [out], hide: [private]}\ntools:\n"
    policy += "".join(f"  {name}: {{default: allow, after_untrusted: allow}}\n" for name in names)
    run = make_executor(policy, isolation=request.param).start()
    return lambda name, **arguments: run.call(name, arguments)


def test_an_empty_pattern_is_no_pattern(files):
    assert files("list_files", path="", pattern="").value == ["out/"]


def test_write_read_edit_list_and_delete(files, tmp_path):
    files("write_file", path="out/新/a.txt", content="one\n二\nthree\n")
    assert files("read_file", path="out/新/a.txt", start_line=2, end_line=2).value == "二\n"
    assert (
        "more than once"
        in files("edit_file", path="out/新/a.txt", old_text="e", new_text="").content
    )
    files("edit_file", path="out/新/a.txt", old_text="二", new_text="two")
    assert files("read_file", path="out/新/a.txt").value == "one\ntwo\nthree\n"
    assert files("list_files", path="out").value == ["新/"]
    assert files("list_files", pattern="**/*.txt").value == ["out/新/a.txt"]
    files("delete_file", path="out/新/a.txt")
    assert not list((tmp_path / "workspace/out/新").iterdir())


def test_an_edit_keeps_line_ends_marks_and_mode(files, tmp_path):
    path = tmp_path / "workspace/out/a.txt"
    path.write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    path.chmod(0o750)
    files("edit_file", path="out/a.txt", old_text="one\ntwo", new_text="1\n2")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"\xef\xbb\xbf1\r\n2\r\n", 0o750)


def test_a_write_that_fails_loses_nothing(files, tmp_path):
    files("write_file", path="out/a.txt", content="kept")
    assert files("write_file", path="out/a.txt", content="x" * 20_000).limit == "disk"
    assert [path.read_text() for path in (tmp_path / "workspace/out").iterdir()] == ["kept"]


def test_a_long_file_says_where_to_read_on(files, tmp_path):
    (tmp_path / "workspace/long.txt").write_text("".join(f"{n:09}\n" for n in range(1, 500)))
    assert files("read_file", path="long.txt").value.endswith(
        "90\n\n[Cut at the output limit.]\n[Read on with start_line=91.]"
    )


def test_the_tools_keep_to_their_grants_even_with_no_wall(files, tmp_path):
    for path in ("outside.txt", "workspace/private"):
        (tmp_path / path).write_text("canary")
    (tmp_path / "workspace/out/link").symlink_to("../../outside.txt")
    for path in ("../outside.txt", "private", "out/link"):
        assert "canary" not in files("read_file", path=path).content
        files("write_file", path=path, content="changed")
        files("delete_file", path=path)
    assert (tmp_path / "outside.txt").read_text() == "canary"
    assert (tmp_path / "workspace/private").read_text() == "canary"
    assert not (tmp_path / "workspace/out/link").is_symlink()


@pytest.fixture
def python(make_executor):
    run = make_executor("tools: {run_python: allow}").start()
    return lambda code: run.call("run_python", {"code": textwrap.dedent(code)})


def test_python_as_models_write_it(python):
    code = """
        from __future__ import annotations
        import json, math, re, statistics
        from collections import Counter, defaultdict, namedtuple
        from dataclasses import dataclass, field
        from datetime import datetime, timedelta
        from functools import lru_cache
        from math import *

        @dataclass
        class Point:
            x: int
            tags: list[str] = field(default_factory=list)
            def __add__(self, other):
                return Point(self.x + other.x)

        class Account(dict):
            def __init__(self):
                super().__init__()
                self._count, self.__own = 0, 1
            @property
            def count(self):
                self._count += self.__own
                return self._count

        @lru_cache(maxsize=None)
        def _fib(n: int) -> int:
            return n if n < 2 else _fib(n - 1) + _fib(n - 2)

        def counter():
            total = 0
            def add(*more, **named):
                nonlocal total
                total += sum(more) + sum(named.values())
                return total
            return add

        first, *rest = range(4)
        groups = defaultdict(int)
        for i, (key, n) in enumerate(zip("aba", rest)):
            groups[key] += n
        match Point(1) + Point(2):
            case Point(x=found):
                print(f"{found:>3}", "{:.1f}".format(sqrt(2)), type(found).__name__)
        try:
            1 / 0
        except ZeroDivisionError as error:
            print(error, end="!")
        if __name__ == "__main__":
            day = datetime.strptime("2030-01-31", "%Y-%m-%d") + timedelta(days=1)
        [_fib(20), counter()(*rest, a=1), dict(groups), Account().count, day.strftime("%b"),
         {k: v for k, v in Counter(re.findall("[a-z]", "a1a")).items()}, statistics.mean(rest),
         json.loads("[1]"), namedtuple("P", "x")(math.floor(1.5))._asdict(), {1: 2}]
    """
    result = python(code)
    assert result.value == {
        "output": "  3 1.4 int\ndivision by zero!",
        "value": [6765, 7, {"a": 4, "b": 2}, 1, "Feb", {"a": 2}, 2, [1], {"x": 1}, "{1: 2}"],
    }, result


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "print('a')\ndef f():\n    return 1 / 0\nf()",
            "Line 3: ZeroDivisionError: division by zero\nPrinted before that:\na",
        ),
        ("x = 1\nif x\n", "Line 2: SyntaxError"),
        ("\nimport os", "Line 2: ImportError: os is not available"),
        ("import statistics; statistics.sys", "sys is not available"),
        ("from statistics import sys", "sys is not available"),
        ("import collections; getattr(collections, '_sys')", "sys is not available"),
        ("\n().__class__.__base__", "Line 2: SyntaxError: __base__ is not available"),
        ("getattr(tuple, '__base__')", "not available"),
        ("(x for x in []).gi_frame", "not available"),
        ("open('x')", "may not read"),
        ("eval('1')", "NameError"),
    ],
)
def test_python_errors_give_the_line_and_the_cause(python, code, message):
    result = python(code)
    assert result.status == "error"
    assert message in result.content


def test_a_full_disk_leaves_a_granted_file_whole(tmp_path):
    (target := tmp_path / "a").write_text("line\n" * 100)
    code = f"""
        import resource
        from sandbox.tools.builtin.files import _overwrite
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        _overwrite({str(target)!r}, b"x" * 5000)
    """
    ran = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True)
    assert b"File too large" in ran.stderr
    assert target.read_text() == "line\n" * 100


@pytest.mark.parametrize("name", ["write_file", "edit_file", "delete_file"])
def test_a_file_that_changes_as_the_call_starts_is_left_alone(
    name, make_executor, tmp_path, monkeypatch
):
    policy = f"workdir: workspace\nfiles: {{write: [.]}}\ntools: {{{name}: ask}}"
    run = make_executor(policy, approver=lambda request: True).start()
    (target := tmp_path / "workspace/a").write_text("old")
    start = Offer.run
    monkeypatch.setattr(Offer, "run", lambda *a: target.write_text("old, and mine") and start(*a))
    more = {"write_file": {"content": ""}, "edit_file": {"old_text": "old", "new_text": ""}}
    assert "changed after" in run.call(name, {"path": "a", **more.get(name, {})}).content
    assert target.read_text() == "old, and mine"
