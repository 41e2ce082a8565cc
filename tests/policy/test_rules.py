from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from sandbox.errors import PolicyError
from sandbox.models import Call, Verdict
from sandbox.policy import Judge, load_policy

ALLOW, ASK, DENY = Verdict


def with_rules(*rules, default="allow"):
    listed = "".join(f"\n      - {rule}" for rule in rules)
    return f"tools:\n  t:\n    default: {default}\n    rules:{listed}"


@pytest.mark.parametrize(
    "rules", list(permutations(["allow: args.n > 1", "ask: args.n > 2", "deny: args.n > 3"]))
)
def test_the_strictest_rule_wins_in_any_order(decider, rules):
    decide = decider(with_rules(*rules, default="ask"))
    assert [decide(n=n).verdict for n in (1, 2, 3, 4)] == [ASK, ALLOW, ASK, DENY]
    assert sorted(rule.line for rule in decide(n=4).rules) == [6, 7, 8]


def test_what_is_not_allowed_is_denied(decider):
    decide = decider("tools: {t: {}}")
    assert (decide().verdict, decide(tool="other").verdict) == (DENY, DENY)


def test_a_tool_that_is_held_back_is_denied(write_policy):
    policy = load_policy(write_policy("servers: {s: {command: [x], tools: {t: allow}}}"))
    judge = Judge(policy, {})
    assert judge.decide(Call("c", "r", "t", {}), {}, judge.memory({}, list)).verdict is DENY


@pytest.mark.parametrize("verdict", ["allow", "ask", "deny"])
@pytest.mark.parametrize(
    ("condition", "arguments"),
    [
        ("args.n > 1", {}),
        ("args.n > 1", {"n": "2"}),
        ("args.n > 1", {"n": None}),
        ("args.n > 1", {"n": 2**70}),
        ("args.n", {"n": 0}),
        ("context.role == 'admin'", {}),
        ("domain(args.to) == 'a.test'", {"to": "a@a.test, b@b.test"}),
        ("args.all(k, args[k].all(n, n == 0))", {"n": [0] * 11_000}),
        ("args.n.exists(n, n > 0)", {"n": [0] * 11_000}),
    ],
)
def test_a_condition_that_fails_denies(decider, verdict, condition, arguments):
    assert decider(with_rules(f"{verdict}: {condition}"))(**arguments).verdict is DENY


def test_the_model_gets_the_reason_and_never_the_rule(decider):
    decide = decider(with_rules("{deny: args.n > 4711, reason: Too many.}", "deny: args.n < -4711"))
    assert decide(n=5000).reason == "Too many."
    assert "4711" in decide(n=5000).why[0]
    assert "4711" not in decide(n=-5000).reason + decide(n="x").reason


def test_rules_see_the_context(decider):
    decide = decider(with_rules("deny: context.role != 'support'"))
    assert [decide({"role": role}).verdict for role in ("support", "guest")] == [ALLOW, DENY]


def test_whole_and_fractional_numbers_mix(decider):
    decide = decider(with_rules("ask: args.price * args.count + 1 > 10"))
    assert [decide(price=p, count=3).verdict for p in (2, 2.5, 3.5, 4)] == [ALLOW, ALLOW, ASK, ASK]


@pytest.mark.parametrize(
    "condition",
    [
        'has(args.cc) && args.cc == "x"',
        'args["c" + "c"] == "x"',
        "size(args) == 1",
        '("cc" in args)',
    ],
)
def test_every_way_of_naming_an_argument_sees_it(decider, condition):
    assert decider(with_rules(f"ask: {condition}"))(cc="x").verdict is ASK


def test_threads_can_share_a_judge(decider):
    decide = decider(with_rules("ask: within(args.path.lowerAscii(), 'a')"))
    with ThreadPoolExecutor(8) as pool:
        verdicts = pool.map(lambda path: decide(path=path).verdict, ["A/x", "b/x"] * 1000)
    assert list(verdicts) == [ASK, ALLOW] * 1000


def test_a_rule_can_always_ask(decider):
    decide = decider(with_rules("ask: args.n > 1", "{ask: args.n > 9, always: true}"))
    assert (decide(n=2).always_ask, decide(n=10).always_ask) == (False, True)


