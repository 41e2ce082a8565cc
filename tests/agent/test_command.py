"""`sandbox run` and `sandbox resume`, as real processes."""

import json
import os
import re
import shlex
import subprocess
import sys

import pexpect
import pytest

from tests.agent.server import answers, call, calls, deltas, failure, say

COMMAND = [sys.executable, "-P", "-m", "sandbox"]


def hinted(text, start):
    """The arguments of the command that a message suggests."""
    return shlex.split(re.search(f"sandbox ({start}.*)", text)[1])


def test_a_prompt_is_answered_on_standard_output(cli, serve, policy, tmp_path):
    first = calls(call("calculator", expression="17*23"), text="Let me see.")
    model = serve(first, say("结果是 391。\x1b[2J"))
    (tmp_path / "system.txt").write_text("\ufeff请简短。", encoding="utf-8")
    (tmp_path / ".env").write_text("DEEPSEEK_API_KEY=from-the-file\n")
    done = cli(
        *("run", "17*23?", "--model", "m", "--base-url", model.url, "--system", "system.txt"),
        *("--api-key-env", "DEEPSEEK_API_KEY", "--temperature", "0", "--option", "top_p=0.5"),
    )
    assert (done.returncode, done.stdout) == (0, "结果是 391。\\x1b[2J\n")
    for progress in ("Let me see.", "calculator", "ok: 391", "20 in, 6 out"):
        assert progress in done.stderr
    assert model.keys == ["Bearer from-the-file"] * 2
    request = model.requests[0]
    assert (request["temperature"], request["top_p"]) == (0, 0.5)
    assert request["messages"][0] == {"role": "system", "content": "请简短。"}


@pytest.mark.slow
def test_exit_3_then_approve_and_resume_with_the_same_settings(cli, serve, policy, effects):
    batch = calls(call("note", text="a"), call("send", text="b"), call("note", text="c"))
    model = serve(batch, say("Done."))
    flags = "--model", "big", "--base-url", model.url, "--api", "responses", "--store", "my.db"
    stopped = cli("run", "Go.", *flags, "--context", '{"user": "ann"}')
    assert (stopped.returncode, stopped.stdout, effects()) == (3, "", ["a"])
    assert cli(*hinted(stopped.stderr, "approvals")).returncode == 0
    done = cli(*hinted(stopped.stderr, "resume"), "--json")
    reply = json.loads(done.stdout)
    assert (done.returncode, reply["text"], reply["tokens"]["total"]) == (0, "Done.", 26)
    assert effects() == ["a", "sent b", "c"]
    assert model.requests[1]["model"] == "big"


@pytest.mark.slow
def test_wait_takes_an_answer_from_elsewhere(serve, executor, effects, tmp_path):
    model = serve(calls(call("send")), say("Done."))
    options = {"cwd": tmp_path, "env": os.environ | model.env, "encoding": "utf-8"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "run", "Go.", "--wait"], **options, **pipes) as process:
        try:
            line = next(line for line in process.stderr if "sandbox approvals" in line)
            executor.approvals.approve(hinted(line, "approvals")[2])
            assert process.communicate(timeout=60)[0] == "Done.\n"
        finally:
            process.kill()
    assert (process.returncode, effects()) == (0, ["sent nothing"])


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("", 2, "Give --model"),
        ("--model m --api-key-env ABSENT_KEY", 1, "No API key: set ABSENT_KEY"),
        ("--model m", 1, "Cannot reach http://127.0.0.1:1/v1"),
        ("--model m --tool-choice sned", 2, "Did you mean 'send'"),
    ],
)
@pytest.mark.slow
def test_a_failure_is_one_clear_line(cli, policy, flags, code, message):
    done = cli("run", "Go.", *flags.split())
    (line,) = (line for line in done.stderr.splitlines() if not line.startswith("Run "))
    assert (done.returncode, done.stdout) == (code, "")
    assert message in line


@pytest.mark.slow
def test_piped_input_is_utf_8_whatever_the_locale(serve, policy, tmp_path):
    model = serve(say("Hi."))
    env = os.environ | model.env | {"PYTHONIOENCODING": "cp1252"}
    lines = "\ufeff你好\n".encode() + b"\xff\n"
    done = subprocess.run(
        [*COMMAND, "run"], input=lines, cwd=tmp_path, env=env, capture_output=True, timeout=60
    )
    assert model.requests[0]["messages"][0]["content"] == "你好"
    assert done.returncode == 2
    assert done.stderr.endswith(b"error: Line 2 of the input is not UTF-8 text.\n")


