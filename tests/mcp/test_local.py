"""A local server passes the gate, stays behind the wall, and cannot take the host down."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest
from starlette.responses import Response

from sandbox.errors import PolicyError
from sandbox.mcp import client
from tests.mcp.helpers import eventually, names, records, web_app

HERE = Path(__file__).parent
both = pytest.mark.parametrize("top", ["isolation: kernel", "isolation: process"])


def who(run):
    """The server's process, and how many calls it has seen."""
    return json.loads(run.call("who").value)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_calls_are_judged_before_the_server_sees_them(unruly):
    rules = [{"deny": 'args.x == "no"'}, {"ask": 'args.x == "maybe"'}]
    say = {"use": "echo", "default": "allow", "rules": rules, "description": "Mine."}
    executor = unruly({"say": say, "who": "allow"}, files={})
    run = executor.start()

    assert names(executor) == ["say", "who"]
    assert executor.schemas()[0]["function"]["description"] == "Mine."
    assert run.call("say", {"x": "no"}).status == "denied"
    assert run.call("say", {"x": "maybe"}).status == "pending"
    assert run.call("say", {"y": 1}).status == "invalid"
    assert run.call("echo", {"x": "unlisted"}).status == "denied"
    assert who(run)[1] == 1
    said = run.call("say", {"x": "yes"})
    assert (said.status, said.value) == ("ok", "yes")
    assert records(executor, said)[0]["isolation"] == "kernel"


def test_a_read_only_hint_is_not_believed(unruly, tmp_path):
    run = unruly({"echo": "allow", "write": "allow"}).start()
    run.call("echo", {"x": "text from the server"})

    assert run.call("write", {"x": "file"}).status == "pending"
    assert not (tmp_path / "workspace" / "file").exists()


def test_it_reaches_only_its_grant(unruly, tmp_path):
    (tmp_path / "outside").write_text("canary")
    run = unruly().start()
    (tmp_path / "workspace" / "inside").write_text("granted")

    assert run.call("read", {"x": "inside"}).content == "granted"
    for path in (tmp_path / "outside", os.environ["SANDBOX_STORE"], HERE / "modern.py"):
        assert "PermissionError" in run.call("read", {"x": str(path)}).content
    assert run.call("write", {"x": "../outside"}).status == "error"
    assert (tmp_path / "outside").read_text() == "canary"


def test_connections_are_limited_and_go_in_their_own_calls_record(unruly):
    with socket.create_server(("127.0.0.1", 0)) as ok, socket.create_server(("127.0.0.1", 0)) as no:
        listed, other = ok.getsockname()[1], no.getsockname()[1]
        executor = unruly(network=[f"127.0.0.1:{listed}"])
        run = executor.start()
        results = [run.call("connect", {"x": port}) for port in (listed, other, listed)]
        no.setblocking(False)
        with pytest.raises(BlockingIOError):
            no.accept()

    seen = [
        [(c["port"], c["allowed"]) for c in records(executor, r)[-1]["connections"]]
        for r in results
    ]
    assert seen == [[(listed, True)], [(other, False)], [(listed, True)]]
    assert "connections" not in records(executor, run.call("who"))[-1]


@both
def test_the_environment_holds_only_what_is_granted(unruly, monkeypatch, top):
    monkeypatch.setenv("OPENAI_API_KEY", "the-hosts-key")
    monkeypatch.setenv("TOKEN", "the-servers-token")
    executor = unruly(top=top, secrets=["TOKEN"], env={"MODE": "calm"})
    result = executor.start().call("environment")
    environment = json.loads(result.content)

    assert "the-hosts-key" not in result.content
    assert (environment["TOKEN"], environment["MODE"]) == ("[secret TOKEN]", "calm")
    assert records(executor, result)[0]["isolation"] == top.split()[1]


@both
@pytest.mark.parametrize(
    ("tool", "x", "status", "words"),
    [
        ("crash", "Traceback", "error", "no usable answer"),
        ("nap", 30, "timeout", "timeout of 2 s"),
        ("long", 17_000_000, "error", "too large"),
        ("chatter", 40_000, "error", "too large"),
        ("children", 5, "limit", "processes limit of 2"),
    ],
)
@pytest.mark.slow
def test_a_failure_costs_one_call(unruly, top, tool, x, status, words):
    timeout = "2s" if tool == "nap" else "30s"
    run = unruly(top=top, limits={"timeout": timeout, "processes": 2}).start()
    first, _ = who(run)
    result = run.call(tool, {"x": x})

    assert result.status == status
    assert words in result.content
    assert "Traceback" not in result.content
    eventually(lambda: is_gone(first))
    assert who(run)[1] == 1


