"""The ways of making a tool, each run in a real worker."""

import asyncio
import dataclasses
import datetime
import enum
import importlib
import json
import subprocess
import sys
import textwrap
import threading
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from sandbox import CallInfo, Executor, Tool, tool
from sandbox.errors import PolicyError, ToolError

EVERY_MODE = pytest.mark.parametrize("mode", ["kernel", "process", "host"])


@pytest.fixture
def offer(make_executor):
    def make(*tools, mode="kernel", context=None, keys=""):
        place = "host" if mode == "host" else "worker"
        entry = f"{{default: allow, after_untrusted: allow, runs_in: {place}, {keys}}}"
        names = (getattr(each, "name", None) or each.__name__ for each in tools)
        policy = "tools:\n" + "".join(f"  {name}: {entry}\n" for name in names)
        isolation = "process" if mode == "process" else None
        return make_executor(policy, *tools, isolation=isolation).start(context=context)

    return make


def test_the_schema_comes_from_hints_and_docstring(make_executor):
    @tool
    def weather(city: str, info: CallInfo, unit: Literal["c", "f"] = "c") -> str:
        """Get the weather.

        Args:
            city: Where, such as 上海.
        """

    [schema] = make_executor("tools: {weather: allow}", weather).schemas()
    assert schema["function"] == {
        "name": "weather",
        "description": "Get the weather.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where, such as 上海."},
                "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
            },
            "required": ["city"],
            "additionalProperties": False,
        },
    }


@EVERY_MODE
def test_plain_async_and_failing_closures(offer, mode):
    factor = 3

    def scale(n: int):
        print("{not the result}")
        return n * factor

    async def later(n: int, info: CallInfo):
        return [n, info.id, info.context["user"]]

    def fail():
        raise KeyError("上海")

    run = offer(scale, later, fail, mode=mode, context={"user": "u1"})
    assert run.call("scale", {"n": 2}).value == 6
    result = run.call("later", {"n": 1})
    assert result.value == [1, result.id, "u1"]
    assert run.call("later", {"n": 1, "info": {}}).status == "invalid"
    failed = run.call("fail", {})
    assert (failed.status, failed.content) == ("error", "KeyError: '上海'")


@EVERY_MODE
def test_rich_types_go_in_and_come_out(offer, mode):
    class Size(enum.Enum):
        SMALL = "s"

    class Item(BaseModel):
        size: Size
        count: int = 1

    @dataclasses.dataclass
    class Order:
        due: datetime.date
        items: list[Item]

    def order(items: list[Item], day: datetime.date):
        return Order(day + datetime.timedelta(items[0].count), items)

    result = offer(order, mode=mode).call("order", {"items": [{"size": "s"}], "day": "2030-01-31"})
    assert result.value == {"due": "2030-02-01", "items": [{"size": "s", "count": 1}]}


def test_odd_results_become_clean_json_or_an_error(offer):
    def give(kind: str):
        return {"nan": [float("nan")], "text": "a\0\ud800", "object": object()}[kind]

    run = offer(give)
    assert run.call("give", {"kind": "nan"}).content == "[null]"
    assert run.call("give", {"kind": "text"}).value == "a\ufffd?"
    assert "no JSON form" in run.call("give", {"kind": "object"}).content


DEFINITIONS = [
    {
        "type": "function",
        "function": {
            "name": "greet",
            "parameters": {
                "type": "object",
                "properties": {"who": {"type": "string"}, "word": {"type": "string"}},
                "required": ["who"],
            },
        },
    }
]


def test_from_openai_with_functions_or_a_dispatcher(offer):
    def from_text(name, arguments: str):
        return f"{name} {json.loads(arguments)['who']}"

    for functions, expected in [
        ({"greet": lambda who, word="hi": f"{word} {who}"}, "hi you"),
        (lambda name, arguments: f"{name} {arguments['who']}", "greet you"),
        (lambda name, **arguments: f"{name} {arguments['who']}", "greet you"),
        (from_text, "greet you"),
    ]:
        run = offer(*Tool.from_openai(DEFINITIONS, functions))
        assert run.call("greet", {"who": "you"}).value == expected


