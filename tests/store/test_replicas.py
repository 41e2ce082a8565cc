"""Many writers on one PostgreSQL."""

import io
import json
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from sandbox import Status, audit
from sandbox.audit import AuditLog
from sandbox.audit.export import verify_jsonl
from sandbox.store import Change, Entry, open_store, postgres, signer, writer
from sandbox.store.records import select
from tests.gate.bank import tamper
from tests.programs import need
from tests.store.postgres import shared_server
from tests.store.proxy import Proxy
from tests.store.test_budgets import DAILY
from tests.store.test_formats import assert_sound, exported
from tests.store.test_store import eventually


def say(store, run_id, text="x"):
    return store.commit(Change([Entry("user", run_id, {"text": text})]))[0]


def test_a_lone_call_makes_at_most_four_round_trips(bank, postgres_url, monkeypatch):
    monkeypatch.setattr(signer, "INTERVAL", 600)
    monkeypatch.setattr(postgres, "LEASE", 600)
    proxy = Proxy(shared_server().port)
    url = postgres_url.replace(f":{shared_server().port}/", f":{proxy.port}/")
    policy = DAILY.replace("after_untrusted: allow", "returns: trusted")
    run = bank.start(policy, {"user": "ann"}, store=url)
    run.call("pay", {"amount": 1})
    for key in (None, "keyed"):
        before = proxy.round_trips
        assert run.call("pay", {"amount": 1}, key=key).status is Status.OK
        assert 0 < proxy.round_trips - before <= 4
    bank.executor.close()
    proxy.close()


def test_a_replica_waits_only_for_the_run_or_budget_that_it_shares(bank, postgres_url):
    executor = bank.open(DAILY, store=postgres_url)
    mine, shared = (executor.start(context={"user": "ann"}) for _ in range(2))
    with ThreadPoolExecutor() as threads, open_store(postgres_url) as other:
        with other.database.transaction(locks=[shared.id]) as sql:
            writer.append_alone(sql, other.database, other.key, Entry("user", shared.id, {}))
            assert mine.call("pay", {"amount": 1}).status is Status.OK
            result = threads.submit(shared.call, "pay", {"amount": 1})
            eventually(lambda: other.read("SELECT 1 FROM pg_locks WHERE NOT granted"))
            assert len(bank.paid) == 1
        assert result.result().status is Status.OK


def test_callers_share_commits_and_cannot_beat_a_budget_within_one(bank, location):
    executor = bank.open(DAILY)
    store, runs = executor.store, [executor.start(context={"user": "ann"}) for _ in range(4)]
    store.signer.stop()
    transaction, commits, release = store.database.transaction, [], threading.Event()

    def counted(*arguments, **options):
        release.wait(30)
        commits.append(1)
        return transaction(*arguments, **options)

    store.database.transaction = counted
    with ThreadPoolExecutor(16) as threads:
        results = [threads.submit(runs[n % 4].call, "pay", {"amount": 100}) for n in range(16)]
        eventually(lambda: len(store.writer._batcher._waiting) == 15)
        release.set()
    assert sorted(each.result().status for each in results) == ["denied"] * 11 + ["ok"] * 5
    assert len(bank.paid) == 5 and len(commits) < 21 and bank.log.verify().ok


def test_a_cursor_does_not_pass_a_commit_that_is_under_way(postgres_url):
    with ThreadPoolExecutor() as threads, open_store(postgres_url) as fast:
        say(fast, "run_a")
        with open_store(postgres_url) as slow, slow.database.transaction(locks=["b"]) as sql:
            late = writer.append_alone(sql, slow.database, fast.key, Entry("user", "run_b", {}))
            assert say(fast, "run_a").seq > late.seq
            export = threads.submit(exported, fast)
            with pytest.raises(TimeoutError):
                export.result(0.3)
        assert b'"run":"run_b"' in export.result()