@pytest.mark.parametrize(
    ("condition", "small", "large"),
    [
        (
            "args.a.exists(x, size(args.b) < x)",
            {"a": [1] * 10, "b": "x" * 100_000},
            {"a": [1] * 2000, "b": "x" * 100_000},
        ),
        ("args.a.filter(x, x > 0) == []", {"a": [1] * 999}, {"a": [1] * 9000}),
        ("args.a.contains(args.b)", {"a": "x", "b": "y"}, {"a": "x" * 99_000, "b": "y"}),
        ("args.a.exists(p, !within(p, '.'))", {"a": ["a/b"] * 99}, {"a": ["a/" * 99] * 400}),
    ],
)
def test_work_that_grows_faster_than_the_arguments_is_bounded(decider, condition, small, large):
    decide = decider(with_rules(f"ask: {condition}"))
    assert decide(**small).verdict is ALLOW
    assert decide(**large).verdict is DENY
    assert "too large" in decide(**large).why[0]


def test_a_long_text_may_be_searched_for_a_value_of_the_context(decider):
    decide = decider(with_rules("ask: args.a.contains(context.word)"))
    assert decide({"word": "y"}, a="x" * 400_000).verdict is ALLOW


def test_linear_work_is_not_refused(decider):
    decide = decider(with_rules("ask: args.a.exists(x, x.contains('!')) || args.b.contains('!')"))
    assert decide(a=["x" * 100] * 5000, b="x" * 400_000).verdict is ALLOW


@pytest.mark.parametrize(
    "entry",
    [
        "rules: [deny: args.amout > 1]",
        "rules: [deny: 'args[\"amout\"] > 1']",
        "budget: {sum: args.amout, max: 1}",
        "destinations: [amout]",
        "sensitive: [amout]",
    ],
)
def test_an_argument_that_the_tool_lacks_is_a_mistake(decider, entry):
    with pytest.raises(PolicyError, match=r":4: t has no argument 'amout'. Did you mean 'amount'"):
        decider(f"tools:\n  t:\n    {entry}", {"properties": {"amount": {}}})


def test_text_inside_a_condition_is_not_an_argument(decider):
    decide = decider(with_rules("ask: args.a == 'args.b)'"), {"properties": {"a": {}}})
    assert decide(a="args.b)").verdict is ASK


REFUNDS = """
budget: {calls: 100}
tools:
  t:
    default: allow
    budget: {sum: args.amount, max: 500, per: context.user, window: 24h}
"""


def test_budgets_become_charges(decider):
    decide = decider(REFUNDS)
    calls, total = decide({"user": "ann"}, amount=12.5).charges
    assert (calls.amount, calls.maximum, calls.per_run, calls.window) == (1, 100, True, None)
    assert (total.amount, total.maximum, total.per_run, total.window) == (12.5, 500, False, 86_400)
    assert decide({"user": "bob"}, amount=1).charges[1].account != total.account
    raised = decider(REFUNDS.replace("500", "900"))
    assert raised({"user": "ann"}, amount=1).charges[1].account == total.account


@pytest.mark.parametrize("amount", [-1, "5", True, None, [1]])
def test_an_amount_that_cannot_be_charged_denies(decider, amount):
    assert decider(REFUNDS)({"user": "ann"}, amount=amount).verdict is DENY


@pytest.mark.parametrize("context", [{}, {"user": None}])
def test_a_budget_with_no_holder_denies(decider, context):
    assert decider(REFUNDS)(context, amount=1).verdict is DENY


def test_one_account_is_charged_once(decider):
    decide = decider("tools: {t: {default: allow, budget: [{calls: 2}, {calls: 9}]}}")
    assert [charge.maximum for charge in decide().charges] == [2]


def test_within_follows_the_links_of_a_runs_private_copy(write_policy, tmp_path):
    from sandbox.grants import Grants
    from sandbox.models import Call
    from sandbox.policy import Judge, ToolFacts, load_policy

    rule = """{deny: 'within(args.path, "keys")'}"""
    policy = load_policy(
        write_policy(f"workdir: workspace\ntools: {{t: {{default: allow, rules: [{rule}]}}}}")
    )
    judge = Judge(
        policy, {"t": ToolFacts({"additionalProperties": True}, "", Grants("/"), "kernel")}
    )
    (copy := tmp_path / "copy").mkdir()
    (copy / "link").symlink_to("keys")

    def verdict(path, workdir):
        call = Call("c", "r", "t", {"path": path}, workdir=workdir)
        return str(judge.decide(call, {}, judge.memory({}, lambda _: [])).verdict)

    for path in ("link/a", str(tmp_path / "workspace/link/a")):
        assert (verdict(path, str(copy)), verdict(path, None)) == ("deny", "allow")
