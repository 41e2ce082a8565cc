"""`run_command` with input, a timeout of its own, and in the background."""

import socket
import subprocess
import sys
import time

import pytest

from sandbox.store import open_store
from sandbox.store.records import select

POLICY = """
workdir: workspace
files: {write: [.]}
tools:
  run_command: {default: allow, after_untrusted: allow, %s}
  check_command: allow
  stop_command: allow
"""
PIDS = "sleep 60 & echo $$ $!; wait"


@pytest.fixture
def start(make_executor):
    def make(isolation=None, keys=""):
        return make_executor(POLICY % keys, isolation=isolation)

    return make


def background(run, script, **more):
    result = run.call("run_command", {"argv": ["sh", "-c", script], "background": True, **more})
    assert result.status == "ok", result.content
    return result.value


def output(run, command):
    deadline = time.monotonic() + 20
    while not (text := run.call("check_command", command | {"wait": 0.02}).value["stdout"]):
        assert time.monotonic() < deadline
    return text


def test_input_and_a_timeout_of_its_own(command, isolation):
    call = command(isolation=isolation)
    assert call("wc", "-c", stdin="é" * 200_000).value["stdout"].strip() == "400000"
    assert call("cat").value["stdout"] == ""
    result = call("sh", "-c", "echo begun; sleep 20", timeout=0.5)
    assert (result.status, result.value["stdout"]) == ("timeout", "begun\n")
    assert "timeout of 0.5 s" in result.content
    assert "above 0" in call("true", timeout=-1).content


def test_a_timeout_cannot_pass_the_policys(command):
    result = command("limits: {timeout: 0.5s}")("sleep", "20", timeout=60)
    assert "timeout of 0.5 s" in result.content


def test_each_check_gives_the_new_output_and_then_the_exit_code(start, isolation, tmp_path):
    run = start(isolation).start()
    script = "cat; until [ -e go ]; do sleep 0.02; done; echo two; echo bad >&2; exit 3"
    command = background(run, script, stdin="one\n")
    assert output(run, command) == "one\n"
    still = {"exit_code": None, "stdout": "", "stderr": "", "running": True}
    assert run.call("check_command", command).value == still
    (tmp_path / "workspace/go").touch()
    ended = {"exit_code": 3, "stdout": "two\n", "stderr": "bad\n", "running": False}
    assert run.call("check_command", command | {"wait": 10}).value == ended


def test_a_server_is_reached_by_its_own_run_alone(start, tmp_path):
    executor = start()
    run, other = executor.start(), executor.start()
    (tmp_path / "workspace/page").write_text("hello")
    command = background(run, "python -m http.server 0 --bind 127.0.0.1")
    port = output(run, command).split(" port ")[1].split()[0]
    fetch = f"import urllib.request as r; print(r.urlopen('http://127.0.0.1:{port}/page').read())"
    assert "hello" in run.call("run_command", {"argv": ["python", "-c", fetch]}).value["stdout"]
    assert other.call("run_command", {"argv": ["python", "-c", fetch]}).value["exit_code"] == 1
    assert "no command with that id" in other.call("stop_command", command).content
    assert "GET /page" in run.call("stop_command", command).value["stderr"]


@pytest.mark.parametrize("ending", ["stop", "timeout", "run", "executor"])
def test_all_that_it_started_ends(start, isolation, are_gone, ending):
    executor = start(isolation)
    run = executor.start()
    command = background(run, PIDS, **({"timeout": 1.5} if ending == "timeout" else {}))
    pids = list(map(int, output(run, command).split()))
    if ending == "timeout":
        assert run.call("check_command", command | {"wait": 10}).value["timed_out"]
    elif ending == "stop":
        assert run.call("stop_command", command).value["running"] is False
        assert "no command with that id" in run.call("check_command", command).content
    else:
        assert not are_gone(pids)
        {"run": run, "executor": executor}[ending].close()
    assert are_gone(pids, within=5)


HOST = f"""
import os
from sandbox import Executor
run = Executor("policy.yaml").start()
command = run.call("run_command", dict(argv=["sh", "-c", {PIDS!r}], background=True)).value
while not (pids := run.call("check_command", command).value["stdout"]):
    pass
print(pids, flush=True)
os.kill(os.getpid(), 9)
"""


