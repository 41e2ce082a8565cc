import threading
import time
from concurrent.futures import ThreadPoolExecutor

from sandbox import Status, tool
from sandbox.models import ToolCall
from tests.gate.bank import POLICY as BANK

POLICY = """
tools:
  look: {default: allow, runs_in: host, effects: false}
  act: {default: allow, runs_in: host, after_untrusted: allow}
"""
BILLS = [
    ToolCall("pay", {"amount": 1}),
    ToolCall("pay", {"amount": 200}),
    ToolCall("balance", {}),
    ToolCall("pay", {"amount": 3}),
]


def statuses(results):
    return [result.status for result in results]


def test_reads_run_side_by_side_and_an_effect_runs_alone(make_executor):
    together, events = threading.Barrier(3, timeout=20), []

    @tool
    def look(name: str) -> str:
        """Ends only once three run at the same time."""
        events.append(f"begin {name}")
        together.wait()
        time.sleep(0.05)
        events.append(f"end {name}")
        return name

    @tool
    def act() -> str:
        """Takes a while."""
        events.append("begin act")
        time.sleep(0.05)
        events.append("end act")
        return "act"

    calls = [ToolCall("look", {"name": name}) for name in "abcdef"]
    calls.insert(3, ToolCall("act", {}))
    results = make_executor(POLICY, look, act).start().results(calls)
    assert [result.value for result in results] == ["a", "b", "c", "act", "d", "e", "f"]
    assert events[6:8] == ["begin act", "end act"]
    assert {event[-1] for event in events[:6]} == set("abc")


def test_a_pending_call_holds_back_later_effects(bank):
    run = bank.start()
    results = run.results(BILLS)
    assert statuses(results) == ["ok", "pending", "ok", "pending"]
    assert all("has not run" in results[position].content for position in (1, 3))
    assert bank.paid == [("ann", 1)]
    assert run.pending == [results[1]]
    assert bank.log.call(results[3].id).status == "held"
    assert run.proceed(results[3].id) == results[3]


def test_a_repeated_batch_carries_on_and_runs_nothing_twice(bank, location):
    run = bank.start()
    first = run.results(BILLS, key="turn 1")
    assert run.results(BILLS, key="turn 1") == first
    bank.approvals.approve(first[1].id)
    elsewhere = bank.open().resume(run.id)
    second = elsewhere.results(BILLS, key="turn 1")
    assert statuses(second) == ["ok"] * 4
    assert [result.id for result in second] == [result.id for result in first]
    assert run.results(BILLS, key="turn 1") == second
    assert bank.paid == [("ann", 1), ("ann", 200), ("ann", 3)]
    assert bank.log.verify().ok


def test_a_passing_store_failure_lets_no_call_overtake_a_pending_one(bank):
    run = bank.start()
    first = run.results(BILLS[1:], key="k")
    connection = bank.executor.store.database._calls.connection

    def fail_once(statements):
        if any(first[0].id in each.parameters for each in statements):
            del connection.run
            raise OSError("connection lost")
        return type(connection).run(connection, statements)

    connection.run = fail_once
    assert (statuses(run.results(BILLS[1:], key="k")), bank.paid) == (["error"] * 3, [])
    assert run.results(BILLS[1:], key="k") == first


def test_a_key_belongs_to_one_run_and_one_call(bank):
    run = bank.start()
    run.call("pay", {"amount": 1}, key="k")
    other_call = run.call("pay", {"amount": 2}, key="k")
    assert other_call.status is Status.INVALID and "key" in other_call.content
    assert run.call("pay", '{"amount":1}', key="k").content == "Paid 1 to ann."
    assert bank.executor.start().call("pay", {"amount": 1}, key="k").status is Status.OK
    assert bank.paid == [("ann", 1)] * 2


def test_a_keyed_call_that_joined_a_request_keeps_its_result(bank, location):
    run = bank.start()
    waiting = run.call("pay", {"amount": 200})
    assert run.call("pay", {"amount": 200}, key="again").id == waiting.id
    bank.approvals.approve(waiting.id)
    done = run.proceed(waiting.id)
    assert run.call("pay", {"amount": 200}, key="again") == done
    assert (bank.paid, bank.approvals.list()) == ([("ann", 200)], [])


def test_a_held_call_does_not_use_an_approval(bank):
    run = bank.start()
    bank.approvals.approve(run.call("pay", {"amount": 300}).id)
    calls = [ToolCall("pay", {"amount": 200}), ToolCall("pay", {"amount": 300})]
    assert (statuses(run.results(calls)), bank.paid) == (["pending", "pending"], [])


def test_retries_that_overlap_wait_for_the_one_result(make_executor, location):
    ran = []

    @tool
    def act() -> int:
        """Takes a while."""
        ran.append(1)
        time.sleep(0.2)
        return len(ran)

    policy = "tools: {act: {default: allow, runs_in: host}}"
    run = make_executor(policy, act).start()
    runs = [run, make_executor(policy, act).resume(run.id)] * 4
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda each: each.call("act", key="k"), runs))
    assert (ran, len(set(results)), results[0].value) == ([1], 1, 1)


def test_threads_each_get_their_own_results(bank, location):
    run = bank.start("budget: {calls: 1000}" + BANK.replace("> 100\n", "> 900\n"))
    with ThreadPoolExecutor(16) as threads:
        results = list(threads.map(lambda n: run.call("pay", {"amount": n}), range(200)))
    assert [result.value for result in results] == [f"Paid {n} to ann." for n in range(200)]
    assert bank.log.stats().total.statuses == {"ok": 200}
    assert bank.log.verify().ok


def test_a_key_does_not_pass_to_arguments_that_are_not_json(bank):
    run = bank.start()
    assert run.call("balance", "{}", key="k").status is Status.OK
    assert run.call("balance", '{"cut": ', key="k").status is Status.INVALID


def test_a_read_does_not_wait_for_the_answer_to_a_later_call(make_executor):
    has_run = threading.Event()

    @tool
    def look(name: str) -> None:
        """Reads."""
        has_run.set()

    policy = """
    tools:
      look: {default: allow, runs_in: host, effects: false, rules: [{ask: args.name == "b"}]}
    """
    run = make_executor(policy, look, approver=lambda _: has_run.wait(20)).start()
    assert statuses(run.results([ToolCall("look", {"name": n}) for n in "abc"])) == ["ok"] * 3
