"""The requests of one reply, and edits that are sent back."""

import pytest

from sandbox import Answer, Status
from sandbox.approvals import Approvals, EditRefused
from sandbox.gate.ordering import MOST_TOGETHER
from sandbox.models import ToolCall

FILES = "workdir: workspace\nfiles: {write: [.]}\ntools: {write_file: ask, run_command: ask}"


def payments(*amounts):
    return [ToolCall("pay", {"amount": amount}) for amount in amounts]


def write(path, content):
    return ToolCall("write_file", {"path": path, "content": content})


def amounts(bank):
    return [amount for _, amount in bank.paid]


def test_a_reply_is_asked_about_at_once_and_takes_one_resume(bank, location):
    run, calls = bank.start(), payments(200, 1, 300, 20000, 400)
    results = run.results(calls, key="k")
    assert {result.status for result in results} == {Status.PENDING}
    first, *others = bank.approvals.batch(results[2].id)
    assert [each.arguments["amount"] for each in (first, *others)] == [200, 300, 400]
    assert run.results(calls, key="k") == results and bank.approvals.count() == 3
    bank.approvals.approve(first.id, also=[each.id for each in others])
    statuses = [result.status for result in run.results(calls, key="k")]
    assert (statuses, amounts(bank)) == (["ok", "ok", "ok", "denied", "ok"], [200, 1, 300, 400])


def test_an_approved_call_does_not_overtake_the_calls_before_it(bank):
    run, calls = bank.start(), payments(200, 1, 300)
    first, _, last = run.results(calls, key="k")
    bank.approvals.approve(last.id)
    run.results(calls, key="k")
    assert (run.proceed(last.id).status, bank.paid) == ("pending", [])
    bank.approvals.reject(first.id)
    assert [run.proceed(each.id).status for each in run.pending] == ["rejected", "pending"]
    run.results(calls, key="k")
    assert amounts(bank) == [1, 300]


def test_asking_again_does_not_overtake_a_call_that_waits_for_a_person(bank):
    run = bank.start()
    first, last = run.results(payments(200, 300))
    bank.approvals.approve(last.id)
    assert (run.call("pay", {"amount": 300}).status, bank.paid) == ("pending", [])
    bank.approvals.reject(first.id)
    assert (run.call("pay", {"amount": 300}).status, amounts(bank)) == ("ok", [300])


def test_a_reply_that_is_sent_again_is_not_stuck_behind_its_first_sending(bank):
    run, calls = bank.start(), payments(200, 1, 300)
    first, _, last = run.results(calls, key="first")
    bank.approvals.approve(first.id, also=[last.id])
    run.results(calls[::-1], key="second")
    assert amounts(bank) == [300, 1, 200]


def test_with_no_key_the_waiting_calls_proceed_in_the_models_order(bank):
    run = bank.start()
    results = run.results(payments(200, 300, 1, 400))
    assert bank.approvals.ids() == [results[0].id, results[1].id]
    for result in reversed(results[:2]):
        bank.approvals.approve(result.id)
    assert [run.proceed(each.id).status for each in run.pending] == ["ok", "ok"]
    assert amounts(bank) == [200, 300]


def test_an_answer_reaches_no_request_of_another_reply_and_none_that_it_does_not_name(bank):
    run = bank.start()
    first, unnamed = run.results(payments(200, 300))
    other = run.call("pay", {"amount": 400})
    bank.approvals.approve(first.id, also=[other.id])
    assert bank.approvals.ids() == [unnamed.id, other.id]


def test_the_same_call_twice_needs_two_approvals(bank):
    run, calls = bank.start(), payments(200, 200)
    run.results(calls, key="k")
    bank.approvals.approve(*bank.approvals.ids())
    assert [result.status for result in run.results(calls, key="k")] == ["ok", "pending"]


def test_a_long_reply_does_not_flood_the_inbox(bank):
    bank.start().results(payments(*range(200, 260)))
    assert bank.approvals.count() == MOST_TOGETHER


