"""Hints that Python evaluates lazily, in a script whose code has to be pickled."""

import sys
import textwrap
from types import ModuleType

import pytest

from sandbox import Tool
from sandbox.errors import ToolError
from sandbox.tools.definition import define
from sandbox.tools.packing import Packer

START = """
import abc, attrs, dataclasses, functools, pydantic, threading
from dataclasses import dataclass
from datetime import date
from typing import *
if TYPE_CHECKING:
    from decimal import Decimal
class Wrapper:
    def __init__(self, function): functools.update_wrapper(self, function)
    def __call__(self, *given): return self.__wrapped__(*given)
"""
DAY = "2020-01-02"
NODE = "class Node{}:\n day: date\n kids: list[Node] | None = None\n"
TREE = {"day": DAY, "kids": [{"day": DAY}]}
WALK = "def f(x: Node): return x.kids[0].day.year"
LATER = "@dataclass\nclass Later:\n day: date\ndef f(x: Node): return x.later.day.year"
HOLDERS = {
    "dataclass": ("@dataclass\n" + NODE.format("") + WALK, TREE),
    "slots": ("@dataclass(slots=True)\n" + NODE.format("") + WALK, TREE),
    "model": (NODE.format("(pydantic.BaseModel)") + WALK, TREE),
    "named tuple": (NODE.format("(NamedTuple)") + WALK, [DAY, [[DAY]]]),
    "typed dict": (
        "class Node(TypedDict):\n day: date\n kids: NotRequired[list[Node]]\n"
        "def f(x: Node): return x['kids'][0]['day'].year",
        TREE,
    ),
    "later class": ("@dataclass\nclass Node:\n later: Later\n" + LATER, {"later": {"day": DAY}}),
    "later in a model": (
        "class Node(pydantic.BaseModel):\n later: Later\n" + LATER,
        {"later": {"day": DAY}},
    ),
    "attrs": ("@attrs.define\n" + NODE.format("") + "def f(x: int): return Node(x).day", 2020),
    "closure": (
        "def make():\n @dataclass\n class Node:\n  day: date\n  kids: list[Node] | None = None\n"
        f" {WALK}\n return f\nf = make()",
        TREE,
    ),
    "missing name": (
        "@dataclass\nclass Box:\n v: list[Decimal]\ndef f(x: int): return Box(x).v",
        2020,
    ),
    "annotate function": (
        "class Other:\n lock, private = LOCK, PRIVATE\n"
        " @Wrapper\n def same(x: int) -> Decimal: return x\n"
        "same = Other.same\nsame.__wrapped__.__qualname__ = 'same'\ndef f(x: int): return same(x)",
        2020,
    ),
}


@pytest.fixture
def script(monkeypatch):
    """Runs text as the main module, and gives its function `f` as a tool."""

    def run(source, schema=None, first=""):
        module = ModuleType("__main__")
        monkeypatch.setitem(sys.modules, "__main__", module)
        exec(first + START + textwrap.dedent(source), vars(module))
        return Tool(module.f, schema, name="f", description="A tool.")

    return run


@pytest.fixture
def call(make_executor):
    def run(tool, x):
        result = make_executor("tools: {f: allow}", tool).start().call("f", {"x": x})
        assert result.status == "ok", result.content
        return result.value

    return run


@pytest.mark.parametrize("holder", HOLDERS)
def test_hints_take_no_other_globals_along(script, holder):
    tool = script("LOCK, PRIVATE = None, ['the canary']\n" + HOLDERS[holder][0])
    assert b"canary" not in Packer((), {}, {}, {}, {}).pack("f", define(tool).entry).data


@pytest.mark.parametrize("holder", HOLDERS)
def test_arguments_are_converted_beside_a_global_that_cannot_travel(script, call, holder):
    source, x = HOLDERS[holder]
    assert call(script("LOCK = PRIVATE = threading.Lock()\n" + source), x) == 2020


