"""Stores and exports that version 0.1.0 wrote."""

import io
import json
import os
import shutil
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import psycopg
import pytest

from sandbox import Executor, Status, audit
from sandbox.audit import AuditLog, Query
from sandbox.audit.export import verify_jsonl, write_jsonl
from sandbox.errors import StoreError
from sandbox.store import open_store
from sandbox.store.store import _database
from sandbox.store.tokens import Tokens
from tests.gate.bank import stored_bytes, tamper

FIXTURES = Path(__file__).parents[1] / "fixtures" / "stores"


def install(location):
    """Puts the old store, its key and its head in place. Gives what is known of it."""
    database = _database(location)
    folder = FIXTURES / ("postgres" if database.shared else "sqlite")
    script = (folder / "store.sql").read_text()
    if database.shared:
        with psycopg.connect(location) as connection:
            connection.execute(script)
    else:
        with closing(sqlite3.connect(location)) as connection:
            connection.executescript(f"PRAGMA journal_mode = WAL; {script}")
    database.key_file.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(folder / "key", database.key_file)
    shutil.copy(folder / "head", database.head_file)
    return json.loads((folder / "facts.json").read_text())


@pytest.fixture
def facts(location):
    return install(location)


@pytest.fixture
def executor(facts):
    with Executor(FIXTURES / "policy.yaml") as executor:
        yield executor


def exported(store, **options):
    out = io.StringIO()
    write_jsonl(store, out, **options)
    return out.getvalue().encode()


def assert_sound(store, key):
    for report in (AuditLog(store).verify(), verify_jsonl(io.BytesIO(exported(store)), key)):
        assert report.ok, report.problem


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_an_old_export_verifies(kind):
    key = json.loads((FIXTURES / kind / "facts.json").read_text())["key"]
    lines = (FIXTURES / kind / "export.jsonl").read_bytes()
    report = verify_jsonl(io.BytesIO(lines), key)
    assert (report.ok, report.signed) == (True, 24)
    assert verify_jsonl(io.BytesIO(lines.replace(b"A letter", b"A Letter")), key).first_bad == 3


def test_an_old_store_opens_whole(facts, executor):
    store, ann = executor.store, facts["ann"]
    log, kind = AuditLog(store), "postgres" if store.database.shared else "sqlite"
    assert (log.verify().ok, log.verify().signed) == (True, 24)
    assert exported(store) == (FIXTURES / kind / "export.jsonl").read_bytes()
    assert [call.tool for call in log.newest(Query(text="müller"))] == ["lookup"]
    assert Tokens(store).find(ann["token"]).name == "ann"
    assert Tokens(store).find(facts["bob"]["token"]) is None

    run = executor.resume(ann["run"])
    assert run.transcript.load() == [{"role": "user", "content": "The card is 4111-ann."}]
    first = run.call("pay", {"amount": 100, "card": "4111-ann"}, key="first")
    assert (first.content, len(log.call(first.id).records)) == ("Paid 100.", 2)
    assert executor.approvals.get(ann["waiting"]).arguments["amount"] == 300
    assert run.proceed(ann["approved"]).content == "Paid 200."
    executor.approvals.approve(ann["waiting"])
    assert run.proceed(ann["waiting"]).content == "Paid 300."
    assert [run.call("pay", {"amount": 100}).status for _ in range(5)] == ["ok"] * 4 + ["denied"]
    assert_sound(store, facts["key"])


def test_asking_again_joins_an_old_request(facts, executor):
    ann = facts["ann"]
    run, arguments = executor.resume(ann["run"]), executor.approvals.get(ann["approved"]).arguments
    assert run.call("pay", arguments | {"amount": 201}).status is Status.PENDING
    result = run.call("pay", arguments)
    assert (result.id, result.content) == (ann["approved"], "Paid 200.")
    assert run.call("pay", arguments).status is Status.PENDING


def test_a_program_that_writes_the_old_format_is_stopped(executor):
    with pytest.raises(StoreError):
        tamper(executor.store, "INSERT INTO records VALUES (99, 1, '', '', '', '', '', '', '', '')")


def test_an_edit_made_before_the_migration_is_found_and_outlasts_an_erasure(facts, executor):
    tamper(executor.store, "UPDATE records SET tool = 'other' WHERE seq = 4")
    assert AuditLog(executor.store).verify().first_bad == 4
    audit.erase(executor.store, run_id=facts["ann"]["run"])
    assert AuditLog(executor.store).verify().first_bad == 4


def test_old_records_can_be_erased(facts, executor):
    store = executor.store
    AuditLog(store).index()
    assert audit.erase(store, context={"user": "ann"}).runs == 1
    assert_sound(store, facts["key"])
    assert b"LLER" not in exported(store) and b"Okafor" in exported(store)
    tamper(store, "UPDATE records SET tool = 'other' WHERE seq = 4")
    assert AuditLog(store).verify().first_bad == 4
    if not store.database.shared:
        found = stored_bytes(executor)
        assert b"LLER" not in found and b"4111-" not in found and b"Okafor" in found


def test_old_records_can_be_pruned(facts, executor):
    store, ann, bob = executor.store, facts["ann"], facts["bob"]
    for name in ("approved", "waiting"):
        executor.resume(bob["run"]).proceed(bob[name])
    executor.approvals.reject(bob["waiting"])
    executor.resume(bob["run"]).proceed(bob["waiting"])
    audit.rotate_key(store)
    done = audit.prune(store, datetime.now(UTC))
    assert done.deleted > 10 and done.erased == 6
    assert_sound(store, facts["key"])
    assert [run.id for run in AuditLog(store).runs().items] == [ann["run"]]
    assert Tokens(store).find(ann["token"]) and not Tokens(store).find(bob["token"])
    assert executor.resume(ann["run"]).proceed(ann["approved"]).status is Status.OK


def test_a_read_only_copy_of_an_old_store_is_read_and_left_alone(monkeypatch):
    path = Path(os.environ["SANDBOX_STORE"])
    install(str(path))
    before = {each: each.read_bytes() for each in path.parent.iterdir()}
    # Root may write anywhere, and a test cannot mount a folder read-only.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with open_store() as store:
        assert AuditLog(store).verify().ok and AuditLog(store).count(Query(text="okafor")) == 1
    assert {each: each.read_bytes() for each in path.parent.iterdir()} == before
