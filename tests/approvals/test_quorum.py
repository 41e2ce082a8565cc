"""Rules that say who must approve, and taking an approval back."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import Answer, Status
from sandbox.approvals import Approvals, NotCounted
from sandbox.errors import ApprovalError
from sandbox.store.tokens import Role, Tokens
from tests.gate.bank import GOVERNED, POLICY, tamper

LARGE = {"amount": 900}


@pytest.fixture
def run(bank):
    return bank.start(GOVERNED, {"user": "Uma"})


def tokens_of(bank):
    tokens = Tokens(bank.executor.store)
    groups = {"Fay": ["finance"], "Finn": ["finance"], "Uma": ["finance"], "Sam": ["support"]}
    return {n: tokens.find(tokens.create(n, Role.APPROVER, groups=g)) for n, g in groups.items()}


def test_a_call_runs_once_enough_of_the_right_people_approve(bank, location, run):
    waiting, token = run.call("pay", LARGE), tokens_of(bank)
    request = bank.approvals.approve(waiting.id, token=token["Fay"])
    assert (request.status, request.approvals, request.scope) == ("pending", ("Fay",), None)
    assert request.needs == ("2 different approvers from finance, other than Uma.",)
    assert (run.proceed(waiting.id).status, run.wait(0), bank.paid) == ("pending", False, [])
    assert bank.approvals.approve(waiting.id, token=token["Finn"]).status == "approved"
    assert (run.proceed(waiting.id).status, bank.paid) == ("ok", [("ann", 900)])
    logged = bank.log.call(waiting.id).approvals
    assert [(p["approver"], p["proof"]) for p in logged] == [("Fay", "token"), ("Finn", "token")]
    assert bank.log.verify().ok


def test_nobody_else_can_make_up_the_number(bank, run):
    waiting, token = run.call("pay", LARGE), tokens_of(bank)
    bank.approvals.approve(waiting.id, token=token["Fay"])
    tokens = Tokens(bank.executor.store)
    second = tokens.find(tokens.create("Fay", Role.APPROVER, groups=["finance"]))
    for how, why in [
        ({"token": second}, "already"),
        ({"by": "ＦＡＹ ", "groups": ["finance"]}, "already"),
        ({"token": token["Uma"]}, "does not let Uma"),
        ({"by": "uma", "groups": ["finance"]}, "does not let uma"),
        ({"token": token["Sam"], "groups": ["finance"]}, "from finance"),
        ({"by": "Finn", "groups": "finance-adjacent"}, "from finance"),
        ({"by": "The CFO", "groups": ["finance"], "typed": True}, "nothing proves"),
        ({"groups": ["finance"]}, "nothing proves"),
    ]:
        with pytest.raises(NotCounted, match=why):
            bank.approvals.approve(waiting.id, **how)
    with pytest.raises(ApprovalError, match="one by one"):
        bank.approvals.approve(waiting.id, token=token["Finn"], for_run=True)
    assert (run.proceed(waiting.id).status, bank.paid) == ("pending", [])


def test_an_application_vouches_for_its_own_users_but_a_nameless_callback_for_nobody(bank):
    run = bank.start(GOVERNED, {"user": "Uma"}, approver=lambda _: True)
    waiting = run.call("pay", LARGE)
    assert (waiting.status, bank.approvals.get(waiting.id).approvals) == ("pending", ())
    for name in ("Fay", "Finn"):
        bank.approvals.approve(waiting.id, by=name, groups=["finance"])
    assert run.proceed(waiting.id).status is Status.OK
    assert bank.log.call(waiting.id).proof == "application"


def test_one_rejection_ends_it(bank, run):
    waiting, token = run.call("pay", LARGE), tokens_of(bank)
    bank.approvals.approve(waiting.id, token=token["Fay"])
    bank.approvals.reject(waiting.id, token=token["Sam"])
    assert (run.proceed(waiting.id).status, bank.paid) == ("rejected", [])


def test_a_withdrawn_approval_put_back_into_the_database_does_not_count(bank, run):
    waiting = run.call("pay", LARGE)
    store, token = bank.executor.store, tokens_of(bank)
    bank.approvals.approve(waiting.id, token=token["Finn"])
    [(with_finn,)] = store.read("SELECT private FROM requests")
    bank.approvals.withdraw(waiting.id, token=token["Finn"])
    tamper(store, "UPDATE requests SET private = ?", with_finn)
    with pytest.raises(ApprovalError, match="altered"):
        bank.approvals.approve(waiting.id, token=token["Fay"])


def test_a_revoked_approver_must_be_replaced(bank, run):
    waiting, token = run.call("pay", LARGE), tokens_of(bank)
    for name in ("Fay", "Finn"):
        bank.approvals.approve(waiting.id, token=token[name])
    Tokens(bank.executor.store).revoke("Finn")
    assert (run.proceed(waiting.id).status, bank.paid) == ("pending", [])
    assert bank.approvals.get(waiting.id).approvals == ("Fay",)
    bank.approvals.approve(waiting.id, by="Flo", groups=["finance"])
    assert run.proceed(waiting.id).status is Status.OK


def test_a_rule_that_came_after_the_approval_still_gets_its_approvers(bank):
    run = bank.start(POLICY, {"user": "Uma"})
    waiting = run.call("pay", LARGE)
    bank.approvals.approve(waiting.id, by="Sam")
    assert bank.open(GOVERNED).resume(run.id).proceed(waiting.id).status is Status.PENDING
    request = bank.approvals.get(waiting.id)
    assert (request.approvals, request.scope, bank.paid) == ((), None, []) and request.needs


@pytest.mark.parametrize("with_policy", [True, False])
def test_an_edit_needs_the_approvers_of_the_new_call(bank, run, with_policy):
    approvals = bank.approvals if with_policy else Approvals(bank.executor.store)
    waiting, token = run.call("pay", {"amount": 101}), tokens_of(bank)
    approvals.edit(waiting.id, {"amount": 9999}, token=token["Fay"])
    assert (run.proceed(waiting.id).status, bank.paid) == ("pending", [])
    request = approvals.get(waiting.id)
    assert (request.arguments, request.edited_by) == ({"amount": 9999}, "Fay") and request.needs
    with pytest.raises(ApprovalError, match="changed since"):  # his page still showed 101
        approvals.approve(waiting.id, token=token["Finn"], revision=0)
    approvals.approve(waiting.id, token=token["Finn"], revision=request.revision)
    assert (run.proceed(waiting.id).status, bank.paid) == ("ok", [("ann", 9999)])
    assert bank.log.call(waiting.id).original_arguments["amount"] == 101


@pytest.mark.parametrize("with_policy", [True, False])
@pytest.mark.parametrize("editor", ["Finn", "Uma"])
def test_no_earlier_approval_passes_to_an_edit(bank, run, with_policy, editor):
    approvals = bank.approvals if with_policy else Approvals(bank.executor.store)
    waiting, token = run.call("pay", LARGE), tokens_of(bank)
    approvals.approve(waiting.id, token=token["Fay"])
    approvals.edit(waiting.id, {"amount": 900, "to": "eve"}, token=token[editor])
    assert (run.proceed(waiting.id).status, bank.paid) == ("pending", [])
    assert approvals.get(waiting.id).approvals == (("Finn",) if editor == "Finn" else ())


def test_an_approval_can_be_withdrawn_until_it_is_used(bank, location, run):
    waiting = run.call("pay", {"amount": 200})
    with pytest.raises(ApprovalError, match="no approval"):
        bank.approvals.withdraw(waiting.id)
    bank.approvals.approve(waiting.id, by="Vera", for_run=True)
    assert bank.approvals.withdraw(waiting.id, by="Omar").status == "pending"
    assert (run.proceed(waiting.id).status, bank.approvals.allowances()) == ("pending", [])
    bank.approvals.edit(waiting.id, {"amount": 150})
    assert bank.approvals.withdraw(waiting.id).arguments["amount"] == 200
    bank.approvals.approve(waiting.id, by="Vera", for_run=True)
    assert (run.proceed(waiting.id).status, len(bank.approvals.allowances())) == ("ok", 1)
    with pytest.raises(ApprovalError, match="has acted on that"):
        bank.approvals.withdraw(waiting.id)
    withdrawals = [r for r in bank.log.call(waiting.id).records if r.kind == "withdrawal"]
    assert (withdrawals[0].body["approver"], bank.paid) == ("Omar", [("ann", 200)])


def test_an_approver_withdraws_only_their_own(bank, run):
    waiting, token = run.call("pay", LARGE), tokens_of(bank)
    for name in ("Fay", "Finn"):
        bank.approvals.approve(waiting.id, token=token[name])
    assert bank.approvals.withdraw(waiting.id, token=token["Fay"]).approvals == ("Finn",)
    assert (run.proceed(waiting.id).status, bank.paid) == ("pending", [])


def race(*steps):
    """What each step gave, or the ApprovalError that it raised."""
    barrier = threading.Barrier(len(steps))

    def take(step):
        barrier.wait(60)
        try:
            return step()
        except ApprovalError as error:
            return error

    with ThreadPoolExecutor(len(steps)) as threads:
        return list(threads.map(take, steps))


def test_racing_approvers_both_count_and_one_racing_twice_does_not(bank, location, run):
    token, other = tokens_of(bank), bank.open(GOVERNED).approvals
    for amount in range(900, 906):
        call_id = run.call("pay", {"amount": amount}).id
        names = ("Fay", "Finn" if amount % 2 else "Fay")
        first, second = (Answer.approve(token=token[name]) for name in names)
        race(
            lambda i=call_id, a=first: bank.approvals.answer(i, a),
            lambda i=call_id, a=second: other.answer(i, a),
        )
        assert run.proceed(call_id).status == ("ok" if amount % 2 else "pending")


def test_a_withdrawal_that_succeeds_has_stopped_the_call(bank, location, run):
    other = bank.open(GOVERNED).approvals
    for amount in range(200, 210):
        call_id = run.call("pay", {"amount": amount}).id
        bank.approvals.approve(call_id)
        _, withdrawn = race(lambda i=call_id: run.proceed(i), lambda i=call_id: other.withdraw(i))
        assert (("ann", amount) in bank.paid) == isinstance(withdrawn, ApprovalError)


def test_a_withdrawal_between_decision_and_start_still_counts(bank, location, run):
    waiting, database = run.call("pay", {"amount": 200}), bank.executor.store.database
    bank.approvals.approve(waiting.id)

    def withdraw_first():
        del database.owner_id
        bank.approvals.withdraw(waiting.id)
        return database.owner_id()

    database.owner_id = withdraw_first
    assert (run.proceed(waiting.id).status, bank.paid) == ("pending", [])


@pytest.mark.slow
def test_from_the_command_line_only_a_token_meets_the_rule(bank, run, cli):
    waiting = run.call("pay", LARGE)
    typed = cli("approvals", "approve", waiting.id, "--by", "The CFO")
    assert typed.returncode == 1 and "nothing proves the name The CFO" in typed.stderr
    secret = Tokens(bank.executor.store).create("Fay", Role.APPROVER, groups=["finance"])
    proved = cli("approvals", "approve", waiting.id, env={"SANDBOX_APPROVER_TOKEN": secret})
    assert "So far: Fay." in proved.stdout
    assert cli("approvals", "withdraw", waiting.id, "--by", "The CFO").returncode == 0
    logged = bank.log.call(waiting.id)
    assert (logged.approver, logged.proof, logged.action) == ("The CFO", "typed", "withdraw")


def test_an_edit_goes_with_its_editors_approval(bank):
    run = bank.start(GOVERNED, {"user": "uma"})
    waiting = run.call("pay", {"amount": 600})
    bank.approvals.edit(waiting.id, {"amount": 900}, by="ann", groups=["finance"])
    bank.approvals.approve(waiting.id, by="bob", groups=["finance"])
    request = bank.approvals.withdraw(waiting.id, by="ann")
    assert (request.arguments["amount"], request.approvals) == (600, ())
