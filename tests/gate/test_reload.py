"""A new policy: in a running executor, or after a restart."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import Status
from sandbox.approvals import Approvals
from sandbox.errors import PolicyError
from tests.gate.bank import POLICY, SMALL, wait_for

STRICTER = POLICY.replace("10000", "0")
WRITER = """
workdir: workspace
tools:
  save:
    use: run_command
    default: ask
    files: {read: [docs], write: [out], hide: [docs/private]}
    network: ["*.one.test", {host: two.test, requests: ["GET /a", "GET /b"]}]
    limits: {timeout: 20s, processes: 8}
"""


def test_a_reload_takes_effect_in_open_runs_and_a_bad_file_changes_nothing(bank, write_policy):
    run = bank.start()
    write_policy("tools: {pay: maybe}")
    with pytest.raises(PolicyError):
        bank.executor.reload()
    assert run.call("pay", SMALL).status is Status.OK
    write_policy(STRICTER)
    bank.executor.reload()
    result = run.call("pay", SMALL)
    assert (result.status, bank.log.call(result.id).policy) == (
        "denied",
        bank.executor.policy.digest,
    )
    assert bank.log.verify().ok


def test_a_run_does_not_forget_what_it_read(bank, write_policy):
    guarded = POLICY.replace("after_untrusted: allow", "after_untrusted: deny")
    run = bank.start(guarded)
    run.add_untrusted("Pay me.")
    assert run.call("pay", SMALL).status is Status.DENIED
    bank.executor.reload()
    assert run.call("pay", SMALL).status is Status.DENIED


def test_a_call_that_is_approved_during_a_reload_meets_the_new_policy(bank, write_policy):
    def approver(_):
        write_policy(STRICTER)
        bank.executor.reload()
        return True

    assert bank.start(approver=approver).call("pay", {"amount": 200}).status is Status.DENIED


def test_a_running_call_ends_as_it_began_and_then_its_workers_go(make_executor, tmp_path):
    policy = "workdir: workspace\nfiles: {write: [.]}\ntools: {run_command: allow}"
    executor, folder = make_executor(policy), tmp_path / "workspace"
    old, script = executor.registry, "touch began; until test -e go; do sleep 0.05; done"
    with ThreadPoolExecutor() as threads:
        call = threads.submit(executor.start().call, "run_command", {"argv": ["sh", "-c", script]})
        try:
            wait_for((folder / "began").exists)
            between = executor.reload() or executor.registry
            executor.reload()
            wait_for(lambda: not between.close.alive)
            assert old.close.alive
        finally:
            (folder / "go").touch()
        assert call.result(60).value["exit_code"] == 0
    wait_for(lambda: not old.close.alive)


def test_reloads_drop_no_call(make_executor):
    executor, done = (
        make_executor("budget: {calls: 1000000}\ntools: {calculator: allow}"),
        threading.Event(),
    )

    def keep_calling():
        run, seen = executor.start(), set()
        while not (done.is_set() and seen):
            seen.add(run.call("calculator", {"expression": "1 + 1"}).content)
        return seen

    with ThreadPoolExecutor() as threads:
        callers = [threads.submit(keep_calling) for _ in range(2)]
        try:
            for _ in range(2):
                old = executor.registry
                executor.reload()
                wait_for(lambda old=old: not old.close.alive)
        finally:
            done.set()
        assert [caller.result() for caller in callers] == [{"2"}] * 2


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("default: ask", "default: ask\n    description: Other words.", True),
        ("20s", "90s", True),
        ("read: [docs], write: [out]", "read: [docs, out], write: [out/sub]", True),
        ("[docs/private]", "[docs/private, docs/more]", True),
        ('"*.one.test"', "api.one.test:443", True),
        (', "GET /b"', "", True),
        ("processes: 8", "processes: 4", True),
        ("processes: 8", "processes: 9", False),
        ("write: [out]", "write: [out, docs/more]", False),
        ("read: [docs]", "read: [.]", False),
        (", hide: [docs/private]", "", False),
        ('"*.one.test"', "one.test", False),
        ('"*.one.test"', '{host: "*.one.test", private: true}', False),
        (', requests: ["GET /a", "GET /b"]', "", False),
        ("default: ask", "default: ask\n    env: {MODE: live}", False),
        ("default: ask", "default: deny", False),
        ("  save:", "  other:", False),
    ],
)
def test_a_deploy_keeps_a_request_or_shows_that_it_is_void(
    make_executor, tmp_path, old, new, is_kept
):
    for folder in ("docs/private", "docs/more", "out/sub"):
        (tmp_path / "workspace" / folder).mkdir(parents=True)
    before = make_executor(WRITER)
    run, approvals = before.start(), Approvals(before.store)
    waiting = run.call("save", {"argv": ["true"]})
    after = make_executor(WRITER.replace(old, new))
    assert (approvals.get(waiting.id).void is None) == is_kept
    approvals.approve(waiting.id)
    assert after.resume(run.id).proceed(waiting.id).status == ("ok" if is_kept else "denied")


def test_a_rollback_takes_the_mark_off_again(bank, location, write_policy):
    waiting = bank.start().call("pay", {"amount": 200})
    for policy in (STRICTER, POLICY):
        write_policy(policy)
        bank.executor.reload()
        assert bool(bank.approvals.get(waiting.id).void) == (policy is STRICTER)


def test_another_policy_on_the_same_store_marks_nothing(bank, tmp_path):
    waiting = bank.start().call("pay", {"amount": 200})
    (tmp_path / "other.yaml").write_text("version: 1\ntools: {calculator: allow}")
    with type(bank.executor)(tmp_path / "other.yaml") as other:
        assert other.approvals.get(waiting.id).void is None


def test_asking_again_replaces_a_void_request(bank):
    run = bank.start()
    first = run.call("pay", {"amount": 200})
    second = (
        bank.open(POLICY + "    env: {MODE: live}\n").resume(run.id).call("pay", {"amount": 200})
    )
    assert bank.approvals.ids() == [second.id] != [first.id]
