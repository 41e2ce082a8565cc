import pytest

from sandbox.policy import load_policy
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
