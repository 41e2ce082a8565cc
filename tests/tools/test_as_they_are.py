"""Modules, packages, signatures and other frameworks' tools, written with no thought of us."""

import datetime as dt
from decimal import Decimal
from typing import Annotated, NotRequired, TypedDict
from zoneinfo import ZoneInfo

import pytest
from pydantic import AwareDatetime, Field, NaiveDatetime, StringConstraints

from sandbox.errors import PolicyError, ToolError

SHOP = {
    "shop/__init__.py": "from .orders import find_order, desk\nfrom os import system",
    "shop/prices.py": "TEA = 3",
    "shop/orders.py": """
        from importlib.resources import files
        from pathlib import Path
        from sandbox import tool
        from .prices import TEA
        def find_order():
            return TEA
        class Desk:
            @tool
            def greet(self):
                return (files("shop") / "mail/password_reset.html").read_text()
            def read(self, path):
                return (Path(__file__).parent / path).read_text()
            def __call__(self):
                "Lists the templates."
                return [path.name for path in Path(__file__).parent.glob("mail/*.html")]
        class Proxy:
            __call__ = __getattr__ = lambda *_: 1 / 0
        desk, request = Desk(), Proxy()
        TOOLS = [desk.read]
    """,
    "shop/mail/password_reset.html": "Hello",
}


@pytest.mark.parametrize(
    ("entry", "folder"),
    [("shop", ""), ("shop.orders", ""), ("shop/orders.py", ""), ("shop", "src/"), ("a/shop", "a/")],
)
def test_import_takes_modules_and_packages(make_executor, project, entry, folder):
    project({folder + name: text for name, text in SHOP.items()})
    policy = f"import: [{entry}]\ntools: {{find_order: allow, greet: allow, desk: allow}}"
    executor = make_executor(policy)
    values = [executor.start().call(name, {}).value for name in ("find_order", "greet", "desk")]
    assert values == [3, "Hello", ["password_reset.html"]]
    assert executor.schemas()[2]["function"]["description"] == "Lists the templates."


def test_what_a_module_imports_from_a_library_is_no_tool(make_executor, project):
    project(SHOP)
    with pytest.raises(PolicyError, match="No tool is named 'system'"):
        make_executor("import: [shop]\ntools: {system: allow}")
    with pytest.raises(PolicyError, match=r"No module named 'shop\.order'"):
        make_executor("import: [shop.order]\ntools: {find_order: allow}")


def test_a_packages_data_is_readable_but_for_keys(make_executor, project, tmp_path, monkeypatch):
    monkeypatch.setenv("PAY_API_KEY", "canary-0123456789")
    closed = [
        *(".env", "prod.env", "tls.pem", "client_secret.json", "secrets/db.txt", "hidden.csv"),
        *("../beside.txt", "../other/table.csv"),
    ]
    project(SHOP | {f"shop/{name}": "canary" for name in ["rates.json", *closed]})
    project({"shop/config.yaml": "key: canary-0123456789", "other/__init__.py": ""})
    (tmp_path / "shop/link.txt").symlink_to(tmp_path / "beside.txt")
    policy = "import: [shop.orders, other]\nfiles: {hide: [shop/hidden.csv]}\ntools: {read: allow}"
    executor = make_executor(policy)
    assert executor.start().call("read", {"path": "rates.json"}).value == "canary"
    for name in [*closed, "config.yaml", "link.txt"]:
        assert "PermissionError" in executor.start().call("read", {"path": name}).content, name


def test_tools_of_one_module_share_a_template_unless_they_differ(make_executor):
    def parent_of(private=None):
        def parent():
            return [__import__("os").getppid(), bool(private)]

        return parent

    from sandbox import Tool

    tools = [
        Tool(parent_of(held), name=name)
        for name, held in zip("abcd", [1, 2, "text", 3], strict=True)
    ]
    policy = "tools: {a: allow, b: allow, c: allow, d: {default: allow, env: {A: b}}}"
    run = make_executor(policy, *tools).start()
    a, b, c, d = (run.call(name, {}).value[0] for name in "abcd")
    assert a == b
    assert len({a, c, d}) == 3


class Line(TypedDict):
    item: Annotated[str, "What to order."]
    due: NotRequired[dt.date]
    parts: NotRequired[list[Line]]


def order(
    line: Line | None,
    count: Annotated[int, "How many.", Field(gt=0)] = 1,
    /,
    *,
    sender: Annotated[str, Field(alias="from"), StringConstraints(to_lower=True)],
    tags: Annotated[list[str], Field(default_factory=list)],
    price: Decimal = Decimal("1.10"),
):
    return repr([line, count, sender, tags, price])


def test_ordinary_signatures(make_executor):
    executor = make_executor("tools: {order: allow}", order)
    schema = executor.schemas()[0]["function"]["parameters"]
    assert schema["properties"]["count"]["description"] == "How many."
    assert schema["$defs"]["Line"]["properties"]["item"]["description"] == "What to order."
    run, part = executor.start(), {"item": "tea", "due": "2030-01-31"}
    result = run.call("order", {"line": {"item": "set", "parts": [part]}, "from": "Ann"})
    line = {"item": "set", "parts": [{"item": "tea", "due": dt.date(2030, 1, 31)}]}
    assert result.value == repr([line, 1, "ann", [], Decimal("1.10")])
    assert run.call("order", {"line": None, "from": "", "count": 0}).status == "invalid"