def test_leaving_an_argument_out_dodges_no_rule(offer):
    [greet] = Tool.from_openai(DEFINITIONS, {"greet": lambda who, word="rude": word})
    run = offer(greet, keys="""rules: [{deny: 'has(args.word) && args.word == "rude"'}]""")
    assert run.call("greet", {"who": "you"}).status == "denied"
    assert run.call("greet", {"who": "you", "word": "hi"}).value == "hi"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"city": {"type": "strng"}}}, "not valid at properties.city.type"),
        ({"properties": {"city": {"pattern": "("}}}, "not valid"),
        ({"type": "array"}, "object"),
        ({"properties": {"ctiy": {}}}, "does not take. Did you mean 'city'"),
        ({"properties": {}}, "needs 'city'"),
        ({"properties": {"city": {}}}, "list it as required"),
        ({"properties": {"city": {"type": "integer"}}, "required": ["city"]}, "but str"),
        ({"properties": {"city": {}, "days": {"default": 2}}, "required": ["city"]}, "defaults"),
    ],
)
def test_a_bad_schema_fails_at_start_up_by_name(offer, schema, message):
    def weather(city: str, days=1): ...

    with pytest.raises(ToolError, match=f"'weather'.*{message}"):
        offer(Tool(weather, schema=schema))


def test_an_unknown_tool_is_reported_with_its_line(make_executor):
    with pytest.raises(PolicyError, match=r"policy.yaml:4: .*Did you mean 'read_file'"):
        make_executor("tools:\n  calculator: allow\n  readfile: allow")


def test_your_tool_wins_over_a_built_in_one(offer):
    assert offer(Tool(lambda: "mine", name="calculator")).call("calculator", {}).value == "mine"


def test_what_cannot_travel_is_named(offer):
    lock = threading.Lock()

    def helper():
        return lock.locked()

    with pytest.raises(ToolError, match=r"uses 'lock'.*runs_in: host"):
        offer(Tool(lambda: helper(), name="check"))


def test_a_secret_does_not_travel_unless_it_is_listed(offer, monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", "canary-0123456789")
    settings = {"auth": ["Bearer canary-0123456789"]}
    reveal = Tool(lambda: settings, name="reveal")
    with pytest.raises(ToolError, match=r"'settings'.*SERVICE_API_KEY") as refusal:
        offer(reveal)
    assert "canary" not in str(refusal.value)
    result = offer(reveal, keys="secrets: [SERVICE_API_KEY]").call("reveal", {})
    assert result.value == {"auth": ["Bearer [secret SERVICE_API_KEY]"]}

    api_key = "written-in-the-script"
    with pytest.raises(ToolError, match=r"'api_key'.*looks like a secret"):
        offer(Tool(lambda: api_key, name="reveal"))


PROJECT = {
    ".env": "OPENAI_API_KEY=canary-0123456789",
    "notes.txt": "canary",
    "helper.py": """
        import random
        from dotenv import load_dotenv
        load_dotenv()
        generator = random.Random()
        def double(n):
            return n * 2
    """,
    "package/__init__.py": "",
    "package/late.py": "from .more import WORD",
    "package/more.py": "WORD = 'late'",
    "tools.py": """
        import helper
        from sandbox import tool
        source = open(__file__)
        @tool
        def from_module():
            from package.late import WORD
            return [helper.double(2), WORD, len(source.read()) > 0, helper.generator.random()]
    """,
    "policy.yaml": """
        version: 1
        import: [tools.py]
        tools: {from_module: allow, from_script: allow, peek: allow}
    """,
    "script.py": """
        import json, os, numpy, helper
        from sandbox import Executor, tool
        with open("top-level-runs", "a") as count:
            count.write("once")
        HERE = os.getcwd()
        @tool
        def from_script(n: int):
            return helper.double(numpy.arange(n))
        @tool
        def peek(name: str):
            return os.environ.get(name) or open(os.path.join(HERE, name)).read()
        with Executor("policy.yaml", tools=[from_script, peek]) as executor:
            run = executor.start()
            peeks = [run.call("peek", {"name": n}).content
                     for n in ("OPENAI_API_KEY", ".env", "notes.txt", "script.py")]
            print(json.dumps([run.call("from_script", {"n": 3}).value, peeks,
                              *(run.call("from_module", {}).value for _ in range(2))]))
    """,
}


def test_a_project_with_a_script_modules_and_an_env_file(tmp_path):
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path)
    from_script, peeks, first, second = json.loads(printed)
    assert from_script == [0, 2, 4]
    assert [peek.partition(":")[0] for peek in peeks] == ["NotGranted"] + ["PermissionError"] * 3
    assert first[:3] == second[:3] == [4, "late", True]
    assert first[3] != second[3]
    assert (tmp_path / "top-level-runs").read_text() == "once"


