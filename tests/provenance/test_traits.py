import pytest

from sandbox.grants import Grants
from sandbox.policy import Judge, ToolFacts, load_policy
from sandbox.registry import Registry


def own():
    return ""


@pytest.fixture
def traits(write_policy, tmp_path):
    def derive(tools, isolation=None):
        path = write_policy(f"workdir: workspace\ntools:\n  {tools}")
        for name in ("a", "a/b", "c"):
            (tmp_path / "workspace" / name).mkdir(exist_ok=True)
        registry = Registry(load_policy(path), [own], isolation=isolation, dry=True)
        registry.close()
        found = registry.judge.traits["t"]
        return found.effects, found.labels["returns"]

    return derive


@pytest.mark.parametrize(
    ("entry", "confined", "not_confined"),
    [
        ("use: own", (False, "neutral"), (True, "untrusted")),
        ("use: own, files: {read: [a]}", (False, "untrusted"), (True, "untrusted")),
        ("use: own, files: {write: [a]}", (True, "untrusted"), (True, "untrusted")),
        ("use: own, network: [a.test]", (True, "untrusted"), (True, "untrusted")),
        ("use: own, network: [a.test], effects: false", (False, "untrusted"), (False, "untrusted")),
        ("use: own, runs_in: host", (True, "untrusted"), (True, "untrusted")),
        ("use: run_python", (False, "neutral"), (True, "untrusted")),
        ("use: calculator", (False, "neutral"), (False, "neutral")),
        ("use: read_file, files: {write: [a]}", (False, "untrusted"), (False, "untrusted")),
    ],
)
def test_only_enforced_grants_show_what_a_tool_can_do(traits, entry, confined, not_confined):
    assert traits(f"t: {{{entry}}}") == confined
    assert traits(f"t: {{{entry}}}", "process") == not_confined


@pytest.mark.parametrize(
    ("other", "isolation", "expected"),
    [
        ("write_file: {files: {write: [c]}}", None, "trusted"),
        ("write_file: {files: {write: [a/b]}}", None, "untrusted"),
        ("write_file: {files: {write: [.]}}", None, "untrusted"),
        ("write_file: {files: {write: [a]}, effects: false}", None, "untrusted"),
        ("http_request: {network: [b.test]}", None, "trusted"),
        ("http_request: {network: ['*.a.test']}", None, "untrusted"),
        ("run_python: allow", None, "trusted"),
        ("run_python: allow", "process", "untrusted"),
    ],
)
def test_a_tool_that_reads_what_another_writes_is_not_trusted(traits, other, isolation, expected):
    reader = "t: {use: own, returns: trusted, files: {read: [a]}, network: [api.a.test]}"
    assert traits(f"{reader}\n  {other}", isolation)[1] == expected


@pytest.fixture
def server_judge(write_policy):
    def make(tools, shared=False):
        server = f"command: [book], shared: {shared}, tools: {{{tools}}}"
        policy = load_policy(write_policy(f"servers:\n  book: {{{server}}}"))
        facts = ToolFacts({}, "", Grants(str(policy.workdir)), "kernel")
        return Judge(policy, dict.fromkeys(policy.tools, facts))

    return make


def test_what_one_tool_of_a_server_stores_does_not_vouch_through_another(server_judge):
    find = "find: {default: allow, returns: trusted}"
    assert server_judge(f"{find}, save: allow").traits["find"].labels["returns"] != "trusted"
    beside_a_reader = server_judge(f"{find}, count: {{default: allow, effects: false}}")
    assert beside_a_reader.traits["find"].labels["returns"] == "trusted"


def test_a_servers_calls_keep_their_order_and_have_effects_when_it_is_shared(server_judge):
    tools = "save: allow, count: {default: allow, effects: false}"
    own, shared = server_judge(tools), server_judge(tools, shared=True)
    assert (own.keeps_order("save"), own.has_effects("save")) == (True, False)
    assert (shared.keeps_order("save"), shared.has_effects("save")) == (True, True)
    assert not shared.keeps_order("count")


@pytest.mark.parametrize(
    ("writes", "returns", "believed"),
    [
        ("GET /tickets/*", "trusted", True),
        ("POST /refunds", "trusted", True),
        ("POST /tickets/*/replies", "[requester]", True),
        ("POST /tickets/*/replies", "trusted", False),
        ("PUT /tickets/*", "[requester]", False),
        ("POST /tickets", "[requester]", False),
        ("'*'", "[requester]", False),
    ],
)
def test_requests_show_whether_one_tool_writes_what_another_reads(
    traits, writes, returns, believed
):
    network = "network: [{{host: a.test, requests: [{}]}}]".format
    reader = f"t: {{use: own, returns: {returns}, {network('GET /tickets/*')}}}"
    tools = f"{reader}\n  other: {{use: own, {network(writes)}}}"
    assert (traits(tools)[1] != "untrusted") is believed
    assert traits(tools, "process")[1] == "untrusted"


def test_a_server_that_reaches_nothing_returns_neutral_text_unless_it_is_shared(server_judge):
    assert server_judge("time: allow").traits["time"].labels["returns"] == "neutral"
    assert server_judge("time: allow", shared=True).traits["time"].labels["returns"] == "untrusted"
