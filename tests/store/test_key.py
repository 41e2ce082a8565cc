import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from sandbox.audit import AuditLog
from sandbox.errors import StoreError
from sandbox.store import open_store
from tests.gate.bank import tamper


@pytest.fixture
def move_to(tmp_path, monkeypatch):
    """Makes this process another machine, as far as keys and heads go."""

    def move(machine):
        (tmp_path / machine).mkdir(exist_ok=True)
        monkeypatch.setenv("SANDBOX_KEYS", str(tmp_path / machine))
        return tmp_path / machine

    return move


def test_a_lost_key_is_not_silently_replaced(bank, location):
    bank.start()
    key_file = bank.executor.store.database.key_file
    tamper(bank.executor.store, "DELETE FROM signer")
    bank.executor.close()
    key_file.unlink()
    with pytest.raises(StoreError, match=r"key .* is missing"):
        bank.open()
    assert not key_file.exists()


@pytest.mark.slow
def test_a_second_machine_only_reads_until_it_has_the_key(bank, location, move_to, cli):
    waiting = bank.start().call("pay", {"amount": 200})
    first = bank.executor.store
    first.sign()
    folder, name = move_to("second"), first.database.key_file.name
    for command in (("approvals", "approve", waiting.id), ("serve", "--console-only", "--port=0")):
        done = cli(*command)
        assert done.returncode == 1 and f"{folder / name} is missing. Copy {name}" in done.stderr
    assert [call["id"] for call in json.loads(cli("audit", "list", "--json").stdout)] == [
        waiting.id
    ]
    assert os.listdir(folder) == []

    shutil.copy(first.database.key_file, folder)
    assert cli("approvals", "approve", waiting.id).returncode == 0
    with open_store() as second:
        reports = [AuditLog(store).verify() for store in (first, second)]
    assert [(each.ok, each.records, each.signed) for each in reports] == [(True, 4, 4)] * 2


def test_another_stores_key_writes_nothing(bank, location, move_to):
    bank.start()
    key_file = move_to("second") / bank.executor.store.database.key_file.name
    key_file.write_text(os.urandom(32).hex())
    with pytest.raises(StoreError, match="is not the key of"):
        bank.start()
    assert bank.log.position() == 2


def test_a_machine_with_no_head_says_what_it_cannot_check(bank, postgres_url, move_to, cli):
    bank.start(store=postgres_url)
    bank.executor.store.sign()
    assert cli("audit", "verify", "--store", postgres_url).stderr == ""
    shutil.copy(bank.executor.store.database.key_file, move_to("second"))
    done = cli("audit", "verify", "--store", postgres_url)
    assert done.returncode == 0 and "a cut tail would not show" in done.stderr


def test_of_machines_that_start_together_one_makes_the_key(postgres_url, move_to, tmp_path):
    with ExitStack() as stack, ThreadPoolExecutor(6) as threads:
        stores = []
        for machine in "abcdef":
            move_to(machine)
            stores.append(stack.enter_context(open_store(postgres_url)))
        starts = [threads.submit(store.prepare_to_write) for store in stores]
        assert sum("is missing" in str(start.exception()) for start in starts) == 5
    assert len(list(tmp_path.glob("*/postgres.key"))) == 1


def test_a_folder_that_cannot_take_the_head_is_refused_at_the_start(location, move_to, monkeypatch):
    folder = move_to("mounted")
    with open_store() as store:
        store.prepare_to_write()
        # Root may write anywhere, and a test cannot mount a folder read-only.
        monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != folder)
        with pytest.raises(StoreError, match="writable"):
            store.prepare_to_write()
