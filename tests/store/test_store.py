import os
import resource
import signal
import sqlite3
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from sandbox import Status, tool
from sandbox.audit import AuditLog
from sandbox.errors import StoreError
from sandbox.models import ToolCall
from sandbox.store import Statement, database, open_store, schema, signer
from sandbox.store import sqlite as sqlite_store
from tests.gate.bank import tamper
from tests.store.postgres import Server


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_files_are_private_whatever_the_umask(bank, tmp_path):
    umask = os.umask(0)
    try:
        bank.start(store=tmp_path / "new" / "store.db").call("balance")
        bank.executor.store.sign()
        bank.log.verify()
    finally:
        os.umask(umask)
    paths = [tmp_path / "new", *(tmp_path / "new").rglob("*")]
    assert {"store.db-wal", "store.db.key", "store.db.head"} < {path.name for path in paths}
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_the_default_store_is_in_the_state_folder_and_keys_can_live_apart(monkeypatch, tmp_path):
    monkeypatch.delenv("SANDBOX_STORE")
    monkeypatch.setenv("SANDBOX_KEYS", str(tmp_path / "keys"))
    with open_store() as store:
        store.prepare_to_write()
        assert Path(store.name).is_relative_to(os.environ["XDG_STATE_HOME"])
        assert os.listdir(tmp_path / "keys") == ["store.db.key"]
        assert tmp_path / "keys" in store.protected


def test_what_is_not_a_store_is_refused_and_left_alone(tmp_path):
    other = sqlite3.connect(tmp_path / "app.db")
    other.execute("CREATE TABLE customers (name)")
    other.close()
    (tmp_path / "notes.txt").write_text("Not a database. " * 100)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for location in (*before, tmp_path, tmp_path / "notes.txt" / "a", ":memory:", "mysql://x"):
        with pytest.raises(StoreError):
            open_store(location)
    with pytest.raises(StoreError, match="no store"):
        open_store(tmp_path / "mistyped.db", create=False)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_no_message_holds_the_databases_password(postgres_url):
    wrong = postgres_url.replace("test:", "test:hunter2")
    for url in (wrong, wrong.replace("hunter2", "hunter2%zz")):
        with pytest.raises(StoreError) as error:
            open_store(url)
        assert "hunter2" not in str(error.value)


def test_a_store_is_migrated_and_a_newer_format_is_refused(bank, location, monkeypatch):
    result = bank.start().call("balance")
    bank.executor.close()
    with monkeypatch.context() as newer:
        step = ("CREATE TABLE added (n {integer})", "INSERT INTO added VALUES (1)")
        newer.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, (*step, "NOT SQL")])
        with pytest.raises(StoreError):
            open_store()
        schema.MIGRATIONS[-1] = step
        for _ in range(2):
            with open_store() as store:
                assert store.database.read("SELECT n FROM added") == [(1,)]
                assert AuditLog(store).call(result.id).status == "ok"
    with pytest.raises(StoreError, match=r"has format \d+.* Upgrade"):
        open_store()


