"""The ways of making a tool, each run in a real worker."""

import dataclasses
import datetime
import enum
import json
import subprocess
import sys
import textwrap
import threading
from typing import Literal

import pytest
from pydantic import BaseModel

from sandbox import CallInfo, Tool, tool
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
    assert [peek.partition(":")[0] for peek in peeks] == ["FileNotFoundError"] + [
        "PermissionError"
    ] * 3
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
