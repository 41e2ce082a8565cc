import threading
import time

import pytest

from sandbox import Answer, Status, tool
from sandbox.approvals import Approvals
from sandbox.errors import ApprovalError
from sandbox.store import open_store
from tests.gate.bank import POLICY, tamper

BIG = {"amount": 200}


def test_an_approval_from_a_store_alone_runs_the_call_once(bank, location):
    run = bank.start(context={"user": "ann"})
    waiting = run.call("pay", BIG)
    assert (run.proceed(waiting.id), bank.paid) == (waiting, [])
    with open_store() as store:
        [request] = Approvals(store).list()
        Approvals(store).approve(request.id, by="Vera")
    assert (request.id, request.tool, request.context) == (waiting.id, "pay", {"user": "ann"})
    assert "args.amount > 100" in request.why[0] and "NOT CONFINED" in request.reach[0]
    assert bank.paid == [] and [result.id for result in run.pending] == [waiting.id]
    done = run.proceed(waiting.id)
    assert (done.status, run.proceed(waiting.id), run.pending) == (Status.OK, done, [])
    assert bank.log.call(waiting.id).approver == "Vera"
    assert run.call("pay", BIG).status is Status.PENDING
    assert bank.paid == [("ann", 200)]


def test_only_the_same_call_in_the_same_run_joins_a_request(bank):
    run = bank.start()
    waiting = run.call("pay", BIG)
    assert run.call("pay", '{"to": "ann", "amount": 200}').id == waiting.id
    bank.approvals.approve(waiting.id)
    assert run.call("pay", {"amount": 201}).status is Status.PENDING
    assert bank.executor.start().call("pay", BIG).status is Status.PENDING
    assert (run.call("pay", BIG).id, bank.paid) == (waiting.id, [("ann", 200)])


def test_the_model_reads_a_rejection_also_when_it_asks_again(bank, location):
    run = bank.start()
    waiting = run.call("pay", BIG)
    bank.approvals.reject(waiting.id, "Wrong account.", by="Vera")
    assert bank.log.call(waiting.id).status == "rejected"
    with pytest.raises(ApprovalError, match="already rejected by Vera"):
        bank.approvals.approve(waiting.id)
    result = run.call("pay", BIG)
    assert (result.id, result.status) == (waiting.id, Status.REJECTED)
    assert "Wrong account." in result.content
    assert (run.pending, run.proceed(waiting.id), bank.paid) == ([], result, [])
    assert run.call("pay", BIG).id != waiting.id


def fails(request):
    raise RuntimeError("no connection")


@pytest.mark.parametrize(
    "approver",
    [
        *(lambda _, given=given: given for given in (False, None, "yes", 1, [True], Answer("ok"))),
        lambda _: Answer.edit("{"),
        fails,
    ],
)
def test_anything_but_a_yes_rejects(bank, approver):
    run = bank.start(approver=approver)
    assert (run.call("pay", BIG).status, bank.paid, run.pending) == (Status.REJECTED, [], [])


def test_a_callback_is_named_in_the_log_and_is_not_asked_about_denied_calls(bank):
    asked = []

    def finance(request):
        asked.append(request.arguments["amount"])
        return True

    run = bank.start(approver=finance)
    results = [run.call("pay", {"amount": amount}) for amount in (1, 200, 20000)]
    assert asked == [200] and bank.log.call(results[1].id).approver == "callback finance"


def test_an_edit_runs_in_place_of_the_call_and_the_model_is_told(bank, location):
    run = bank.start(approver=lambda _: Answer.edit({"amount": 150, "to": "bob"}))
    result = run.call("pay", BIG)
    assert bank.paid == [("bob", 150)]
    assert 'changed the arguments to {"amount": 150, "to": "bob"}' in result.content
    logged = bank.log.call(result.id)
    assert (logged.arguments["to"], logged.original_arguments["to"]) == ("bob", "ann")
    assert run.proceed(result.id) == result


@pytest.mark.parametrize(("amount", "status"), [("many", "invalid"), (20000, "denied")])
def test_an_edit_passes_schema_and_policy_again(bank, amount, status):
    run = bank.start(approver=lambda _: Answer.edit({"amount": amount}))
    result = run.call("pay", BIG)
    assert (result.status, bank.paid, run.pending) == (status, [], [])
    assert "changed the arguments" in result.content


@pytest.mark.parametrize("arguments", ["", "[1]", '{"amount": NaN}'])
def test_an_unreadable_edit_leaves_the_request_open(bank, arguments):
    waiting = bank.start().call("pay", BIG)
    with pytest.raises(ApprovalError, match="edited arguments"):
        bank.approvals.edit(waiting.id, arguments)
    assert bank.approvals.count() == 1


def test_the_present_policy_is_checked_just_before_running(bank):
    run = bank.start()
    waiting = run.call("pay", BIG)
    bank.approvals.approve(waiting.id)
    stricter = bank.open(POLICY.replace("10000", "150")).resume(run.id)
    assert stricter.proceed(waiting.id).status is Status.DENIED
    assert (run.proceed(waiting.id).status, bank.paid) == (Status.DENIED, [])


