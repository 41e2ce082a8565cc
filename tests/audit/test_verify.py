import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import pytest

from sandbox.audit import AuditLog
from sandbox.errors import StoreError
from sandbox.store import Change, Entry, open_store, signer
from sandbox.store.records import select
from tests.gate.bank import tamper

LAST = 18


@pytest.fixture
def store(bank, location):
    """Three runs of six records each, signed after each run."""
    for _ in range(3):
        run = bank.start()
        run.call("pay", {"amount": 1})
        run.call("balance")
        bank.executor.close()
    with open_store() as store:
        report = AuditLog(store).verify()
        assert (report.ok, report.records, report.signed) == (True, LAST, LAST)
        yield store


def first_bad(store, **options):
    report = AuditLog(store).verify(**options)
    assert not report.ok and report.problem
    return report.first_bad


def recompute(store):
    """What someone can do who has the database and the source code, but not the key."""
    for record in select(store.database.read, "1 = 1 ORDER BY seq"):
        tamper(
            store, "UPDATE records SET hash = ? WHERE seq = ?", record.computed_hash(), record.seq
        )


def copy_record(store, seq, to):
    [record] = select(store.database.read, "seq = ?", seq)
    tamper(store, f"INSERT INTO records VALUES ({','.join('?' * 14)})", to, *astuple(record)[1:14])


@pytest.mark.parametrize(
    "change",
    [
        "body = replace(body, 'ann', 'bob')",
        "time = time + 1",
        "kind = 'answer'",
        "run_id = 'run_other'",
        "call_id = 'call_other'",
        "tool = 'balance'",
        "status = 'denied'",
        "hash = seal",
        "writer = 'other'",
        "writer = ''",
        "number = number + 1",
        "salt = ''",
        "erased = hash",
    ],
)
def test_an_edit_to_any_column_is_found(store, change):
    tamper(store, f"UPDATE records SET {change} WHERE seq = 9")
    assert first_bad(store) == 9


@pytest.mark.parametrize(
    ("gone", "expected"),
    [("seq = 9", 9), ("seq = 1", 1), ("seq BETWEEN 7 AND 12", 7), ("seq > 12", 13), ("seq > 0", 1)],
    ids=["record", "first", "run", "tail", "all"],
)
def test_a_removal_is_found_though_its_checkpoints_go_too(store, gone, expected):
    tamper(store, f"DELETE FROM records WHERE {gone}")
    tamper(store, f"DELETE FROM checkpoints WHERE {gone}")
    assert first_bad(store) == expected


def test_swapped_records_are_found(store):
    for old, new in ((9, 99), (10, 9), (99, 10)):
        tamper(store, "UPDATE records SET seq = ? WHERE seq = ?", new, old)
    assert first_bad(store) == 9


@pytest.mark.parametrize("place", [-5, 0, LAST + 1])
def test_an_inserted_record_is_found_even_with_a_fitting_hash(store, place):
    copy_record(store, 4, place)
    assert first_bad(store) == place
    recompute(store)
    assert first_bad(store) == place


def test_a_recomputed_chain_is_found_at_its_first_record(store):
    tamper(store, "UPDATE records SET body = replace(body, 'ann', 'bob') WHERE seq = 9")
    recompute(store)
    tamper(store, "DELETE FROM checkpoints")
    assert first_bad(store) == 9


def test_a_record_added_under_another_key_is_found(store, tmp_path):
    with open_store(tmp_path / "other.db") as other, open_store() as forger:
        forger.database.key_file = other.keys._database.key_file
        forger.database.head_file = tmp_path / "forger.head"
        tamper(forger, "UPDATE signer SET key = ?", other.key.public)
        forger.commit(Change([Entry("user", "run_any", {"text": "Pay me."})]))
        forged = signer.next_checkpoint(
            forger.read, other.key, signer.last_checkpoint(forger.read), 99
        )
        tamper(forger, signer.ADD_CHECKPOINT, *forged)
    assert first_bad(store) == LAST + 1
    with open_store() as reopened:
        assert not AuditLog(reopened).verify().ok
        assert first_bad(reopened, key=store.key.public) == LAST + 1


