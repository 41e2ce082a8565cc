import asyncio
import os
import time

import psutil
import pytest

from sandbox import Status, tool
from sandbox.audit import AuditLog
from sandbox.gate import gate


def test_an_async_approver_runs_on_the_callers_loop_which_stays_free(bank):
    async def main():
        asked, answered = asyncio.Event(), asyncio.Event()

        async def approver(request):
            asked.set()
            return await answered.wait()

        run = bank.start(approver=approver)
        call = asyncio.create_task(run.acall("pay", {"amount": 200}))
        await asked.wait()
        assert (await run.acall("balance")).value == 0
        answered.set()
        return await call

    assert asyncio.run(main()).status is Status.OK
    assert bank.paid == [("ann", 200)]


def test_the_sync_gate_works_inside_a_running_loop_with_an_async_approver(bank):
    async def approver(request):
        return True

    async def main():
        return bank.start(approver=approver).call("pay", {"amount": 200})

    assert asyncio.run(main()).status is Status.OK


def test_the_async_twins_take_keys_and_proceed(bank):
    sent = [{"id": "a", "function": {"name": "pay", "arguments": '{"amount": 200}'}}]
    run = bank.start()

    async def main():
        await run.aexecute(sent, key="k")
        [waiting] = run.pending
        bank.approvals.approve(waiting.id)
        return await run.aproceed(waiting.id), await run.aexecute(sent, key="k")

    result, [message] = asyncio.run(main())
    assert result.content == message["content"] == "Paid 200 to ann."
    assert len(bank.paid) == 1


def test_cancelling_ends_the_worker_and_the_record_says_so(make_executor, tmp_path):
    @tool
    def linger() -> None:
        """Says which process it is, and stays."""
        with open("pid", "a") as file:
            file.write(f"{os.getpid()}\n")
        time.sleep(20)

    executor = make_executor(
        "workdir: workspace\ntools: {linger: {default: allow, files: {write: [.]}}}", linger
    )
    pid = tmp_path / "workspace" / "pid"

    async def main():
        sent = [{"id": name, "function": {"name": "linger", "arguments": "{}"}} for name in "ab"]
        call = asyncio.create_task(executor.start().aexecute(sent))
        while not (pid.exists() and pid.read_text()):
            assert not call.done()
            await asyncio.sleep(0.01)
        worker = psutil.Process(int(pid.read_text()))
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        return worker

    worker = asyncio.run(main())
    assert psutil.wait_procs([worker], timeout=5)[1] == []
    [logged] = AuditLog(executor.store).oldest()
    assert (logged.status, logged.cancelled) == ("error", True)
    assert len(pid.read_text().split()) == 1


def test_cancelling_during_approval_leaves_the_request_waiting(bank):
    async def main():
        asked = asyncio.Event()

        async def approver(request):
            asked.set()
            await asyncio.sleep(20)
            return True

        call = asyncio.create_task(bank.start(approver=approver).acall("pay", {"amount": 200}))
        await asked.wait()
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call

    asyncio.run(main())
    assert (len(bank.approvals.list()), bank.paid) == (1, [])


def test_past_the_bound_calls_are_turned_away_and_logged_and_may_be_repeated(bank, monkeypatch):
    monkeypatch.setattr(gate, "MAX_BATCHES", 3)
    run = bank.start()

    async def main():
        calls = (run.acall("pay", {"amount": n}, key=str(n)) for n in range(5))
        with (
            bank.executor.store.database.transaction()
        ):  # so that none ends before the last has arrived
            results = asyncio.gather(*calls)
            await asyncio.sleep(0)
        return [result.status for result in await results]

    assert asyncio.run(main()) == ["ok"] * 3 + ["limit"] * 2
    assert bank.log.stats().total.statuses == {"ok": 3, "limit": 2}
    assert asyncio.run(run.acall("pay", {"amount": 4}, key="4")).status is Status.OK