def test_a_callback_sees_what_follows_and_can_answer_it_all(bank):
    seen = []

    def approver(request):
        seen.append([each.arguments["amount"] for each in (request, *request.following)])
        return Answer.approve(also=[each.id for each in request.following[:1]])

    bank.start(approver=approver).results(payments(200, 300, 400))
    assert (seen, amounts(bank)) == ([[200, 300, 400], [400]], [200, 300, 400])


def test_an_allowance_answers_the_replys_requests_that_it_covers(bank):
    calls = [*payments(200, 300), ToolCall("pay", {"amount": 400, "to": "abroad"})]
    first, _, abroad = bank.start().results(calls)
    bank.approvals.approve(first.id, for_run=True)
    assert bank.approvals.ids() == [abroad.id]


def test_a_second_change_of_one_file_is_shown_against_the_first(make_executor, tmp_path):
    diffs = []
    executor = make_executor(FILES, approver=lambda request: not diffs.append(request.diff))
    calls = [write("a", "one\n"), write("./a", "two\n")]
    assert [result.status for result in executor.start().results(calls)] == ["ok", "ok"]
    assert len(diffs) == 2 and diffs[1].endswith("-one\n+two\n")


def test_a_file_that_an_earlier_call_changed_is_shown_again(make_executor, tmp_path):
    executor = make_executor(FILES)
    run = executor.start()
    calls = [ToolCall("run_command", {"argv": ["sh", "-c", "echo kept > a"]}), write("a", "new\n")]
    first, second = run.results(calls, key="k")
    executor.approvals.approve(first.id, also=[second.id])
    assert [result.status for result in run.results(calls, key="k")] == ["ok", "pending"]
    assert (tmp_path / "workspace" / "a").read_text() == "kept\n"
    assert executor.approvals.get(second.id).diff.endswith("-kept\n+new\n")


FAULTY = [({"amount": "many", "to": "bob"}, "amount"), ({"to": "bob", "amount": 20000}, "amount")]


@pytest.mark.parametrize(("edit", "field"), FAULTY)
def test_an_executor_refuses_a_faulty_edit_at_once(bank, edit, field):
    waiting = bank.start().call("pay", {"amount": 200})
    before = bank.approvals.get(waiting.id)
    with pytest.raises(EditRefused) as refused:
        bank.approvals.edit(waiting.id, edit)
    assert (refused.value.field, bank.approvals.get(waiting.id)) == (field, before)


@pytest.mark.parametrize(("edit", "field"), FAULTY)
def test_the_gate_sends_back_a_faulty_edit_that_nothing_could_check(bank, location, edit, field):
    run = bank.start()
    waiting, approvals = run.call("pay", {"amount": 200}), Approvals(bank.executor.store)
    for _ in range(2):
        approvals.edit(waiting.id, edit)
        assert (run.proceed(waiting.id).status, bank.paid) == ("pending", [])
    request = approvals.get(waiting.id)
    assert (request.arguments["amount"], request.approvals) == (200, ())
    assert (request.returned.arguments, request.returned.field) == (edit, field)
    approvals.edit(waiting.id, {"amount": 150})
    assert (run.proceed(waiting.id).status, amounts(bank)) == ("ok", [150])


def test_a_callback_can_correct_its_edit_but_not_for_ever(bank):
    def corrects(request):
        return Answer.edit({"amount": 150 if request.returned else 20000})

    assert bank.start(approver=corrects).call("pay", {"amount": 200}).status is Status.OK
    run = bank.start(approver=lambda request: Answer.edit({"amount": 20000 + request.revision}))
    assert (run.call("pay", {"amount": 200}).status, amounts(bank)) == ("denied", [150])


def test_an_edited_file_call_has_a_diff(make_executor):
    executor = make_executor(FILES)
    [waiting] = executor.start().results([write("a", "one\n")])
    edit = {"path": "b", "content": "two\n"}
    assert executor.approvals.preview_edit(waiting.id, edit).diff.endswith("+two\n")
    assert executor.approvals.get(waiting.id).diff.endswith("+one\n")
    assert executor.approvals.edit(waiting.id, edit).diff.endswith("+two\n")
