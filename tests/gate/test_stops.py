import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandbox import Status
from sandbox.approvals import Stops
from sandbox.errors import RunError, SandboxError
from sandbox.models import ToolCall
from sandbox.store import open_store
from tests.gate.bank import SMALL, tamper, wait_for

NAPS = """
workdir: workspace
files: {write: [.]}
limits: {timeout: 100s}
tools:
  run_command: {default: allow, effects: false}
  other_command: {use: run_command, default: allow, effects: false}
"""


def nap(tool, name):
    """It leaves a file when it starts, and ends once there is a file named go."""
    script = f"touch {name}; until test -e go; do sleep 0.05; done; touch {name}.done"
    return ToolCall(tool, {"argv": ["sh", "-c", script]})


def test_a_stop_concerns_what_it_names_on_every_replica_until_it_is_lifted(bank, location):
    replica, operator = bank.open(), bank.open()
    acme = replica.start(context={"tenant": "acme", "user": "u"})
    other = replica.start(context={"tenant": "other", "user": "u"})

    def allowed():
        calls = [(acme, "pay", SMALL), (acme, "balance", {}), (other, "pay", SMALL)]
        return [run.call(name, arguments).status == "ok" for run, name, arguments in calls]

    for what, expected in [
        ({"run_id": acme.id}, [False, False, True]),
        ({"tool": "pay"}, [False, True, False]),
        ({"context": {"tenant": "acme"}}, [False, False, True]),
        ({"context": {"user": "u", "tenant": "other"}, "tool": "pay"}, [True, True, False]),
        ({}, [False, False, False]),
    ]:
        stop, paid = operator.stop(**what), len(bank.paid)
        assert (allowed(), len(bank.paid) - paid) == (expected, expected[0] + expected[2])
        assert acme.stopped == (None if expected[1] else stop)
        operator.lift(**what)
    assert allowed() == [True, True, True] and bank.log.verify().ok


def test_a_stop_is_not_hidden_by_an_earlier_one_for_another_tenant(bank):
    run = bank.start(context={"tenant": "acme"})
    bank.executor.stop(context={"tenant": "other"})
    assert run.call("pay", SMALL).status is Status.OK
    bank.executor.stop(context={"tenant": "acme"})
    assert run.call("pay", SMALL).status is Status.DENIED


def test_no_approval_allowance_or_request_gets_past_a_stop(bank, location):
    run = bank.start()
    done, approved = run.call("pay", SMALL, key="k"), run.call("pay", {"amount": 200})
    bank.approvals.approve(approved.id, for_run=True)
    bank.executor.stop(tool="pay", by="Omar")
    refused = [run.proceed(approved.id), run.call("pay", {"amount": 300})]
    refused.append(run.call("pay", {"amount": 1, "to": "boss"}))
    assert {(r.status, bank.log.call(r.id).stopped_by) for r in refused} == {("denied", "Omar")}
    assert (run.call("pay", SMALL, key="k"), len(bank.paid), run.pending) == (done, 1, [])


def test_a_stop_between_decision_and_start_still_counts(bank, location):
    run = bank.start()
    database = bank.executor.store.database

    def stop_first():
        del database.owner_id
        bank.executor.stop()
        return database.owner_id()

    database.owner_id = stop_first
    assert (run.call("pay", SMALL).status, bank.paid) == ("denied", [])


def test_a_stop_ends_its_running_calls_and_no_other_of_their_batch(
    make_executor, location, tmp_path
):
    folder, run = tmp_path / "workspace", make_executor(NAPS).start()
    with ThreadPoolExecutor() as threads, open_store() as elsewhere:
        batch = threads.submit(run.results, [nap("other_command", "b"), nap("run_command", "a")])
        try:
            wait_for(lambda: (folder / "a").exists() and (folder / "b").exists())
            Stops(elsewhere).stop(tool="run_command", by="Omar")
            wait_for(lambda: any("operator stopped" in event.text for event in run.events()))
        finally:
            (folder / "go").touch()
        assert [result.status for result in batch.result(60)] == ["ok", "error"]
    assert not (folder / "a.done").exists()


@pytest.mark.parametrize("how", ["stop", "close"])
def test_a_background_command_ends_with_its_run(make_executor, tmp_path, how):
    executor = make_executor(NAPS)
    os.mkfifo(pipe := tmp_path / "workspace" / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        run, argv = executor.start(), ["sh", "-c", "exec > pipe; echo; sleep 100"]
        assert run.call("run_command", {"argv": argv, "background": True}).status is Status.OK
        wait_for(reader.read)
        assert reader.read() is None  # the command holds the other end
        executor.stop(run_id=run.id) if how == "stop" else run.close()
        wait_for(lambda: reader.read() == b"")


def test_a_stop_whose_record_is_damaged_holds_and_can_be_lifted(bank):
    run = bank.start()
    bank.executor.stop(tool="pay")
    tamper(bank.executor.store, "UPDATE records SET body = '{}' WHERE kind = 'stop'")
    assert run.call("pay", SMALL).status is Status.DENIED
    assert bank.executor.lift(tool="pay")[0].by == "an altered record"


def test_a_missing_value_does_not_come_to_mean_everything(bank):
    executor = bank.open()
    for what in ({"run_id": None}, {"tool": ""}, {"context": {}}, {"context": None}):
        with pytest.raises(SandboxError, match="must not be empty"):
            executor.stop(**what)
    with pytest.raises(RunError):
        executor.stop(run_id="run_mistyped")
    assert executor.stops.list() == []


def test_an_operator_of_one_tenant_stops_and_lifts_nothing_of_another(bank):
    other = bank.start(context={"tenant": "other"})
    acme = Stops(bank.executor.store, {"tenant": "acme"})
    assert acme.stop().context == {"tenant": "acme"}
    for what in ({"run_id": other.id}, {"context": {"tenant": "other"}}):
        with pytest.raises(SandboxError):
            acme.stop(**what)
    assert other.call("pay", SMALL).status is Status.OK
    with pytest.raises(SandboxError, match="No such stop"):
        acme.lift(bank.executor.stop().id)


def test_a_caller_who_loses_permission_loses_the_rest_of_the_batch(bank):
    run, calls = bank.start(), [ToolCall("pay", {"amount": n}) for n in (1, 2, 3)]
    results = run.results(calls, key="k", permitted=lambda: not bank.paid)
    assert [result.status for result in results] == ["ok", "denied", "denied"]
    assert [result.status for result in run.results(calls, key="k")] == ["ok"] * 3
    assert len(bank.paid) == 3


@pytest.mark.slow
def test_the_command(bank, cli):
    run = bank.start(context={"tenant": "acme"})
    assert cli("stop").returncode == 2
    tenant = ("--context", '{"tenant": "acme"}')
    assert cli("stop", *tenant, "--by", "Omar", "--reason", "A leak.").returncode == 0
    assert (run.call("pay", SMALL).status, run.stopped.by) == ("denied", "Omar")
    assert json.loads(cli("stop", "--list", "--json").stdout)[0]["reason"] == "A leak."
    assert cli("stop", *tenant, "--lift").returncode == 0
    assert run.call("pay", SMALL).status is Status.OK


@pytest.mark.slow
def test_quorums_withdrawals_and_stops_hold_while_their_processes_are_killed(location, tmp_path):
    command = [sys.executable, "-m", "tests.gate.kills", str(tmp_path)]
    seen = json.loads(subprocess.check_output(command, timeout=110))
    assert seen["faults"] == [] and min(seen["counts"].values()) > 0, seen
