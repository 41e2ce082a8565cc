import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from sandbox import Status, audit
from sandbox.audit import AuditLog, Query
from sandbox.store import open_store
from sandbox.store.tokens import Tokens
from tests.store import processes
from tests.store.test_formats import exported, install
from tests.store.test_store import eventually

ROOT = Path(__file__).parents[2]


class Scene:
    def __init__(self, folder):
        self.folder = folder
        (folder / "workspace" / "effects").touch()

    def command(self, name):
        return [sys.executable, "-m", "tests.store.processes", name, self.folder]

    def play(self, name):
        return json.loads(subprocess.check_output(self.command(name), cwd=ROOT, timeout=250))

    def effects(self):
        lines = (self.folder / "workspace" / "effects").read_text().splitlines()
        return [line.split() for line in lines]


@pytest.fixture
def scene(write_policy, tmp_path, location):
    write_policy(processes.POLICY)
    yield Scene(tmp_path)
    with open_store() as store:
        report = AuditLog(store).verify()
    assert report.ok, report.problem


@pytest.mark.slow
def test_eight_processes_racing_on_an_approval_run_the_tool_once(scene):
    names = [f"big{n}" for n in range(10)]
    assert scene.play("race_on_approvals") == [names] * 8
    assert [name for name, _ in scene.effects()] == names


@pytest.mark.slow
def test_eight_processes_create_one_store_and_cannot_beat_its_budget(scene):
    results = scene.play("race_to_create_and_spend")
    assert Counter(status for each in results for status in each) == {"ok": 25, "denied": 55}
    assert len(scene.effects()) == 25


@pytest.mark.slow
def test_an_executor_works_on_both_sides_of_a_fork(scene):
    assert scene.play("fork_with_an_open_executor") == [["ok"] * 21] * 4 + [["ok"] * 2]
    assert len({call_id for _, call_id in scene.effects()}) == 1 + 4 * 21 + 2


def test_a_child_loses_no_record_when_its_parent_closes_the_store(scene):
    scene.play("outlive_the_parent")
    with open_store() as store:
        logged = [[call.value, call.id] for call in AuditLog(store).oldest()]
    assert logged == scene.effects() and len(logged) == 2


@pytest.mark.slow
def test_a_call_is_unknown_once_its_process_is_dead_and_not_before(scene, monkeypatch):
    monkeypatch.chdir(scene.folder)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(scene.command("linger"), cwd=ROOT, **pipes) as host:
        try:
            assert host.stdout.readline() == b"forked\n"
            [[run_id, call_id]] = scene.effects()
            with processes.open_executor() as executor:
                run, log = executor.resume(run_id), AuditLog(executor.store)
                assert [call.id for call in log.oldest(Query(status="running"))] == [call_id]
                host.kill()
                again = run.call("act", {"name": run_id, "seconds": 60}, key="k")
                assert (again.id, again.status) == (call_id, Status.UNKNOWN)
                assert run.proceed(call_id) == again
        finally:
            host.kill()
    assert len(scene.effects()) == 1


@pytest.mark.slow
def test_a_migration_outlasts_kills_and_races(scene, location, monkeypatch):
    monkeypatch.chdir(scene.folder)
    facts = install(location)
    results = scene.play("kills_during_migration")
    assert Counter(status for each in results for status in each) == {"ok": 25, "denied": 15}
    with processes.open_executor() as executor:
        assert "4111-ann" in str(executor.resume(facts["ann"]["run"]).transcript.load())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kills", "kills_during_upkeep"])
def test_after_200_kills_every_effect_has_its_record_and_none_happened_twice(scene, name):
    reached = scene.play(name)
    effects = scene.effects()
    with open_store() as store:
        log = AuditLog(store)
        eventually(lambda: not log.search(Query(status="running")).items)
        calls = {call.id: call for call in log.oldest()}
        if name == "kills_during_upkeep":
            audit.erase(store, context={"user": "ann"})
            kinds = Counter(kind for (kind,) in store.read("SELECT kind FROM records"))
            assert min(kinds[kind] for kind in ("erasure", "rotation", "pruned")) >= 3, kinds
            assert b"Erase me" not in exported(store) and len(Tokens(store).in_force()) == 10
            assert not store.read("SELECT 1 FROM transcripts")
    assert len({name for name, _ in effects}) == len(effects) >= 150
    for effect, call_id in effects:
        assert calls[call_id].arguments["name"] == effect
        assert calls[call_id].status in ("ok", "unknown")
        assert calls[call_id].approver or not effect.startswith("big")
    statuses = Counter(call.status for call in calls.values())
    assert {id for id, call in calls.items() if call.status == "ok"} <= {id for _, id in effects}
    assert statuses["unknown"] >= 5 and statuses["ok"] + statuses["unknown"] >= reached
