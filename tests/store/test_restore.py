"""A store that is put back to an earlier state, moved or deleted."""

import os
import shutil
from pathlib import Path

import pytest

from sandbox import Status
from sandbox.audit import AuditLog
from sandbox.errors import StoreError
from sandbox.store import open_store, runs
from tests.store.postgres import shared_server


@pytest.fixture
def back_up(location, tmp_path, monkeypatch):
    """Copies the closed database with the database's own means. Gives what puts the copy back."""

    def copy():
        if location.startswith("postgres"):
            return shared_server().copy(location)
        shutil.copy(location, tmp_path / "backup.db")
        return lambda: shutil.copy(tmp_path / "backup.db", location)

    return copy


def test_a_restored_approval_does_not_pay_again(bank, back_up, cli):
    run = bank.start()
    waiting, other = (run.call("pay", {"amount": amount}) for amount in (200, 300))
    bank.approvals.approve(waiting.id)
    bank.approvals.approve(other.id, for_run=True)
    bank.executor.close()
    put_back = back_up()
    assert bank.open().resume(run.id).proceed(waiting.id).status is Status.OK
    bank.executor.close()
    put_back()

    with pytest.raises(StoreError, match="accept-restore"):
        bank.open()
    assert cli("audit", "verify").returncode == 1
    assert "2 requests and 1 allowance" in cli("store", "accept-restore").stdout
    resumed = bank.open().resume(run.id)
    assert resumed.proceed(waiting.id).status is Status.REJECTED
    assert resumed.call("pay", {"amount": 400}).status is Status.PENDING
    assert bank.paid == [("ann", 200)] and bank.log.verify().ok
    assert "untrusted" in [event.kind for event in runs.events(bank.executor.store.read, run.id)]
    assert "nothing to accept" in cli("store", "accept-restore").stderr


@pytest.mark.parametrize("how", ["deleted", "moved"])
def test_no_call_runs_once_the_files_are_gone(bank, tmp_path, how):
    run = bank.start()
    assert run.call("pay", {"amount": 1}).status is Status.OK
    store = Path(os.environ["SANDBOX_STORE"])
    for path in store.parent.glob("store.db*"):
        if how == "moved":
            shutil.move(path, tmp_path)
        elif path.is_file():
            path.unlink()
    assert run.call("pay", {"amount": 2}).status is Status.ERROR
    assert bank.paid == [("ann", 1)]


def test_a_closed_store_can_be_moved_with_its_key(bank, tmp_path):
    bank.start().call("balance")
    bank.executor.close()
    shutil.move(Path(os.environ["SANDBOX_STORE"]).parent, tmp_path / "moved")
    with open_store(tmp_path / "moved" / "store.db") as store:
        store.prepare_to_write()
        assert AuditLog(store).verify().ok