def test_an_import_that_the_wall_stops_is_an_error_with_its_cause(make_executor, tmp_path):
    (tmp_path / "data.txt").write_text("data")
    source = f"with open({str(tmp_path / 'data.txt')!r}) as file:\n    DATA = file.read()\n"
    source += "def show():\n    return DATA"
    (tmp_path / "tools.py").write_text(source)
    result = make_executor("import: [tools.py]\ntools: {show: allow}").start().call("show", {})
    assert result.status == "error"
    assert "data.txt" in result.content
    granted = "import: [tools.py]\ntools: {show: {default: allow, files: {read: [data.txt]}}}"
    assert make_executor(granted).start().call("show", {}).value == "data"


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("OPENAI_KEY = 'sk-0123456789'\nf = lambda: OPENAI_KEY", "OPENAI_KEY"),
        ("CONFIG = {'auth': {'api_key': 'a/b-written'}}\nf = lambda: CONFIG", "api_key"),
        ("DB = 'postgres://user:word@db.test/shop'\nf = lambda: DB", "DB"),
        (
            "EOS_TOKEN, SORT_KEY = '<|endoftext|>', 'created_at'\nf = lambda: EOS_TOKEN + SORT_KEY",
            None,
        ),
    ],
)
def test_secrets_written_in_a_notebook_are_recognised(offer, source, name):
    cell = {"__name__": "__main__"}
    exec(source, cell)
    if name is None:
        assert offer(Tool(cell["f"], name="f")).call("f", {}).status == "ok"
        return
    with pytest.raises(ToolError, match=f"'{name}'.*looks like a secret"):
        offer(Tool(cell["f"], name="f"))


def test_a_notebooks_dataclasses_caches_and_methods(offer):
    cell = {"__name__": "__main__"}
    source = """
        import dataclasses, functools
        from sandbox import tool
        @dataclasses.dataclass
        class Range:
            end: int
            skip: list[int] = dataclasses.field(default_factory=list)
        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)
        class Maths:
            scale = 2
            @tool
            def series(self, span: Range) -> "NotImportedHere":
                return {n: self.scale * fib(n) for n in range(span.end)}.values()
    """
    exec(textwrap.dedent(source), cell)
    assert offer(cell["Maths"]().series).call("series", {"span": {"end": 4}}).value == [0, 2, 2, 4]


def test_validators_field_defaults_and_bound_arguments_hold(offer):
    def refuse_root(name):
        if name == "root":
            raise ValueError("not root")
        return name

    def find(
        user: Annotated[str, AfterValidator(refuse_root)],
        tenant: str,
        tags: list[str] = Field(default_factory=list),  # noqa: B008
    ):
        return {datetime.date(2030, 1, 31): [user, tenant, tags]}

    run = offer(Tool(partial(find, tenant="ours")))
    assert run.call("find", {"user": "u"}).value == {"2030-01-31": ["u", "ours", []]}
    assert "not root" in run.call("find", {"user": "root"}).content
    assert run.call("find", {"user": "u", "tenant": "theirs"}).status == "invalid"