def test_the_public_key_alone_checks_what_is_signed(store, tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBOX_KEYS", str(tmp_path))
    shutil.copy(store.database.head_file, tmp_path)
    with open_store() as elsewhere:
        log = AuditLog(elsewhere)
        assert first_bad(elsewhere, key="ab" * 32) == 1
        assert log.verification().last is None
        assert "--key" in log.verify().problem
        report = log.verify(store.key.public)
        assert (report.ok, report.signed) == (True, LAST)
        tamper(store, "UPDATE records SET body = replace(body, 'ann', 'bob') WHERE seq = 9")
        recompute(store)
        assert first_bad(elsewhere, key=store.key.public) == 7


def test_a_forged_checkpoint_is_found(store):
    tamper(store, "UPDATE checkpoints SET signature = hash || hash WHERE seq = 12")
    assert "forged" in AuditLog(store).verify().problem


def test_writing_on_does_not_heal_a_cut(store, bank):
    for table in ("records", "checkpoints"):
        tamper(store, f"DELETE FROM {table} WHERE seq > 12")
    with pytest.raises(StoreError, match="lost records"):
        bank.start()
    assert first_bad(store) == 13
    assert AuditLog(store).verification().problem


def test_a_waiting_call_taken_off_its_list_is_found(store, bank):
    bank.start().call("pay", {"amount": 200})
    tamper(store, "DELETE FROM requests")
    assert first_bad(store) == LAST + 3


@pytest.mark.parametrize("location", ["sqlite"], indirect=True)
class TestSqlite:
    @pytest.mark.parametrize("change", ["time = 'noon'", "body = x'00'", "tool = x'00'"])
    def test_a_value_of_another_type_is_found(self, store, change):
        tamper(store, f"UPDATE records SET {change} WHERE seq = 9")
        assert first_bad(store) == 9

    @pytest.mark.parametrize("file", ["key_file", "head_file"])
    def test_a_missing_key_or_head_is_found(self, store, file):
        getattr(store.database, file).unlink()
        with open_store() as reopened:
            assert "missing" in AuditLog(reopened).verify().problem

    def test_an_index_that_hides_a_record_is_found(self, store):
        [(honest,)] = store.database.read(
            "SELECT sql FROM sqlite_master WHERE name = 'records_by_status'"
        )
        tamper(store, "DROP INDEX records_by_status")
        tamper(store, f"{honest} AND seq <> 10")
        tamper(store, "PRAGMA writable_schema = ON")
        tamper(store, "UPDATE sqlite_master SET sql = ? WHERE name = 'records_by_status'", honest)
        with open_store() as reopened:
            assert "index" in AuditLog(reopened).verify().problem


def test_no_alarm_while_others_write_and_sign(bank, location, monkeypatch):
    monkeypatch.setattr(signer, "INTERVAL", 0.001)
    runs = [bank.start(approver=lambda _: True) for _ in range(3)]

    def write(run):
        return {run.call("pay", {"amount": 98 + n % 4}).status for n in range(60)}

    with ThreadPoolExecutor(3) as threads, open_store() as store:
        writers = [threads.submit(write, run) for run in runs]
        problems = [AuditLog(store).verify().problem]
        while not all(writer.done() for writer in writers):
            problems.append(AuditLog(store).verify().problem)
    assert set(problems) == {None} and [writer.result() for writer in writers] == [{"ok"}] * 3


def test_the_state_of_verification_is_remembered(store):
    log = AuditLog(store)
    state = log.verification()
    assert (state.records, state.signed, state.problem, state.last.ok) == (LAST, LAST, None, True)
    tamper(store, "DELETE FROM records WHERE seq = 3")
    log.verify()
    assert log.verification().last.first_bad == 3
