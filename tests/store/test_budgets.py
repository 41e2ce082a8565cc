import time

import pytest

from sandbox import Status
from sandbox.errors import OverBudget
from sandbox.models import Charge
from sandbox.store import Change, Entry, open_store

DAILY = """
tools:
  pay:
    default: allow
    runs_in: host
    after_untrusted: allow
    budget: {sum: args.amount, max: 500, per: context.user, window: 24h}
    rules: [{ask: args.to == "abroad"}]
"""


@pytest.fixture
def pay(bank, location):
    executor = bank.open(DAILY)
    return lambda amount, user="ann": (
        executor.start(context={"user": user}).call("pay", {"amount": amount}).status
    )


def test_a_run_keeps_its_call_budget_when_resumed(bank, location):
    policy = "budget: {calls: 2}" + DAILY
    run = bank.start(policy, {"user": "ann"})
    assert run.call("pay", {"amount": 1}).status is Status.OK
    assert run.call("pay", {"amount": 600}).status is Status.DENIED  # and takes nothing
    resumed = bank.open(policy).resume(run.id)
    assert [resumed.call("pay", {"amount": 1}).status for _ in range(2)] == ["ok", "denied"]
    assert bank.start(policy, {"user": "ann"}).call("pay", {"amount": 1}).status is Status.OK


def test_small_calls_new_runs_and_negative_amounts_do_not_beat_a_total(pay, bank):
    assert [pay(100) for _ in range(6)] == ["ok"] * 5 + ["denied"]
    assert (pay(-100), pay(0.01), pay(500, "bob")) == ("denied", "denied", "ok")
    assert sum(amount for _, amount in bank.paid) == 1000


def test_the_window_slides(pay, monkeypatch):
    clock = time.time_ns

    def hours_later(hours):
        monkeypatch.setattr(time, "time_ns", lambda: clock() + hours * 3600 * 10**9)

    assert pay(300) == "ok"
    hours_later(20)
    assert (pay(200), pay(1)) == ("ok", "denied")
    hours_later(25)
    assert (pay(301), pay(300)) == ("denied", "ok")
    hours_later(0)
    assert pay(1) == "denied"


def test_one_call_with_the_clock_far_ahead_freezes_no_window(pay, bank, monkeypatch):
    clock = time.time_ns
    for days, expected in [(365, "ok"), (0, "denied"), (1.1, "ok"), (1.2, "denied"), (2.2, "ok")]:
        monkeypatch.setattr(time, "time_ns", lambda d=days: clock() + int(d * 86_400 * 10**9))
        assert pay(300) == expected
        latest = next(bank.log.newest())
        assert latest.updated.timestamp() == pytest.approx(time.time_ns() / 1e9, abs=600)


def test_nobody_is_asked_in_vain_and_an_approval_is_no_way_past_a_budget(bank, location):
    run = bank.start(DAILY, {"user": "ann"})
    waiting = run.call("pay", {"amount": 400, "to": "abroad"})
    assert run.call("pay", {"amount": 400}).status is Status.OK
    assert run.call("pay", {"amount": 101, "to": "abroad"}).status is Status.DENIED
    bank.approvals.approve(waiting.id)
    assert (run.proceed(waiting.id).status, bank.paid) == (Status.DENIED, [("ann", 400)])


@pytest.mark.parametrize(
    ("maximum", "fits", "refused"),
    [(0.3, [0.1, 0.2], 1e-300), (1e20, [1e20], 1), (5, [], -1), (5, [], float("nan"))],
)
def test_sums_are_exact(maximum, fits, refused):
    def spend(amount):
        charges = [Charge("a", amount, maximum, "no")]
        store.commit(Change([Entry("user", "run", {})], charges=charges))

    with open_store() as store:
        for amount in fits:
            spend(amount)
        with pytest.raises(OverBudget):
            spend(refused)


def test_policy_test_adds_as_the_store_does(write_policy, tmp_path, cli):
    (tmp_path / "tools.py").write_text("def pay(amount: float):\n    'Pay.'\n")
    write_policy("""
        import: [tools.py]
        tools:
          pay: {default: allow, after_untrusted: allow, budget: {sum: args.amount, max: 0.3}}
        tests:
          - after: [{call: pay, args: {amount: 0.1}}]
            call: pay
            args: {amount: 0.2}
            expect: allow
    """)
    done = cli("policy", "test")
    assert done.returncode == 0, done.stdout + done.stderr
