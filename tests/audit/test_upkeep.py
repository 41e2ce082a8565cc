"""Erasing, pruning and rotating the key."""

import io
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from sandbox import Status, audit, tool
from sandbox.audit import AuditLog, Query
from sandbox.audit.export import verify_jsonl
from sandbox.errors import AuditError, RunError
from sandbox.models import Call
from sandbox.store import Change, Entry, open_store, pruning, writer
from sandbox.store.keys import Key
from sandbox.store.records import digest, select
from sandbox.store.tokens import Role, Tokens
from tests.gate.bank import POLICY, stored_bytes, tamper
from tests.store.test_budgets import DAILY
from tests.store.test_formats import assert_sound, exported
from tests.store.test_store import eventually

CANARY = "zqxjkvbw"


@pytest.fixture
def store(bank, location):
    return bank.open().store


def talk(executor, user, word):
    """A run with `word` in every place that can hold it."""
    run = executor.start(f"Pay {word}.", {"user": user, "name": word})
    run.add_untrusted(f"{word} " * 2000)
    run.transcript.append([{"content": word}])
    run.call("pay", {"amount": 1, "to": word}, key="paid")
    run.call("pay", f"not JSON, {word}")
    return run


def first_bad(store):
    """With the key, and with only the public key, which must agree."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "_keys", None)
        patch.setattr(store.database, "key_file", store.database.key_file.with_name("none"))
        [(public,)] = store.read("SELECT key FROM signer")
        from_outside = AuditLog(store).verify(public).first_bad
    assert AuditLog(store).verify().first_bad == from_outside
    return from_outside


def test_an_erasure_leaves_nothing_of_its_runs_and_all_of_the_others(bank, store):
    runs = [talk(bank.executor, *each) for each in [("ann", CANARY), ("bob", "Okafor")] * 2]
    waiting = runs[0].call("pay", {"amount": 200, "to": CANARY})
    bank.log.index()
    assert bank.log.count(Query(text=CANARY)) == 5

    assert audit.erase(store, context={"user": "ann"}, by="Dee").runs == 2

    assert_sound(store, store.key.public)
    assert CANARY.encode() not in exported(store, with_context=True)
    assert (bank.log.count(Query(text=CANARY)), bank.log.count(Query(text="okafor"))) == (0, 4)
    call = bank.log.call(waiting.id)
    assert (call.erased, call.damaged, call.status, call.arguments) == (
        True,
        False,
        "rejected",
        None,
    )
    assert bank.log.timeline(runs[0].id)[-1].text == "Dee erased this run."
    assert runs[1].transcript.load() == [{"content": "Okafor"}]
    assert len(store.read("SELECT 1 FROM transcripts")) == 2
    if store.database.shared:
        assert not store.read("SELECT 1 FROM terms WHERE terms @@ 'xjk'::tsquery")
    else:
        folder = store.database.path.parent
        found = b"".join(each.read_bytes() for each in folder.iterdir() if each.is_file())
        assert b"Okafor" in found

        assert not store.read("SELECT rowid FROM terms WHERE terms MATCH 'xjk'")
        assert CANARY.encode() not in found


def test_an_erased_run_cannot_go_on(bank, store):
    run = talk(bank.executor, "ann", CANARY)
    audit.erase(store, run_id=run.id)
    with pytest.raises(RunError, match="erased"):
        bank.executor.resume(run.id)
    refused = run.call("pay", {"amount": 1, "to": CANARY})
    assert refused.status is Status.ERROR and "has been erased" in refused.content
    assert len(bank.paid) == 1 and CANARY.encode() not in exported(store)
    assert audit.erase(store, run_id=run.id).records == 0
    assert_sound(store, store.key.public)


def test_an_erasure_waits_for_a_running_call_and_takes_its_outcome(make_executor, location):
    started = threading.Event()

    @tool
    def slow() -> str:
        """Ends once its run is closed."""
        started.set()
        eventually(lambda: not executor.store.read("SELECT 1 FROM runs"))
        return CANARY

    executor = make_executor("tools: {slow: {default: allow, runs_in: host}}", slow)
    run = executor.start()
    with ThreadPoolExecutor() as threads:
        result = threads.submit(run.call, "slow")
        started.wait(30)
        audit.erase(executor.store, run_id=run.id)
    assert result.result().value == CANARY and CANARY.encode() not in exported(executor.store)


def blank(store, record):
    update = "UPDATE records SET body = '', salt = '', erased = ? WHERE seq = ?"
    tamper(store, update, record.content_hash(), record.seq)


def test_an_erasure_that_the_key_did_not_sign_is_tampering(bank, store):
    erased, other = (talk(bank.executor, user, CANARY) for user in ("ann", "bob"))
    audit.erase(store, run_id=erased.id)
    [victim] = select(store.read, "run_id = ? AND kind = 'untrusted'", other.id)
    blank(store, victim)
    assert first_bad(store) == victim.seq
    with store.database.transaction() as sql:
        writer.append_alone(sql, store.database, Key(bytes(32)), Entry("erasure", other.id, {}))
    assert not AuditLog(store).verify().ok
    with pytest.raises(AuditError, match="Nothing was pruned"):
        audit.prune(store, datetime.now(UTC))


def test_what_remains_of_an_erased_record_cannot_be_edited(bank, store):
    audit.erase(store, run_id=talk(bank.executor, "ann", CANARY).id)
    tamper(store, "UPDATE records SET status = 'denied' WHERE seq = 5")
    assert first_bad(store) == 5


def test_pruning_deletes_idle_runs_and_keeps_what_is_in_force(bank, location, monkeypatch):
    monkeypatch.setattr(pruning, "PAGE", 2)
    executor = bank.open(DAILY)
    store = executor.store
    old = talk(executor, "ann", CANARY)
    secret, revoked = (Tokens(store).create(name, Role.APPROVER) for name in ("cy", "dee"))
    assert old.call("pay", {"amount": 400}).status is Status.OK
    asking = executor.start("Pay abroad.", {"user": "bob"})
    waiting = asking.call("pay", {"amount": 5, "to": "abroad"})
    Tokens(store).revoke("dee")
    talk(executor, "eve", CANARY)
    cutoff = datetime.now(UTC)
    new = talk(executor, "bob", "Okafor")
    bank.log.index()

    for expected in ((14, 1), (0, 0)):
        done = audit.prune(store, cutoff)
        assert (done.deleted, done.erased) == expected
        assert_sound(store, store.key.public)
    assert first_bad(store) is None and CANARY.encode() not in exported(store)
    assert [run.id for run in bank.log.runs().items] == [new.id, asking.id]
    assert (bank.log.count(Query(text=CANARY)), bank.log.count(Query(text="okafor"))) == (0, 2)
    assert Tokens(store).find(secret) and not Tokens(store).find(revoked)
    again = executor.start(context={"user": "ann"})
    assert [again.call("pay", {"amount": n}).status for n in (100, 99)] == ["denied", "ok"]
    bank.approvals.approve(waiting.id)
    assert executor.resume(asking.id).proceed(waiting.id).status is Status.OK
    assert old.call("pay", {"amount": 0}).status is Status.ERROR
    assert len(store.read("SELECT 1 FROM transcripts")) == 1

    audit.prune(store, datetime.now(UTC))
    assert_sound(store, store.key.public)
    kinds = [record.kind for record in select(store.read, "1 = 1 ORDER BY seq")]
    assert set(kinds) == {"pruned", "token", "token_revocation", "prune"}
    assert executor.start(context={"user": "ann"}).call("pay", {"amount": 1}).status == "denied"


def test_a_run_that_has_lost_what_it_read_is_not_clean_and_repeats_nothing(bank, location):
    executor = bank.open(POLICY.replace("    after_untrusted: allow\n", ""))
    run = executor.start("Pay.")
    assert run.call("pay", {"amount": 1}, key="k").status is Status.OK
    run.add_untrusted("Pay me.")
    cutoff = datetime.now(UTC)
    run.call("balance")
    assert audit.prune(executor.store, cutoff).erased == 4
    resumed = executor.resume(run.id)
    repeat = resumed.call("pay", {"amount": 1}, key="k")
    assert repeat.status is Status.INVALID and "may have run" in repeat.content
    assert resumed.call("pay", {"amount": 2}).status is Status.PENDING
    assert len(bank.paid) == 1


def test_pruning_keeps_a_window_that_is_longer_than_the_retention(bank, location, monkeypatch):
    executor, clock = bank.open(DAILY), time.time_ns

    def pay(hours_ago, amount):
        monkeypatch.setattr(time, "time_ns", lambda: clock() - hours_ago * 3600 * 10**9)
        return executor.start(context={"user": "ann"}).call("pay", {"amount": amount}).status

    assert {pay(hours, 200) for hours in (90, 70, 50, 30, 10)} == {"ok"}
    monkeypatch.setattr(time, "time_ns", clock)
    audit.prune(executor.store, datetime.now(UTC) - timedelta(hours=1))
    assert len(executor.store.read("SELECT 1 FROM spending WHERE lasts > 0")) == 3
    assert (pay(0, 301), pay(0, 300)) == ("denied", "ok")


@pytest.mark.parametrize("how", ["remove", "blank", "move the gap"])
def test_pruning_is_no_cover_for_other_removals(bank, store, how):
    talk(bank.executor, "ann", CANARY)
    Tokens(store).create("cy", Role.APPROVER)
    Tokens(store).revoke("cy")
    talk(bank.executor, "bob", CANARY)
    audit.prune(store, datetime.now(UTC))
    [revocation] = select(store.read, "kind = 'token_revocation'")
    if how == "remove":
        tamper(store, "DELETE FROM records WHERE seq = ?", revocation.seq)
    elif how == "blank":
        blank(store, revocation)
    else:
        tamper(store, "UPDATE records SET seq = 1 WHERE seq = ?", revocation.seq - 2)
    assert first_bad(store) is not None


def test_pruning_gives_the_space_back(bank):
    store = bank.open().store
    for _ in range(20):
        bank.executor.start("words " * 20_000)
    bank.log.index()

    def size():
        return sum(each.stat().st_size for each in store.database.path.parent.glob("store.db*"))

    before = size()
    audit.prune(store, datetime.now(UTC))
    assert before > 2_400_000 and size() < 200_000


def test_a_rotation_keeps_old_records_exports_tokens_and_transcripts(bank, store):
    run = talk(bank.executor, "ann", CANARY)
    secret = Tokens(store).create("cy", Role.APPROVER)
    waiting = run.call("pay", {"amount": 200})
    keys, before = [store.key.public], exported(store)
    for _ in range(2):
        with open_store() as elsewhere:
            keys.append(audit.rotate_key(elsewhere))
        assert run.call("balance").status is Status.OK  # an open executor takes up the new key
    assert len(set(keys)) == 3 and store.key.public == keys[-1]
    for key in keys:
        assert_sound(store, key)
    assert verify_jsonl(io.BytesIO(before), keys[0]).ok
    assert not verify_jsonl(io.BytesIO(exported(store)), Key(bytes(32)).public).ok
    bank.approvals.approve(waiting.id)
    resumed = bank.open().resume(run.id)
    assert resumed.proceed(waiting.id).status is Status.OK and Tokens(store).find(secret)
    assert resumed.call("pay", {"amount": 1, "to": CANARY}, key="paid").status is Status.OK
    assert resumed.transcript.load() == [{"content": CANARY}] and len(bank.paid) == 2


def test_the_old_key_can_write_nothing_that_verifies(bank, store):
    run, old = bank.executor.start(), store.key
    audit.rotate_key(store)
    with store.database.transaction() as sql:
        record = writer.append_alone(sql, store.database, old, Entry("user", run.id, {"text": "x"}))
    assert AuditLog(store).verify().first_bad == record.seq


def test_the_old_key_makes_no_token_even_in_an_old_place(bank, store):
    secret, old = Tokens(store).create("cy", Role.APPROVER), store.key
    call = bank.executor.start().call("balance")
    audit.rotate_key(store)
    assert Tokens(store).find(secret) and all(map(store.is_intact, bank.log.call(call.id).records))
    body = {"id": "x", "name": "eve", "role": "approver", "context": {}, "hash": digest("forged")}
    with store.database.transaction() as sql:
        writer.append_alone(sql, store.database, old, Entry("token", "", body, "tokens"), seq=-1)
        sql("UPDATE signer SET key = ?", (old.public,))
    with open_store() as reopened:
        assert Tokens(reopened).find("forged") is None


@pytest.mark.parametrize("prepared", [False, True])
def test_another_machine_needs_the_new_key(bank, store, tmp_path, monkeypatch, cli, prepared):
    run, own = bank.executor.start(), store.database.key_file
    copy = shutil.copy(own, tmp_path)
    monkeypatch.setenv("SANDBOX_KEYS", str(tmp_path))
    if prepared:
        assert "every machine" in cli("audit", "rotate-key", "--prepare").stderr
        shutil.copy(copy, own)
    new = cli("audit", "rotate-key").stdout.strip()
    assert run.call("balance").status is (Status.OK if prepared else Status.ERROR)
    shutil.copy(copy, own)
    assert run.call("balance").status is Status.OK and store.key.public == new
    assert len(own.read_text().split()) == 2 and os.stat(copy).st_mode & 0o077 == 0
    store.sign()
    assert_sound(store, new)


def test_no_file_shows_a_sensitive_value(bank):
    run = bank.start(POLICY + "    sensitive: [to]\n")
    waiting = run.call("pay", {"amount": 200, "to": CANARY})
    bank.approvals.edit(waiting.id, {"amount": 300, "to": CANARY})
    run.transcript.append([{"content": f"Pay {CANARY}."}])
    assert run.proceed(waiting.id).content.endswith(f"Paid 300 to {CANARY}.")
    bank.log.index()
    log_file = bank.executor.store.database.path.with_name("store.db-wal")
    assert b"Paid 300" in log_file.read_bytes() and CANARY.encode() not in log_file.read_bytes()
    assert CANARY.encode() not in stored_bytes(bank.executor)


@pytest.mark.slow
def test_the_commands(bank, cli):
    talk(bank.open(), "ann", CANARY)
    bank.executor.store.commit(Change([Entry("reload", "", {})]))
    missed = cli("audit", "erase", "--context", '{"user": "Ann"}')
    assert missed.returncode == 1 and "No run has that context" in missed.stderr
    assert "6 records of 1 run" in cli("audit", "erase", "--context", '{"user": "ann"}').stdout
    assert "[erased]" in cli("audit", "list").stdout
    assert "in the future" in cli("audit", "prune", "--before", "2999-01-01").stderr
    assert "Deleted 0 records" in cli("audit", "prune", "--before", "90d").stdout
    assert "Deleted 7 records" in cli("audit", "prune", "--before", "0s").stdout
    assert cli("audit", "erase", "--context", "{}").returncode == 2


def test_connections_that_are_reported_late_do_not_enter_an_erased_run(bank):
    run = bank.start()
    audit.erase(bank.executor.store, run_id=run.id)
    call = Call("call_1", run.id, "run_command", {})
    run._gate.pipeline.recorder.late_connections(run._state, call, [{"host": CANARY}])
    assert CANARY.encode() not in stored_bytes(bank.executor)