@pytest.fixture
def terminal(tmp_path, policy):
    children = []

    def spawn(model, *arguments):
        env = os.environ | model.env | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        options = {"cwd": tmp_path, "env": env, "encoding": "utf-8", "timeout": 60}
        children.append(pexpect.spawn(COMMAND[0], [*COMMAND[1:], *arguments], **options))
        return children[-1]

    yield spawn
    for child in children:
        child.close(force=True)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.slow
def test_a_chat_at_a_terminal(serve, terminal, effects):
    model = serve(
        *(calls(call("send", text="你好")), say("已发送。")),
        calls(call("send", text="never"), call("note")),
        failure(400, "Bad luck"),
        *(deltas({"content": "Half"}, done=False), say("Still here.")),
    )
    child = terminal(model, "run")

    def reply(after, text):
        child.expect_exact(after)
        child.sendline(text)

    prompt = "\x1b[?2004h"  # the line editor starts to read
    reply(prompt, "/tools")
    child.expect_exact("send: Send a message.")
    reply(prompt, "请发送")
    reply("Run it?", "y")
    child.expect_exact("已发送。")
    reply(prompt, "Once more")
    child.expect_exact("Run it?")
    child.sendintr()
    child.expect_exact("Interrupted.")
    reply(prompt, "Never mind")
    child.expect_exact("Bad luck")
    reply(prompt, "Hello?")
    child.expect_exact("Trying again")
    child.expect_exact("Still here.")
    reply(prompt, "/history")
    child.expect("user: 请发送.*tool: sent 你好.*assistant: Still here.")
    child.expect_exact(prompt)
    child.sendeof()
    child.expect("sandbox resume run_")
    child.expect(pexpect.EOF)
    assert (child.wait(), effects()) == (0, ["sent 你好"])
    assert len(answers(model.requests[-1])) == 3


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.slow
def test_ctrl_c_is_one_clear_line(serve, terminal):
    child = terminal(serve(calls(call("send"))), "run", "Go.")
    child.expect_exact("Run it?")
    child.sendintr()
    child.expect(pexpect.EOF)
    assert re.fullmatch(r".*\s*Interrupted. To carry on: sandbox resume \w+\s*", child.before)
    assert child.wait() == 130


@pytest.mark.slow
def test_a_chat_from_a_pipe_can_be_resumed(cli, serve, policy):
    model = serve(say("One."), say("Two."), say("Three."))
    first = cli("run", input="a\n\n/new\nb\n", env=model.env)
    assert first.stdout == "One.\nTwo.\n"
    assert cli(*hinted(first.stderr, "resume"), "c", env=model.env).stdout == "Three.\n"
    assert [message["content"] for message in model.requests[2]["messages"]] == ["b", "Two.", "c"]


@pytest.mark.slow
def test_several_requests_take_one_answer_and_one_resume(cli, serve, policy, effects):
    model = serve(calls(*(call("send", text=text) for text in "abc")), say("Done."))
    stopped = cli("run", "Go.", env=model.env)
    assert cli(*hinted(stopped.stderr, "approvals.*--all"), "--yes").returncode == 0
    assert cli(*hinted(stopped.stderr, "resume"), env=model.env).stdout == "Done.\n"
    assert effects() == ["sent a", "sent b", "sent c"]


IN_A_COPY = "workdir: workspace\nworkspace: copy\nfiles: {write: [.]}\ntools: {write_file: allow}"


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.slow
def test_a_run_ends_by_offering_its_changes(cli, serve, terminal, write_policy, tmp_path):
    write_policy(IN_A_COPY)
    made = tmp_path / "workspace" / "made.txt"
    model = serve(calls(call("write_file", path="made.txt", content="new")), say("Done."))
    unattended = cli("run", input="Go.\n", env=model.env)
    assert "made.txt" in unattended.stderr.partition("Tokens:")[2]
    assert "sandbox changes" in unattended.stderr
    assert not made.exists()

    model.replies.append(say("Still done."))
    child = terminal(model, *hinted(unattended.stderr, "resume"), "Anything else?")
    child.expect_exact("Apply these changes?")
    assert not made.exists()
    child.sendline("y")
    child.expect(pexpect.EOF)
    assert (child.wait(), made.read_text()) == (0, "new")