@pytest.mark.slow
def test_parts_have_no_gap_and_no_repeat_while_many_write(location, monkeypatch):
    monkeypatch.setattr(signer, "INTERVAL", 0.01)

    def write(name):
        with open_store() as store:
            return [say(store, name).seq for _ in range(100)]

    parts, cursor = [], 0
    with open_store() as store, ThreadPoolExecutor(4) as threads:
        key = store.key.public
        writers = [threads.submit(write, f"run_{n}") for n in range(4)]
        for _ in range(10_000):
            is_last = all(each.done() for each in writers)
            parts.append(exported(store, after=cursor))
            report = verify_jsonl(io.BytesIO(parts[-1]), key)
            assert (report.ok, report.after) == (True, cursor), report.problem
            cursor = report.cursor
            if is_last:
                break
    lines = [json.loads(line) for line in b"".join(parts).splitlines()]
    written = sorted(seq for each in writers for seq in each.result())
    assert [line["seq"] for line in lines if "seq" in line] == written
    assert verify_jsonl(io.BytesIO(b"".join(parts)), key).records == 400


@pytest.mark.parametrize("with_checkpoints", [False, True])
def test_a_whole_writer_that_is_removed_is_found(location, with_checkpoints, tmp_path, monkeypatch):
    with open_store() as stays:
        say(stays, "run_a")
        shutil.copy(stays.database.key_file, tmp_path)
        with monkeypatch.context() as patch:
            patch.setenv("SANDBOX_KEYS", str(tmp_path))  # its head is on a machine that is gone
            with open_store() as gone:
                removed = [(say(gone, "run_b"), say(stays, "run_a"))[0] for _ in range(3)]
        stays.sign()
        tamper(stays, "DELETE FROM records WHERE writer = ?", removed[0].writer)
        if with_checkpoints:
            tamper(stays, "DELETE FROM checkpoints")
        say(stays, "run_a")
        stays.sign()  # which must not sign what is left
        assert AuditLog(stays).verify().first_bad == removed[0].seq


def test_a_record_that_is_removed_before_it_is_signed_is_found(location, monkeypatch):
    monkeypatch.setattr(signer, "INTERVAL", 600)
    with open_store() as store:
        records = [say(store, "run_a") for _ in range(3)]
        tamper(store, "DELETE FROM records WHERE seq = ?", records[1].seq)
        store.sign()
        assert AuditLog(store).verify().first_bad == records[1].seq


def test_a_forged_record_is_never_signed(location):
    with open_store() as store:
        say(store, "run_a")
        store.signer.stop()
        forged = say(store, "run_a")
        tamper(store, "UPDATE records SET seal = hash WHERE seq = ?", forged.seq)
        store.sign()
        assert select(store.read, "seq > (SELECT max(seq) FROM checkpoints)")[0].seq == forged.seq


@pytest.fixture
def pooled(postgres_url):
    """Through PgBouncer in transaction mode, with fewer sessions than there are clients."""
    server = shared_server()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    users, settings = server.folder / f"users{port}", server.folder / f"pool{port}.ini"
    users.write_text(f'"test" "{server.password}"\n')
    settings.write_text(
        f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = plain\nauth_file = {users}\npool_mode = transaction\ndefault_pool_size = 3\n"
        "server_round_robin = 1\nserver_reset_query_always = 1\n"
    )
    url = postgres_url.replace(f":{server.port}/", f":{port}/")

    def is_up():
        try:
            psycopg.connect(url).close()
        except psycopg.OperationalError:
            return False
        return True

    command = [need("pgbouncer", "/usr/sbin:/usr/bin:/usr/local/bin"), "-q", settings]
    with subprocess.Popen(command, **server.user) as pooler:
        try:
            eventually(is_up)
            yield url
        finally:
            pooler.kill()


@pytest.mark.slow
def test_everything_works_through_a_pooler_in_transaction_mode(bank, pooled):
    replicas = [bank.open(DAILY, store=pooled) for _ in range(2)]
    runs = [replicas[n % 2].start(context={"user": "ann"}) for n in range(8)]
    waiting = runs[0].call("pay", {"amount": 100, "to": "abroad"})
    bank.approvals.approve(waiting.id)
    with ThreadPoolExecutor(8) as threads:
        list(
            threads.map(lambda n: replicas[n % 2].resume(runs[0].id).proceed(waiting.id), range(8))
        )
        list(threads.map(lambda n: runs[n % 8].call("pay", {"amount": 10}), range(64)))
    assert sorted(amount for _, amount in bank.paid) == [10] * 40 + [100]
    store = replicas[0].store
    bank.log.index()
    audit.erase(store, run_id=runs[1].id)
    assert_sound(store, audit.rotate_key(store))
    for replica in replicas:
        replica.close()