def test_a_locked_store_stops_the_call(bank, location, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE", 0.2)
    run = bank.start()
    with open_store() as other, other.database.transaction():
        result = run.call("pay", {"amount": 1})
        assert run.deny(ToolCall("pay", {}), "No.").status is Status.ERROR
    assert (result.status, bank.paid) == (Status.ERROR, [])
    assert "did not run" in result.content
    assert run.call("pay", {"amount": 1}).status is Status.OK


def test_a_full_disk_stops_the_call(bank):
    run = bank.start()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # every write to a file now fails
    try:
        result = run.call("pay", {"amount": 1})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (result.status, bank.paid) == (Status.ERROR, [])
    assert run.call("pay", {"amount": 1}).status is Status.OK
    assert bank.log.verify().ok


def test_an_outcome_that_cannot_be_written_is_withheld_and_written_later(
    make_executor, location, monkeypatch
):
    monkeypatch.setattr(database, "PATIENCE", 0.2)
    monkeypatch.setattr(signer, "INTERVAL", 0.01)

    @tool
    def jam() -> str:
        """Locks the store."""
        lock.__enter__()
        return "the result"

    executor = make_executor("tools: {jam: {default: allow, runs_in: host}}", jam)
    run = executor.start()
    with open_store() as other:
        lock = other.database.transaction()
        result = run.call("jam")
        lock.__exit__(None, None, None)
    assert result.status is Status.ERROR and "Do not repeat" in result.content
    eventually(lambda: AuditLog(executor.store).call(result.id).content == "the result")


def test_a_start_whose_commit_went_unanswered_is_closed(bank, location, monkeypatch):
    run = bank.start()
    connection = bank.executor.store.database._calls.connection
    real = connection.run

    def lose_the_answer(statements):
        rows = real(statements)
        if database.COMMIT in statements:
            monkeypatch.undo()
            raise OSError("connection lost")
        return rows

    bank.executor.store.signer.stop()
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.setattr(connection, "run", lose_the_answer)
    result = run.call("pay", {"amount": 1})
    bank.executor.store.sign()
    assert (result.status, bank.log.call(result.id).status, bank.paid) == ("error", "error", [])


def test_only_effects_and_approvals_wait_for_the_disk(bank):
    run = bank.start()
    store = bank.executor.store
    store.signer.stop()
    connection, levels = store.database._calls.connection, []
    real = connection.run

    def spy(statements):
        if database.COMMIT in statements:
            [[(level,)]] = real([Statement("PRAGMA synchronous")])
            levels.append({1: "normal", 2: "full"}[level])
        return real(statements)

    connection.run = spy
    run.call("balance")
    run.call("pay", {"amount": 1})
    assert levels == ["normal", "normal", "full", "normal"]
    levels.clear()
    waiting = run.call("pay", {"amount": 200})
    bank.approvals.approve(waiting.id)
    run.proceed(waiting.id)
    assert levels[:3] == ["full"] * 3 and levels[-1] == "normal"


def test_the_log_is_signed_and_the_wal_folded_in_the_background(bank, monkeypatch):
    monkeypatch.setattr(signer, "INTERVAL", 0.01)
    monkeypatch.setattr(sqlite_store, "WAL_SIZE", 200_000)
    run = bank.start()
    for _ in range(50):
        run.call("balance")
    eventually(lambda: bank.log.verification().signed == bank.log.position())

    def is_folded():
        run.call("balance")  # the file shrinks at the first commit after a fold
        return os.path.getsize(bank.executor.store.name + "-wal") < 2 * 200_000

    eventually(is_folded)


def test_a_program_that_never_closes_its_executor_still_signs(write_policy):
    script = "import sys, sandbox; sandbox.Executor(sys.argv[1]).start('hello')"
    policy = write_policy("tools: {calculator: allow}")
    subprocess.run([sys.executable, "-c", script, policy], check=True, timeout=60)
    with open_store() as store:
        assert AuditLog(store).verify().signed == 2


def test_a_clock_set_back_keeps_the_order(bank, monkeypatch):
    run = bank.start()
    first = run.call("balance")
    clock = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: clock() - 3600 * 10**9)
    second = run.call("balance")
    assert [call.id for call in bank.log.oldest()] == [first.id, second.id]


@pytest.mark.slow
def test_calls_stop_while_postgresql_is_down_and_go_on_after_its_restart(bank):
    server = Server()
    try:
        run = bank.start(store=server.new_database())
        waiting = run.call("pay", {"amount": 200})
        bank.approvals.approve(waiting.id)
        server.stop()
        server.start()
        assert run.call("pay", {"amount": 1}).status is Status.OK
        server.stop()
        assert run.call("pay", {"amount": 2}).status is Status.ERROR
        assert run.proceed(waiting.id).status is Status.ERROR
        server.start()
        assert run.proceed(waiting.id).status is Status.OK
        assert bank.paid == [("ann", 1), ("ann", 200)] and bank.log.verify().ok
        bank.executor.close()
    finally:
        server.remove()


def test_a_request_whose_row_is_gone_ends(bank):
    run = bank.start()
    waiting = run.call("pay", {"amount": 200})
    tamper(bank.executor.store, "DELETE FROM requests")
    assert run.proceed(waiting.id).status is Status.REJECTED