def test_every_date_and_time_type(make_executor):
    def when(
        moment: dt.datetime | None = None,
        aware: AwareDatetime | None = None,
        naive: NaiveDatetime | None = None,
        time: dt.time | None = None,
        span: dt.timedelta | None = None,
        zone: ZoneInfo | None = None,
    ):
        return str(moment or aware or naive or time or span or zone.key)

    run = make_executor(
        "tools: {when: {default: allow, runs_in: host, effects: false}}", when
    ).start()
    for name, sent, seen in [
        ("moment", "2030-01-31 09:30", "2030-01-31 09:30:00"),
        ("moment", "2030-01-31", "2030-01-31 00:00:00"),
        ("aware", "2030-01-31T09:30Z", "2030-01-31 09:30:00+00:00"),
        ("naive", "2030-01-31T09:30:00", "2030-01-31 09:30:00"),
        ("time", "09:30", "09:30:00"),
        ("span", "P1DT1.5S", "1 day, 0:00:01.500000"),
        ("zone", "Europe/Oslo", "Europe/Oslo"),
    ]:
        assert run.call("when", {name: sent}).value == seen
    for sent in ("tomorrow", "20300131", "2030-02-31T00:00"):
        assert run.call("when", {"moment": sent}).status == "invalid"


FRAMEWORKS = {
    "langchain": """
        from langchain_core.tools import BaseTool, tool
        @tool("add")
        def adding(a: int, b: int = 2) -> int:
            "Adds."
            with LOCK:
                return a + b
        @tool
        async def fail() -> str:
            "Fails."
            raise ValueError("no stock")
        class Query(BaseModel):
            place: Place
        class Where(BaseTool):
            args_schema: type[BaseModel] = Query
            name: str = "where"
            description: str = "Says where."
            def _run(self, place: Place):
                return place.city
        where = Where()
    """,
    "agents": """
        from agents import FunctionTool, RunContextWrapper, function_tool
        @function_tool(name_override="add")
        def adding(a: int, b: int = 2) -> int:
            "Adds."
            with LOCK:
                return a + b
        async def refuse(ctx, arguments):
            raise ValueError("no stock")
        fail = FunctionTool("fail", "Fails.", {"type": "object", "properties": {}}, refuse)
        @function_tool
        def where(ctx: RunContextWrapper[Place], place: Place):
            return ctx.context.city == "Rome" and place.city
    """,
    "pydantic_ai": """
        from pydantic_ai import RunContext, Tool
        def adding(a: int, b: int = 2) -> int:
            "Adds."
            with LOCK:
                return a + b
        @Tool
        async def fail() -> str:
            raise ValueError("no stock")
        class Query(BaseModel):
            place: Place
        def where(ctx: RunContext[Place], query: Query):
            return ctx.deps.city == "Rome" and query.place.city
        TOOLS = [Tool(adding, name="add"), Tool(where)]
    """,
}
COMMON = """
        import threading
        from pydantic import BaseModel
        LOCK = threading.Lock()
        class Place(BaseModel):
            city: str
"""


@pytest.mark.slow
@pytest.mark.parametrize("place", ["module", "script"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_frameworks_tools_keep_their_names_and_schemas(
    make_executor, project, tmp_path, framework, place
):
    project({"theirs.py": COMMON + FRAMEWORKS[framework]})
    policy = "tools: {add: allow, fail: allow, where: allow}"
    if place == "module":
        executor = make_executor(f"import: [theirs]\n{policy}")
    else:
        scope = {"__name__": "__main__"}
        exec(
            (tmp_path / "theirs.py")
            .read_text()
            .replace("threading.Lock()", "memoryview(b'')")
            .replace("with LOCK", "if True"),
            scope,
        )
        tools = [scope["fail"], *scope.get("TOOLS", [scope["adding"], scope["where"]])]
        executor = make_executor(policy, *tools)
    assert executor.schemas()[0]["function"]["description"] == "Adds."
    run = executor.start(context={"city": "Rome"})
    assert run.call("add", {"a": 1}).content == "3"
    assert run.call("add", {"a": "x"}).status == "invalid"
    assert run.call("where", {"place": {"city": "Oslo"}}).content == "Oslo"
    failed = run.call("fail", {})
    assert (failed.status, failed.content) == ("error", "ValueError: no stock")


@pytest.mark.slow
def test_a_frameworks_own_approval_is_not_dropped_in_silence(make_executor):
    from pydantic_ai import Tool

    with pytest.raises(ToolError, match="requires_approval would not be applied"):
        make_executor("tools: {pay: allow}", Tool(lambda: 1, name="pay", requires_approval=True))


@pytest.mark.slow
def test_a_change_to_the_context_is_not_lost_in_silence(make_executor):
    from pydantic_ai import RunContext

    async def choose(ctx: RunContext[dict], seat: str):
        ctx.deps["seat"] = seat

    policy = "tools: {choose: {default: allow, runs_in: host}}"
    run = make_executor(policy, choose).start(context={"seat": "1A"})
    assert run.call("choose", {"seat": "1A"}).status == "ok"
    run = make_executor(policy, choose).start(context={"seat": "1A"})
    assert "was not kept" in run.call("choose", {"seat": "2B"}).content