def test_an_approval_does_not_pass_to_a_changed_tool(bank):
    run = bank.start()
    waiting = run.call("pay", BIG)
    bank.approvals.approve(waiting.id)

    @tool
    def pay(amount: float, to: str = "ann") -> None:
        """Pay someone, in gold."""
        bank.paid.append("gold")

    bank.tools = (pay, bank.tools[1])
    result = bank.open().resume(run.id).proceed(waiting.id)
    assert (result.status, bank.paid) == (Status.DENIED, [])
    assert "changed" in result.content


def test_requests_and_unused_approvals_expire(bank, location, monkeypatch):
    run = bank.start("approvals: {expire: 1h}" + POLICY)
    unanswered, approved = (run.call("pay", {"amount": amount}) for amount in (200, 300))
    bank.approvals.approve(approved.id)
    clock = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: clock() + 3601 * 10**9)
    assert run.wait(0)
    for waiting in (approved, unanswered):
        result = run.proceed(waiting.id)
        assert result.status is Status.REJECTED and "expired" in result.content
    with pytest.raises(ApprovalError, match="expired"):
        bank.approvals.approve(unanswered.id)
    assert (bank.paid, bank.approvals.list(), bank.log.verify().ok) == ([], [], True)


def test_an_approval_that_expires_on_its_way_through_the_gate_is_not_used(bank, monkeypatch):
    run = bank.start()
    waiting = run.call("pay", BIG)
    bank.approvals.approve(waiting.id)
    clock, judge = time.time_ns, bank.executor.registry.judge
    decide = judge.decide

    def slowly(*arguments):
        monkeypatch.setattr(time, "time_ns", lambda: clock() + 25 * 3600 * 10**9)
        return decide(*arguments)

    monkeypatch.setattr(judge, "decide", slowly)
    assert (run.proceed(waiting.id).status, bank.paid) == (Status.REJECTED, [])


def test_wait_ends_with_the_last_answer(bank, location):
    run = bank.start()
    first, second = (run.call("pay", {"amount": amount}) for amount in (200, 300))
    bank.approvals.reject(first.id)
    assert not run.wait(0.05)
    answer = threading.Timer(0.05, bank.approvals.approve, [second.id])
    answer.start()
    assert run.wait(30)
    answer.join()


def test_an_approver_limited_to_a_context_sees_no_other_run(bank, location):
    executor = bank.open()
    ours, theirs = (
        executor.start(context={"tenant": tenant, "user": "ann"}).call("pay", BIG)
        for tenant in "ab"
    )
    executor.start().call("pay", BIG)
    limited = Approvals(executor.store, {"tenant": "a"})
    assert ([request.id for request in limited.list()], limited.count()) == ([ours.id], 1)
    for act in (limited.get, limited.approve, limited.reject):
        with pytest.raises(ApprovalError, match="no request"):
            act(theirs.id)
    bank.approvals.approve(theirs.id, for_run=True)
    with pytest.raises(ApprovalError, match="no request"):
        limited.get(theirs.id)
    with pytest.raises(ApprovalError, match="No allowance"):
        limited.revoke(bank.approvals.allowances()[0].id)
    assert limited.approve(ours.id).status == "approved"


@pytest.mark.parametrize(
    "change",
    [
        "private = substr(private, 5)",
        "edited = '{\"amount\":9000}'",
        "expires = expires + 1",
    ],
)
def test_a_request_altered_in_the_database_does_not_run(bank, location, change):
    run = bank.start()
    waiting = run.call("pay", BIG)
    bank.approvals.approve(waiting.id)
    tamper(bank.executor.store, f"UPDATE requests SET {change}")
    result = run.proceed(waiting.id)
    assert (result.status, bank.paid) == (Status.REJECTED, [])
    assert "altered" in result.content


def test_a_request_whose_runs_context_was_altered_is_not_shown(bank):
    waiting = bank.start(context={"user": "eve"}).call("pay", BIG)
    change = "UPDATE records SET body = replace(body, 'eve', 'ann') WHERE kind = 'run'"
    tamper(bank.executor.store, change)
    assert bank.approvals.list() == []
    with pytest.raises(ApprovalError, match="altered"):
        bank.approvals.approve(waiting.id)


def test_an_approval_forged_without_the_key_does_not_count(bank, location, tmp_path):
    run = bank.start()
    waiting = run.call("pay", BIG)
    tamper(bank.executor.store, "UPDATE requests SET status = 'approved'")
    assert run.proceed(waiting.id).status is Status.PENDING
    tamper(bank.executor.store, "UPDATE requests SET status = 'pending'")
    with open_store(tmp_path / "other.db") as other, open_store() as forger:
        real = bank.executor.store
        forger.database.key_file = other.keys._database.key_file
        forger.encrypt, forger.decrypt = real.encrypt, real.decrypt
        tamper(forger, "UPDATE signer SET key = ?", other.key.public)
        forger.is_intact = lambda record: True
        Approvals(forger).approve(waiting.id, by="Vera")
        tamper(forger, "UPDATE signer SET key = ?", real.key.public)
    assert (run.proceed(waiting.id).status, bank.paid) == (Status.REJECTED, [])
