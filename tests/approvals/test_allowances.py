import pytest

from sandbox import Answer, Status
from sandbox.errors import ApprovalError
from sandbox.store.tokens import Role, Tokens
from tests.gate.bank import POLICY, tamper


def allow(bank, run, arguments):
    waiting = run.call("pay", arguments)
    bank.approvals.approve(waiting.id, for_run=True, by="Vera")
    assert run.proceed(waiting.id).status is Status.OK
    return bank.approvals.allowances(run.id)[-1]


def test_an_allowance_covers_its_scope_and_nothing_else(bank, location):
    run = bank.start()
    allowance = allow(bank, run, {"amount": 200})
    assert "pay" in allowance.scope and "args.amount > 100" in allowance.scope
    covered = bank.open().resume(run.id).call("pay", {"amount": 900})
    logged = bank.log.call(covered.id)
    assert (logged.status, logged.allowance, logged.approver) == ("ok", allowance.id, "Vera")
    assert run.call("pay", {"amount": 20000}).status is Status.DENIED
    assert run.call("pay", {"amount": 900, "to": "abroad"}).status is Status.PENDING
    assert bank.executor.start().call("pay", {"amount": 900}).status is Status.PENDING
    assert bank.paid == [("ann", 200), ("ann", 900)]


def test_a_rule_that_always_asks_cannot_be_allowed(bank):
    waiting = bank.start().call("pay", {"amount": 1, "to": "boss"})
    assert bank.approvals.get(waiting.id).scope is None
    with pytest.raises(ApprovalError, match="one by one"):
        bank.approvals.approve(waiting.id, for_run=True)
    assert bank.approvals.count() == 1


def test_an_allowance_yields_to_a_rule_that_now_always_asks(bank):
    run = bank.start()
    allow(bank, run, {"amount": 200})
    policy = POLICY.replace("ask: args.amount > 100", "{ask: args.amount > 100, always: true}")
    assert bank.open(policy).resume(run.id).call("pay", {"amount": 300}).status is Status.PENDING


def test_an_allowance_does_not_pass_to_a_changed_tool(bank):
    run = bank.start()
    allow(bank, run, {"amount": 200})
    changed = bank.open(POLICY + "    description: Pay in gold.\n").resume(run.id)
    assert changed.call("pay", {"amount": 300}).status is Status.PENDING


def test_an_allowance_moved_to_another_run_in_the_database_does_not_count(bank):
    other = bank.start()
    allow(bank, bank.executor.start(), {"amount": 200})
    tamper(bank.executor.store, "UPDATE records SET run_id = ? WHERE kind = 'allowance'", other.id)
    assert len(bank.approvals.allowances(other.id)) == 1
    assert other.call("pay", {"amount": 300}).status is Status.PENDING


def test_a_revoked_allowance_asks_again(bank, location):
    run = bank.start()
    allowance = allow(bank, run, {"amount": 200})
    bank.approvals.revoke(allowance.id, by="Omar")
    assert run.call("pay", {"amount": 300}).status is Status.PENDING
    assert bank.approvals.allowances() == []
    assert "Omar no longer allows" in bank.log.timeline(run.id)[-2].text
    with pytest.raises(ApprovalError):
        bank.approvals.revoke(allowance.id)


def test_a_revocation_between_decision_and_start_still_counts(bank):
    run = bank.start()
    allowance = allow(bank, run, {"amount": 200})
    database = bank.executor.store.database

    def revoke_first():
        del database.owner_id
        bank.approvals.revoke(allowance.id)
        return database.owner_id()

    database.owner_id = revoke_first
    assert run.call("pay", {"amount": 300}).status is Status.PENDING


def test_two_approvals_for_the_run_make_one_allowance(bank, location):
    run = bank.start()
    for waiting in [run.call("pay", {"amount": amount}) for amount in (200, 300)]:
        bank.approvals.approve(waiting.id, for_run=True)
    [allowance] = bank.approvals.allowances()
    bank.approvals.revoke(allowance.id)
    assert run.call("pay", {"amount": 400}).status is Status.PENDING


def test_revoking_an_allowance_ends_those_that_cover_the_same_calls(bank):
    run = bank.start()
    narrow = allow(bank, run, {"amount": 200})
    allow(bank, run, {"amount": 200, "to": "abroad"})
    bank.approvals.revoke(narrow.id)
    assert run.call("pay", {"amount": 400}).status is Status.PENDING


@pytest.mark.parametrize("proved", [True, False])
def test_a_revoked_approvers_allowances_and_unused_approvals_end(bank, location, proved):
    run = bank.start()
    tokens = Tokens(bank.executor.store)
    token = tokens.find(tokens.create("Vera", Role.APPROVER))
    waiting = run.call("pay", {"amount": 200})
    answer = Answer("approve", for_run=True, by="Vera", token=token if proved else None)
    bank.approvals.answer(waiting.id, answer)
    assert run.call("pay", {"amount": 300}).status is Status.OK
    tokens.revoke("Vera")
    assert bank.approvals.allowances() == []
    assert run.call("pay", {"amount": 400}).status is Status.PENDING
    result = run.proceed(waiting.id)
    assert result.status is Status.DENIED and "no longer" in result.content
    assert bank.paid == [("ann", 300)]