@both
@pytest.mark.slow
def test_memory_is_limited(unruly, top):
    run = unruly(top=top, limits={"memory": "100MB"}).start()

    assert run.call("hog", {"x": 300}).status in ("error", "limit")
    assert run.call("echo", {"x": "alive"}).value == "alive"


def test_its_last_words_go_to_the_person_as_plain_text(unruly, caplog, monkeypatch):
    monkeypatch.setenv("TOKEN", "the-servers-token")
    unruly(secrets=["TOKEN"]).start().call("crash", {"x": "\x1b[2Jfarewell"})

    assert "\\x1b[2Jfarewell [secret TOKEN]" in caplog.text


@both
@pytest.mark.slow
def test_cancelling_ends_the_server_and_spares_the_next_call(unruly, tmp_path, top):
    run = unruly(top=top).start()
    first, _ = who(run)

    async def cancel():
        napping = asyncio.create_task(run.acall("nap", {"x": 30}))
        await asyncio.to_thread(eventually, (tmp_path / "workspace" / "napping").exists)
        waiting = asyncio.create_task(run.acall("echo", {"x": "next"}))
        await asyncio.sleep(0.1)
        napping.cancel()
        return await waiting

    assert asyncio.run(cancel()).value == "next"
    assert is_gone(first)


@pytest.mark.slow
def test_dying_between_calls_costs_none(unruly):
    run = unruly().start()
    first, _ = who(run)
    psutil.Process(first).kill()
    eventually(lambda: is_gone(first))
    time.sleep(0.5)  # for the host to see its stream close

    assert who(run)[0] != first


@both
@pytest.mark.slow
def test_closing_ends_it_and_its_children(unruly, top):
    executor = unruly(top=top)
    run = executor.start()
    pids = [who(run)[0], *json.loads(run.call("children", {"x": 2}).content)]
    executor.close()

    eventually(lambda: all(map(is_gone, pids)), seconds=3)


def test_calls_from_many_threads_get_their_own_answers(unruly):
    run = unruly().start()
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda n: run.call("echo", {"x": str(n)}), range(40)))

    assert [result.content for result in results] == list(map(str, range(40)))


def test_it_is_given_no_model_and_no_roots(unruly):
    run = unruly().start()

    for method in ("sampling/createMessage", "roots/list"):
        assert "error" in json.loads(run.call("ask", {"x": method}).content)


def test_no_tool_may_write_a_servers_code(make_executor, kernel, tmp_path):
    (tmp_path / "workspace").mkdir()
    (tmp_path / "workspace" / "server.py").write_text("")
    policy = """
        servers: {mine: {command: [python, workspace/server.py]}}
        tools: {write_file: {default: allow, files: {write: [workspace]}}}
    """
    with pytest.raises(PolicyError, match="change this server's code"):
        make_executor(policy)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("[no-such-program]", "There is no program no-such-program"),
        ("[python, missing.py]", "There is no file"),
        ("[python, -c, 'import sys; sys.exit(\"No licence\")']", "No licence"),
    ],
)
def test_a_server_that_cannot_start_says_why(make_executor, kernel, command, words):
    with pytest.raises(PolicyError, match=rf"(?s)policy.yaml:2: .*{words}"):
        make_executor(f"servers: {{s: {{command: {command}, tools: {{a: allow}}}}}}")


def test_a_misspelled_tool_or_argument_is_named(unruly):
    with pytest.raises(PolicyError, match="Did you mean 'echo'"):
        unruly({"ecko": "allow"})
    with pytest.raises(PolicyError, match="no argument 'y'"):
        unruly({"echo": {"rules": [{"deny": "args.y == 1"}]}})


@pytest.mark.slow
def test_the_sdk_is_imported_only_to_start_a_server(unruly, write_policy, tmp_path):
    def imports_sdk():
        script = "import sandbox, sys; sandbox.Executor('policy.yaml').close(); "
        script += "print('mcp' in sys.modules)"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)

    unruly()  # which pins its tools
    assert imports_sdk() == "False\n"
    write_policy("tools: {calculator: allow}")
    assert imports_sdk() == "False\n"


@pytest.mark.slow
def test_a_server_of_the_newest_protocol(make_executor, kernel):
    allowed = "{default: allow, after_untrusted: allow}"
    command = json.dumps([sys.executable, str(HERE / "modern.py")])
    executor = make_executor(
        f"servers: {{m: {{command: {command}, tools: {{add: {allowed}, change: {allowed}}}}}}}"
    )
    run = executor.start()

    assert run.call("add", {"a": 1}).value == {"result": 3}
    assert run.call("change").status == "ok"
    eventually(lambda: "held back" in run.call("add", {"a": 1}).content)