def test_it_ends_with_a_host_that_is_killed(write_policy, isolation, tmp_path, are_gone):
    write_policy(f"isolation: {isolation}" + POLICY % "")
    argv = [sys.executable, "-P", "-c", HOST]
    host = subprocess.run(argv, cwd=tmp_path, capture_output=True, timeout=60, check=False)
    assert are_gone(list(map(int, host.stdout.split())), within=10)


def test_a_stop_lets_it_clear_up(start):
    run = start().start()
    command = background(run, "trap 'echo bye; exit 0' TERM; echo ready; sleep 60 & wait")
    output(run, command)
    assert run.call("stop_command", command).value["stdout"] == "bye\n"


def test_its_limits_hold_while_nobody_checks(start, isolation, are_gone, tmp_path):
    run = start(isolation, "limits: {cpu: 0.5s}").start()
    command = background(run, "echo $$; until [ -e go ]; do sleep 0.1; done; while :; do :; done")
    pid = int(output(run, command))
    (tmp_path / "workspace/go").touch()
    assert are_gone([pid], within=30)
    assert run.call("check_command", command).limit == "cpu"


def test_a_run_has_only_so_many_and_finished_ones_make_room(start, monkeypatch):
    monkeypatch.setattr("sandbox.isolation.sessions.MOST_COMMANDS", 2)
    run = start().start()
    brief, _ = background(run, "true"), background(run, "sleep 60")
    assert "Stop one" in run.call("run_command", {"argv": ["true"], "background": True}).content
    run.call("check_command", brief | {"wait": 10})
    assert "no program" in run.call("run_command", {"argv": ["nil"], "background": True}).content
    background(run, "true")


def test_a_secret_is_not_split_between_two_checks(start, monkeypatch, tmp_path):
    monkeypatch.setenv("THE_KEY", key := "k3y-" + "Zq81" * 2)
    run = start(keys="secrets: [THE_KEY]").start()
    (tmp_path / "workspace/first").write_text(f"\n{key[:6]}".rjust(4096))
    script = "cat first; until [ -e go ]; do sleep 0.02; done; echo $THE_KEY | cut -c7-"
    command = background(run, script)
    assert output(run, command).strip() == ""
    (tmp_path / "workspace/go").touch()
    assert output(run, command) == "[secret THE_KEY]\n"


def test_a_check_is_as_untrusted_and_private_as_the_command(start):
    labels = (
        start(keys="private: true")._gate.pipeline.registry.judge.traits["check_command"].labels
    )
    assert (labels["returns"], labels["private"]) == ("untrusted", True)


def test_a_refusal_by_the_wall_names_what_is_granted(command, tmp_path):
    (tmp_path / "canary").write_text("x")
    call = command("network: [pypi.example]")
    result = call("cat", "../canary")
    assert (result.status, result.value["exit_code"]) == ("ok", 1)
    assert "It may connect to: pypi.example" in result.content
    assert str(tmp_path / "workspace") in result.content
    assert "sandbox" not in call("cat", "missing").content
    assert "sandbox" not in call("echo", "Permission denied").content


@pytest.mark.parametrize("ending", ["run", "executor"])
def test_a_connection_after_the_last_check_is_recorded(start, tmp_path, ending):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        executor = start(keys=f'network: ["127.0.0.1:{port}"]')
        run = executor.start()
        dial = f"import socket; socket.create_connection(('127.0.0.1', {port})).send(b'\\\\0' * 99)"
        background(run, f'until [ -e go ]; do sleep 0.02; done; python -c "{dial}"')
        (tmp_path / "workspace/go").touch()
        listener.settimeout(20)
        listener.accept()[0].close()
    {"run": run, "executor": executor}[ending].close()
    with open_store() as store:
        (record,) = select(store.read, "kind = 'connections' AND run_id = ?", run.id)
    assert [(each["port"], each["allowed"]) for each in record.body["connections"]] == [
        (port, True)
    ]


def test_in_a_private_copy_it_works_on_the_copy(make_executor, tmp_path):
    run = make_executor("workspace: copy" + POLICY % "").start()
    command = background(run, "echo made > file")
    assert run.call("check_command", command | {"wait": 10}).value["exit_code"] == 0
    assert run.call("run_command", {"argv": ["cat", "file"]}).value["stdout"] == "made\n"
    assert not (tmp_path / "workspace/file").exists()


def test_a_rule_can_refuse_input_and_the_background(command):
    call = command("rules: [{deny: 'args.background || args.stdin != null'}]")
    tried = [call("true"), call("sh", stdin="echo"), call("true", background=True)]
    assert [result.status for result in tried] == ["ok", "denied", "denied"]
