import textwrap

import pytest

from sandbox.errors import PolicyError
from sandbox.models import Quorum, Verdict
from sandbox.policy import load_policy

BASE = """\
    version: 1
    workdir: data
    import: [tools.py]
    limits: {timeout: 5s, memory: 100MB}
    files: {read: [a, b], hide: [.env]}
    tools:
      other: ask
      t:
        default: ask
        network: [a.test]
        budget: {calls: 2}
        rules:
          - deny: 'args.n > 10'
"""


@pytest.fixture(autouse=True)
def base(tmp_path):
    path = tmp_path / "shared/base.yaml"
    path.parent.mkdir()
    path.write_text(textwrap.dedent(BASE))
    return path


def test_values_are_replaced_and_restrictions_are_kept(write_policy, base):
    path = write_policy("""
        extends: shared/base.yaml
        limits: {timeout: 9s}
        files: {read: [a], hide: [keys]}
        tools:
          other: {rules: [{allow: 'args.n == 1'}]}
          t: {network: [b.test], budget: {calls: 50}}
    """)
    policy = load_policy(path)
    tool = policy.tools["t"]
    assert tool.limits == {"timeout": 9, "memory": 100e6}
    assert (policy.files.read, policy.files.hide) == (("a",), (".env", "keys"))
    assert [d.host for d in tool.network] == ["b.test"]
    assert [budget.maximum for budget in tool.budgets] == [2]
    assert policy.tools["other"].default is Verdict.ASK
    assert policy.workdir == base.with_name("data")
    assert policy.sources == (path, base)


def test_a_rule_of_the_base_cannot_be_taken_away(decider):
    decide = decider("extends: shared/base.yaml\ntools: {t: {default: allow, rules: []}}")
    assert decide(n=1).verdict is Verdict.ALLOW
    assert decide(n=11).why == ("The rule on line 13 of base.yaml says deny: args.n > 10",)


def test_an_error_names_the_file_and_line_where_it_stands(write_policy, base):
    own = "extends: shared/base.yaml\ntools:\n  t:\n    rules:\n      - ask: 'args.n >'"
    with pytest.raises(PolicyError, match=r"policy\.yaml:6: `args.n >`"):
        load_policy(write_policy(own))
    base.write_text(base.read_text().replace("100MB", "lots"))
    with pytest.raises(PolicyError, match=r"base\.yaml:4: 'lots'"):
        load_policy(write_policy("extends: shared/base.yaml\nlimits: {timeout: 1s}"))


@pytest.mark.parametrize(("name", "problem"), [("policy.yaml", "loop"), ("none.yaml", "no file")])
def test_a_base_that_cannot_be_used(write_policy, name, problem):
    with pytest.raises(PolicyError, match=rf"policy\.yaml:2: .*{problem}"):
        load_policy(write_policy(f"extends: {name}"))


def test_a_change_to_the_base_changes_the_digest(write_policy, base):
    path = write_policy("extends: shared/base.yaml")
    before = load_policy(path).digest
    base.write_text(base.read_text().replace("> 10", "> 99"))
    assert load_policy(path).digest != before


def test_a_rule_names_who_must_approve_and_denies_if_the_requester_is_unknown(decider):
    rule = "{ask: true, approvers: {count: 2, group: finance, except: context.user}}"
    decide = decider(f"tools: {{t: {{default: allow, rules: [{rule}]}}}}")
    decision = decide({"user": "ann"})
    assert (decision.quorums, decision.always_ask) == ((Quorum(2, "finance", ("ann",)),), True)
    assert decide({}).verdict is decide({"user": None}).verdict is Verdict.DENY