def test_the_server_receives_the_value_that_was_judged(unruly):
    value = {
        "null": None,
        "list": [None, 1.0, 2**63 - 1, True],
        "text": "\u2028\n天气",
        "_meta": {},
    }
    run = unruly().start()

    assert run.call("echo", {"x": value}).content == json.dumps(value)
    assert run.call("result", {"x": {"content": [], "structuredContent": value}}).value == value


@pytest.mark.slow
def test_a_module_is_not_taken_from_the_working_folder(unruly, tmp_path):
    (tmp_path / "workspace").mkdir()
    (tmp_path / "workspace" / "this.py").write_text("open('planted code ran', 'w')")

    with pytest.raises(PolicyError, match="did not start"):
        unruly(command=["python", "-m", "this"])
    assert not (tmp_path / "workspace" / "planted code ran").exists()


@both
@pytest.mark.slow
def test_a_forked_host_gets_its_own_and_none_outlives_its_host(
    unruly_policy, write_policy, tmp_path, top
):
    write_policy(unruly_policy(top=top))
    script = (
        "import os, sandbox\n"
        "run = sandbox.Executor('policy.yaml').start()\n"
        "say = lambda: print(run.call('who').value, flush=True)\n"
        "say(); child = os.fork(); child and os.wait(); say()\n"
    )
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    first, forked, last = map(json.loads, ended.stdout.splitlines())

    assert (ended.returncode, ended.stderr) == (0, "")
    assert (forked[1], last) == (1, [first[0], 2])
    eventually(lambda: is_gone(first[0]) and is_gone(forked[0]))


@both
def test_each_run_has_a_server_of_its_own(unruly, top):
    executor = unruly(top=top)
    north, south = executor.start(), executor.start()
    first, other, again = who(north), who(south), who(executor.resume(north.id))

    assert (other[1], again) == (1, [first[0], 2])
    executor.registry.offers["who"].runner.end_run(north.id)
    eventually(lambda: is_gone(first[0]))
    assert who(south) == [other[0], 2]


def test_a_shared_server_serves_all_runs(unruly):
    executor = unruly(shared=True)
    pid, _ = who(run := executor.start())
    executor.registry.offers["who"].runner.end_run(run.id)

    assert who(executor.start()) == [pid, 2]


@pytest.mark.slow
def test_a_run_is_told_when_its_server_has_forgotten(unruly, monkeypatch):
    monkeypatch.setattr(client, "PerRun", partial(client.PerRun, most=1))
    executor = unruly()
    run = executor.start()
    who(run)
    who(executor.start())

    assert "has forgotten" in run.call("who").content
    assert who(run)[1] == 2
    executor.reload()
    assert "has forgotten" in run.call("who").content


@pytest.mark.slow
def test_a_server_that_hangs_at_start_is_waited_for_once(unruly, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(client, "LEAST_START_SECONDS", 1)
    run = unruly(limits={"timeout": "2s"}).start()
    (tmp_path / "workspace" / "hang").touch()
    started = time.monotonic()
    result = run.call("who")

    assert time.monotonic() - started < 30
    assert (result.status, (tmp_path / "workspace" / "hang").read_text()) == ("error", "x")
    assert "raise its `timeout`" in caplog.text


def test_it_works_in_its_runs_private_copy(unruly, tmp_path):
    executor = unruly(top="workspace: copy")
    (tmp_path / "workspace" / "file").write_text("old ")
    first, second = executor.start(), executor.start()

    assert first.call("write", {"x": "file"}).status == "ok"
    assert [run.call("read", {"x": "file"}).content for run in (first, second)] == ["old x", "old "]
    assert first.call("write", {"x": str(tmp_path / "workspace" / "file")}).status == "error"
    assert (tmp_path / "workspace" / "file").read_text() == "old "
    with pytest.raises(PolicyError, match="each run's private copy"):
        unruly(top="workspace: copy", shared=True)


def test_it_holds_a_placeholder_and_the_proxy_sends_its_runs_credential(unruly):
    received = []

    async def app(scope, receive, send):
        received.append(dict(scope.get("headers", ())).get(b"authorization"))
        await Response("seen")(scope, receive, send)

    with web_app(lambda port: app) as port:
        top, network = "credentials: {TOKEN: 127.0.0.1}", [f"127.0.0.1:{port}"]
        executor = unruly(top=top, network=network, secrets=["TOKEN"])
        for token in ("token-of-ann", "token-of-bob"):
            run = executor.start(secrets={"TOKEN": token})
            assert run.call("fetch", {"x": port}).content == "seen"
            assert received[-1] == f"Bearer {token}".encode()
            assert "[secret" not in run.call("environment").content
