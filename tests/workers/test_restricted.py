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