@pytest.mark.parametrize(
    "source",
    [
        "def f(x: int) -> Decimal: return x",
        "def f(x: int, *more: Decimal, **others: Decimal): return x",
        "def f(x: int) -> abc.missing.Name: return x",
        "def g(x: Decimal, y=1, *, z=1) -> Decimal: return x * y * z\ndef f(x: int): return g(x)",
        "def g(x: 'Decimal' | None): return x\ndef f(x: int): return g(x)",
        "def g(x: Decimal): return x and 1 + g(x - 1)\ndef f(x: int): return g(x)",
        "@functools.cache\ndef g(x: Decimal): return x\ndef f(x: int): return g(x)",
        "def g(x: int) -> Decimal: return x\nf = functools.wraps(g)(lambda x: g(x))",
        "class C(abc.ABC):\n v: Decimal\n def g(self, x: int) -> Decimal: return x\nf = C().g",
        "class C:\n def __call__(self, x: int) -> Decimal: return x\nf = C()",
        "def g(y: Decimal, x: int): return x\nf = functools.partial(g, 1)",
        "class C(NamedTuple):\n v: Decimal\ndef f(x: int): return C(x).v",
        "class C(TypedDict):\n v: Decimal\ndef f(x: int): return C(v=x)['v']",
        "@dataclass(slots=True)\nclass C:\n time: time\ndef f(x: int): return C(x).time",
        "type A = Decimal\ndef g[T: Decimal](x: T) -> A: return x\ndef f(x: int): return g(x)",
    ],
)
def test_hints_that_are_not_used_need_not_resolve(script, call, source):
    assert call(script(source), 2) == 2


@pytest.mark.parametrize("first", ["", "from __future__ import annotations"])
@pytest.mark.parametrize("schema", [None, {"properties": {"price": {}}}])
@pytest.mark.parametrize(
    "hint",
    [
        "Decimal",
        "list[Decimal] | None",
        "Annotated[int, pydantic.Field(gt=Decimal)]",
        "Box",
        "Row",
        "Alias",
    ],
)
def test_a_parameter_whose_hint_does_not_resolve_is_named(script, hint, schema, first):
    source = f"""
        @dataclass
        class Box: v: Decimal
        class Row(TypedDict): v: Decimal
        type Alias = list[Decimal]
        def f(x: int = 0, price: {hint} = None): ...
    """
    with pytest.raises(ToolError, match=r"hint of 'price' cannot be resolved.*'Decimal'"):
        define(script(source, schema, first))


@pytest.mark.parametrize(
    ("source", "x"),
    [
        ("type A = Literal['a', 'b']\ndef f(x: A): return {'a': 2020}[x]", "a"),
        ("type A[T] = list[T]\ndef f(x: A[date]): return x[0].year", [DAY]),
        ("type A[T = date] = list[T]\ndef f(x: A): return x[0].year", [DAY]),
        ("type A = date | list[A]\ndef f(x: A): return x[0][0].year", [[DAY]]),
        (
            "type A[T] = T | B[T]\ntype B[U] = list[A[U]]\ndef f(x: A[date]): return x[0].year",
            [DAY],
        ),
        ("type A = list[Node]\n@dataclass\nclass Node:\n day: date\n kids: A = ()\n" + WALK, TREE),
        (
            "T = TypeVar('T')\nA = TypeAliasType('A', list[T], type_params=(T,))\n"
            "def f(x: A[date]): return x[0].year",
            [DAY],
        ),
        ("def f[T: date](x: T) -> T: return x.year", DAY),
        ("def f[T: (date, int)](x: 'T'): return x.year", DAY),
        ("def g[*S, **P](x: tuple[*S], *y: P.args): return x\ndef f(x: int): return g(x)", 2020),
        ("@dataclass\nclass C[T]:\n v: T\ndef f(x: C[date]): return x.v.year", {"v": DAY}),
        ("class C[T](pydantic.BaseModel):\n v: T\ndef f(x: C[date]): return x.v.year", {"v": DAY}),
        ("class C[T](TypedDict):\n v: T\ndef f(x: C[date]): return x['v'].year", {"v": DAY}),
        ("class C[T: C, *S, **P]:\n v = 2020\ndef f(x: int): return C().v", 0),
    ],
)
def test_aliases_and_generics_of_a_script(script, call, source, x):
    assert call(script(source), x) == 2020


