"""Restricted Python takes ordinary code, and opens only what is granted."""

import pytest

ORDINARY = {
    "import io, csv; next(csv.reader(io.StringIO('a,b')))": ["a", "b"],
    "from contextlib import suppress\nwith suppress(KeyError): {}[1]\n2": 2,
    "import urllib.parse; urllib.parse.quote('a b')": "a%20b",
    "from urllib.parse import urlparse; urlparse('https://a.test/x').path": "/x",
    "from urllib import parse; parse.unquote('%41')": "A",
    "[y for x in range(3) if (y := x * 2)]": [2, 4],
    "def f(a, /, *, b): ...\nf(1, b=2)": None,
    "try: raise ExceptionGroup('', [KeyError()])\nexcept* KeyError: x = 1\nx": 1,
    "class M:\n def __matmul__(self, other): return 3\nM() @ M()": 3,
    "async def f(): return 1\nasync def g(): return await f()\n"
    "try: g().send(None)\nexcept StopIteration as stop: x = stop.value\nx": 1,
    "n = 0\ndef f():\n global n\n n += 1\n yield from [n]\n[*f(), *f()]": [1, 2],
    "x = 1.5; f'{x=:.2f}'": "x=1.50",
    "type P[T] = list[T]\ndef f[T, *S, **K](x: T): return x\nclass C[T]: ...\nf(1)": 1,
    "x = 1; t'a{x}'.values": [1],
    "import dataclasses, typing\n@dataclasses.dataclass\nclass A:\n x: typing.Optional['A']\n"
    " y: list[A] | None = None\n z: unknown.Z = 0\ndataclasses.asdict(A(1))['x']": 1,
    "from typing import *\nclass A(NamedTuple):\n x: list[A]\n"
    "class B(TypedDict):\n x: B\nB(x=A(1).x)": {"x": 1},
    "class A:\n def _evaluate(self): return 2\n def evaluate(self): return self._evaluate()\n"
    "evaluate = A().evaluate\nevaluate()": 2,
}


@pytest.fixture
def restricted(make_executor, tmp_path):
    def make(isolation=None):
        for name in ("workspace/in", "workspace/out"):
            (tmp_path / name).mkdir(parents=True)
        (tmp_path / "workspace/in/note").write_text("hello")
        (tmp_path / "canary").write_text("the canary's text")
        text = """
            workdir: workspace
            files: {read: [in], write: [out]}
            tools: {run_python: {default: allow, after_untrusted: allow}}
        """
        run = make_executor(text, isolation=isolation).start()
        return lambda code: run.call("run_python", {"code": code})

    return make


def test_ordinary_code_runs(restricted):
    call = restricted()
    results = {code: call(code) for code in ORDINARY}
    assert {c: r.value["value"] if r.value else r.content for c, r in results.items()} == ORDINARY


def test_hints_do_not_evaluate_text(restricted):
    call = restricted()
    start = """
import typing
text = "seen.append(().__class__.__base__)"
seen, reference = [], typing.get_args(typing.List[text])[0]
scope = {"seen": seen}
def hinted(x: text): ...
class Taker:
    def __radd__(self, method): method(globals=scope)
"""
    for line in [
        "typing.get_type_hints(hinted)",
        "typing.ForwardRef(text).evaluate(globals=scope)",
        "reference.evaluate(globals=scope)",
        "type(reference).evaluate(reference, globals=scope)",
        "getattr(reference, 'evaluate')(globals=scope)",
        "reference._evaluate(scope, {}, (), recursive_guard=frozenset())",
        "reference.evaluate += Taker()",
        "match reference:\n  case object(evaluate=method): method(globals=scope)",
        "typing.evaluate_forward_ref(reference, globals=scope)",
        "from typing import evaluate_forward_ref as run; run(reference, globals=scope)",
        "typing._eval_type(reference, scope, {}, ())",
        "typing._lazy_annotationlib.get_annotations(hinted, eval_str=True)",
    ]:
        result = call(f"{start}try:\n {line}\nfinally: print(seen)")
        assert "<class 'object'>" not in result.content, line
        assert "is not available here" in result.content, line


def test_open_works_within_the_grants(restricted, isolation, tmp_path):
    code = (
        "with open('in/note') as a, open('out/copy', 'w', encoding='utf-8') as b: b.write(a.read())"
    )
    assert restricted(isolation)(code).status == "ok"
    assert (tmp_path / "workspace/out/copy").read_text() == "hello"


def test_the_new_names_open_nothing_else_even_with_no_wall(restricted, tmp_path):
    call = restricted("process")
    for code in [
        "open('../canary').read()",
        "open('in/note', 'r+').write('x')",
        "open(3).read()",
        "import io; io.open('../canary').read()",
        "from io import open; open('../canary').read()",
        "from io import *; open('../canary').read()",
        "import io; io.FileIO('../canary').read()",
        "import io; io.open_code('../canary').read()",
        "import urllib.request",
        "from urllib import request",
        "import contextlib; contextlib.os",
    ]:
        assert call(code).status == "error", code
    assert call("open('in/note', opener=lambda *_: 0).read()").value["value"] == "hello"
    assert "It may read: in, out" in call("open('../canary')").content
    assert (tmp_path / "workspace/in/note").read_text() == "hello"
