import json

from sandbox import Status
from sandbox.models import ToolCall


def test_list_show_edit_and_reject(bank, cli):
    run = bank.start()
    first, second = (run.call("pay", {"amount": n, "to": "\x1b[2J安"}) for n in (200, 300))
    listed = cli("approvals", "list").stdout
    assert first.id in listed and second.id in listed and "安" in listed and "\x1b" not in listed
    assert (
        json.loads(cli("approvals", "show", first.id, "--json").stdout)["arguments"]["amount"]
        == 200
    )
    cli("approvals", "approve", first.id, "--edit", '{"amount": 150}', "--by", "Vera")
    cli("approvals", "reject", second.id, "--reason", "No.")
    again = cli("approvals", "approve", second.id)
    assert again.returncode == 1 and "already rejected" in again.stderr
    assert "No." in run.proceed(second.id).content
    assert (run.proceed(first.id).status, bank.paid) == (Status.OK, [("ann", 150)])
    assert bank.log.call(first.id).approver == "Vera"


def test_allow_for_the_run_needs_its_scope_accepted(bank, cli):
    waiting = bank.start().call("pay", {"amount": 200})
    declined = cli("approvals", "approve", waiting.id, "--for-run", input="\n")
    assert "args.amount > 100" in declined.stderr
    assert (declined.returncode, bank.approvals.count()) == (1, 1)
    cli("approvals", "approve", waiting.id, "--for-run", input="y\n")
    [allowance] = bank.approvals.allowances()
    assert cli("approvals", "revoke", allowance.id).returncode == 0
    assert bank.approvals.allowances() == []


def test_a_reply_is_shown_before_it_is_approved_as_a_whole(bank, cli):
    run = bank.start()
    first, _ = run.results([ToolCall("pay", {"amount": amount}) for amount in (200, 345)])
    declined = cli("approvals", "approve", first.id, "--all", input="n\n")
    assert "345" in declined.stderr and bank.approvals.count() == 2
    assert cli("approvals", "approve", first.id, "--all", "--yes").stdout.count("Approved") == 2
