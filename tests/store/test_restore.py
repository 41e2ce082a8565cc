"""A store that is put back to an earlier state, moved or deleted."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from sandbox import Status, audit
from sandbox.audit import AuditLog, Query
from sandbox.errors import StoreError
from sandbox.store import open_store, restore, runs
from tests.store.postgres import shared_server
from tests.store.test_formats import assert_sound, exported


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


@pytest.mark.slow
def test_a_backup_made_while_calls_run_is_a_store_that_verifies(bank, location, tmp_path):
    run, done = bank.start(), threading.Event()

    def call():
        while not done.is_set():
            assert run.call("balance").status is Status.OK

    with ThreadPoolExecutor() as threads, open_store() as store:
        callers = [threads.submit(call) for _ in range(2)]
        try:
            counts = [restore.back_up(store, tmp_path / f"{n}.db") for n in range(3)]
        finally:
            done.set()
        key = store.key.public
    assert [each.result() for each in callers] and counts[0] < counts[2]
    for number, count in enumerate(counts):
        with open_store(tmp_path / f"{number}.db", create=False) as copy:
            report = AuditLog(copy).verify(key)
        assert (report.ok, report.records) == (True, count)
    assert sorted(path.name for path in tmp_path.glob("0.db*")) == ["0.db", "0.db.head"]
    assert (tmp_path / "0.db").stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_restore_stops_an_open_executor_until_it_is_accepted(bank, location, cli):
    run = bank.start()
    run.transcript.append(["kept"])
    waiting = run.call("pay", {"amount": 200})
    bank.approvals.approve(waiting.id)
    assert cli("store", "backup", "backup.db").returncode == 0
    assert "exists" in cli("store", "backup", "backup.db").stderr
    assert run.proceed(waiting.id).status is Status.OK
    new_key = audit.rotate_key(bank.executor.store)
    bank.log.index()
    cursor = bank.log.cursor()

    assert "accept-restore" in cli("store", "restore", "backup.db").stderr
    assert (run.proceed(waiting.id).status, run.call("balance").status) == ("error", "error")
    assert cli("store", "accept-restore").returncode == 0
    assert run.proceed(waiting.id).status is Status.REJECTED
    later = run.call("balance")
    assert (later.status, len(bank.paid), run.transcript.load()) == ("ok", 1, ["kept"])
    assert [call.id for call in bank.log.oldest(after=cursor)] == [waiting.id, later.id]
    assert bank.executor.store.key.public == new_key
    assert_sound(bank.executor.store, new_key)
    assert b'"kind":"restore"' in exported(bank.executor.store, after=cursor)


@pytest.mark.slow
def test_a_backup_moves_a_store_to_another_database(bank, postgres_url, cli, tmp_path, monkeypatch):
    paid = bank.start().call("pay", {"amount": 1, "to": "Okafor"})
    cli("store", "backup", "backup.db")
    monkeypatch.setenv("SANDBOX_STORE", postgres_url)
    monkeypatch.setenv("SANDBOX_KEYS", str(tmp_path))
    assert "is missing" in cli("store", "restore", "backup.db").stderr
    (tmp_path / "postgres.key").write_text("ab" * 32)
    assert "does not verify" in cli("store", "restore", "backup.db").stderr
    shutil.copy(bank.executor.store.database.key_file, tmp_path / "postgres.key")
    assert cli("store", "restore", "backup.db").returncode == 0
    with pytest.raises(StoreError, match="accept-restore"):
        bank.open()
    cli("store", "accept-restore")
    assert bank.start().call("balance").status is Status.OK
    assert [call.id for call in bank.log.newest(Query(text="okafor"))] == [paid.id]
    assert bank.log.verify().ok


def test_a_read_only_copy_can_be_listed_and_verified(bank, tmp_path, monkeypatch):
    run = bank.start()
    run.call("pay", {"amount": 200, "to": "Okafor"})
    bank.executor.close()
    folder = shutil.copytree(bank.executor.store.database.path.parent, tmp_path / "copy")
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    # Root may write anywhere, and a test cannot mount a folder read-only.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with open_store(folder / "store.db") as store:
        assert AuditLog(store).count(Query(text="okafor")) == 1 and AuditLog(store).verify().ok
        with pytest.raises(StoreError, match="read-only"):
            store.prepare_to_write()
    assert {path: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before