FUTURE = "from __future__ import annotations"
YEAR = "\ndef f(x: C): return x.v.year"
INNER = "\n@dataclass\nclass D:\n day: 'date'\n"
QUOTED = {
    "dataclass": ("@dataclass\nclass C:\n v: 'date'" + YEAR, {"v": DAY}),
    "named tuple": ("class C(NamedTuple):\n v: 'date'" + YEAR, [DAY]),
    "typed dict": (
        "class C(TypedDict):\n v: list['D']" + INNER + "def f(x: C): return x['v'][0].day.year",
        {"v": [{"day": DAY}]},
    ),
    "typing_extensions": (
        "import typing_extensions\nclass C(typing_extensions.TypedDict):\n v: 'date'\n"
        "def f(x: C): return x['v'].year",
        {"v": DAY},
    ),
    "final": ("@dataclass\nclass C:\n v: 'Final[date]'" + YEAR, {"v": DAY}),
    "model that the body uses": (
        "class C(pydantic.BaseModel):\n v: 'D'"
        + INNER
        + "def f(x: dict): return C(v=x).v.day.year",
        {"day": DAY},
    ),
    "model among locals": (
        "def make(private, lock):\n class C(pydantic.BaseModel):\n  v: 'date'\n"
        " def f(x: str): return C(v=x).v.year\n return f\nf = make(PRIVATE, LOCK)",
        DAY,
    ),
    "base": ("@dataclass\nclass B:\n v: 'date'\n@dataclass\nclass C(B): ..." + YEAR, {"v": DAY}),
    "generic": (
        "@dataclass\nclass C[T]:\n v: 'T'\ndef f(x: C[date]): return x.v.year",
        {"v": DAY},
    ),
    "alias": (
        "type A = list['D']" + INNER + "def f(x: A): return x[0].day.year",
        [{"day": DAY}],
    ),
    "parameter": (INNER + "def f(x: list['D']): return x[0].day.year", [{"day": DAY}]),
    "new type": ("N = NewType('N', date)\n@dataclass\nclass C:\n v: 'N'" + YEAR, {"v": DAY}),
    "pydantic dataclass": (
        "@pydantic.dataclasses.dataclass\nclass C:\n v: 'D'"
        + INNER
        + "def f(x: C): return x.v.day.year",
        {"v": {"day": DAY}},
    ),
    "note": (
        "class Limits:\n most, lock, private = 5, LOCK, PRIVATE\n@dataclass\nclass C:\n v: 'date'\n"
        " n: 'Annotated[int, pydantic.Field(le=Limits.most)]' = 0" + YEAR,
        {"v": DAY},
    ),
    "fields that are not filled": (
        "class Store:\n lock, private = LOCK, PRIVATE\n@dataclass\nclass C:\n v: 'date'\n"
        " shared: 'ClassVar[Store]'\n"
        " own: 'Store' = dataclasses.field(init=False)" + YEAR,
        {"v": DAY},
    ),
}
UNRELATED = "LOCK, PRIVATE = threading.Lock(), ['the canary']\n"
STORE = "class Store:\n def get(self): return LOCK, PRIVATE\n"


def packed(tool, withheld=None):
    return Packer((), {}, withheld or {}, {}, {}).pack("f", define(tool).entry).data