def test_a_module_is_as_the_host_has_it(offer, tmp_path):
    path = tmp_path / "configured_prices.py"
    path.write_text(
        "import sys\nsys.stdout.reconfigure()\nRATE = 1\ndef price(n: int):\n    return n * RATE"
    )
    sys.path.append(str(tmp_path))
    module = importlib.import_module(path.stem)
    module.RATE = 100
    run = offer(module.price)
    path.write_text("def price(n):\n    return 'edited since'")
    assert run.call("price", {"n": 2}).value == 200


def test_a_write_with_no_grant_fails_and_is_not_lost_in_silence(offer):
    def save():
        with open("notes.txt", "a") as notes:
            notes.write("A note.")

    result = offer(save).call("save", {})
    assert result.status == "error"
    assert "`files`" in result.content


@EVERY_MODE
def test_a_cancelled_task_inside_a_tool_is_its_error(offer, mode):
    async def give_up():
        raise asyncio.CancelledError

    assert offer(give_up, mode=mode).call("give_up", {}).status == "error"


def test_a_host_tool_cannot_change_the_runs_context(offer):
    def meddle(info: CallInfo):
        info.context["roles"].append("admin")

    run = offer(meddle, mode="host", context={"roles": []})
    assert run.call("meddle", {}).status == "ok"
    assert run.context == {"roles": []}


def test_a_misspelled_function_of_an_imported_file_gets_a_hint(make_executor, tmp_path):
    (tmp_path / "shop.py").write_text("def refund(amount: int): ...")
    with pytest.raises(PolicyError, match="Did you mean 'refund'"):
        make_executor("import: [shop.py]\ntools: {refnd: allow}")


@EVERY_MODE
def test_generators_and_awaitables_are_run_to_their_end(offer, mode):
    async def count(limit: int):
        for n in range(limit):
            yield n

    async def hand_on():
        return asyncio.sleep(0, count(1))

    def plainly():
        yield "a"

    run = offer(count, hand_on, plainly, mode=mode)
    assert run.call("count", {"limit": 2}).value == [0, 1]
    assert run.call("hand_on", {}).value == [0]
    assert run.call("plainly", {}).value == ["a"]


@pytest.mark.parametrize("place", ["worker", "host"])
def test_two_policies_each_run_their_own_helpers(tmp_path, place):
    source = "import twin_helpers\nfrom twins import inner\n"
    source += "def who():\n    return [twin_helpers.NAME, inner.NAME]\n"
    source += "def late():\n    import twin_late\n    return twin_late.NAME"
    with ExitStack() as stack:
        runs = {}
        for name in ("first", "second", "first"):
            folder = tmp_path / name
            (folder / "twins").mkdir(parents=True, exist_ok=True)
            for module in ("twin_helpers.py", "twin_late.py", "twins/inner.py"):
                (folder / module).write_text(f"NAME = {name!r}")
            (folder / "tools.py").write_text(source)
            policy = "version: 1\nimport: [tools.py]\ntools:\n"
            policy += f"  who: {{default: allow, runs_in: {place}}}\n  late: "
            (folder / "policy.yaml").write_text(policy + "allow")
            runs[name] = stack.enter_context(Executor(folder / "policy.yaml")).start()
        for name, run in runs.items():
            assert run.call("who", {}).value == [name, name]
            assert run.call("late", {}).value == name
    (tmp_path / "second/policy.yaml").write_text(policy + "{default: allow, runs_in: host}")
    with pytest.raises(PolicyError, match="imports twin_late when it is called"):
        Executor(tmp_path / "second/policy.yaml")