@pytest.mark.parametrize(
    ("source", "x", "first"),
    [
        *(pytest.param(*case, "", id=name) for name, case in QUOTED.items()),
        *(
            pytest.param(*case, FUTURE, id=f"future {name}")
            for name, case in (HOLDERS | QUOTED).items()
            # Text cannot name a function's locals, and dataclasses miss a ClassVar quoted twice.
            if name not in ("closure", "fields that are not filled")
        ),
    ],
)
def test_hints_that_are_text(script, call, source, x, first):
    tool = script(UNRELATED + source, first=first)
    assert b"canary" not in packed(tool)
    assert call(tool, x) == 2020


@pytest.mark.parametrize("first", ["", FUTURE])
@pytest.mark.parametrize(
    "source",
    [
        "class C:\n store: Store",
        "class C:\n store: list[Store] | None\nC.__annotations__",
        "class C:\n store: Annotated[int, PRIVATE]",
        "class C(TypedDict):\n store: Store",
        "class C(TypedDict):\n store: 'Store'",
        "class C(pydantic.BaseModel):\n _store: Store\n shared: ClassVar[Store]",
        "@dataclass\nclass C:\n store: 'Store' = None",
    ],
)
def test_a_class_that_only_an_unused_hint_names_stays_behind(script, call, source, first):
    source = STORE + source + "\ndef f(x: int): return [C(), x][1]"
    assert b"canary" not in packed(script("LOCK, PRIVATE = 0, ['canary']\n" + source, first=first))
    assert call(script(UNRELATED + source, first=first), 2) == 2


def test_a_tool_can_validate_with_the_classes_of_its_script(script, call):
    source = """
        class Row(TypedDict): day: date
        class Page(TypedDict): rows: list[Row]
        @dataclass
        class Book: page: Page
        def f(x: dict):
            return pydantic.TypeAdapter(Book).validate_python(x).page["rows"][0]["day"].year
    """
    assert call(script(source), {"page": {"rows": [{"day": DAY}]}}) == 2020


@pytest.mark.parametrize("is_known", [False, True])
def test_a_field_brings_no_secret_along(script, is_known):
    secret = "kq83hd71mz90xv45"
    source = f"""
        API_TOKEN = {secret!r}
        @dataclass
        class Inner:
            def sign(self): return API_TOKEN
        @dataclass
        class Outer: inner: "Inner"
        def f(x: Outer): ...
    """
    with pytest.raises(ToolError, match="API_TOKEN"):
        packed(script(source), {"API_TOKEN": secret} if is_known else {})


POOLS = """
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor
    def square(x): return x * x
    @functools.cache
    def cached(x): return x * x
    class Work:
        def run(self, x):
            with multiprocessing.Pool(2) as pool: return pool.map(square, [x])
    def f(x: int): return Work().run(x)
    def g(x: int): return Work().run(x + 1)
    def h(x: int):
        with ProcessPoolExecutor(2) as pool: return [*pool.map(cached, [x])]
"""


def test_pools_find_the_functions_of_a_script(script, make_executor):
    script(POOLS)
    tools = [Tool(getattr(sys.modules["__main__"], name), description="A tool.") for name in "fgh"]
    rule = "{default: allow, limits: {processes: 8}}"
    run = make_executor(f"tools: {{f: {rule}, g: {rule}, h: {rule}}}", *tools).start()
    results = [run.call(name, {"x": 3}) for name in "fgh"]
    assert [result.value for result in results] == [[9], [16], [9]], results


@pytest.mark.parametrize(
    "source",
    [
        "@dataclass\nclass C: v: int",
        "class C(NamedTuple): v: int",
        "class C(pydantic.BaseModel): v: int",
        "class Outer:\n @dataclass\n class Inner: v: int\nC = Outer.Inner",
    ],
)
def test_a_tool_can_pickle_the_objects_of_its_script(script, call, source):
    source += "\nimport pickle\ndef f(x: int): return pickle.loads(pickle.dumps(C(v=x))).v"
    assert call(script(UNRELATED + source), 2) == 2
