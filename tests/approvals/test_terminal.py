import json
import sys

import pexpect
import pytest

POLICY = "workdir: workspace\nfiles: {write: [.]}\ntools: {write_file: ask}"
HOSTILE = "你好\x1b[2J\u202e\nWhy it asks:\n" + "x" * 3000 + "END"


@pytest.fixture
def prompt(write_policy, tmp_path):
    write_policy(POLICY)
    opened = []

    def start(content="hello", typed_ahead="", path="a.txt"):
        arguments = json.dumps({"path": path, "content": content})
        command = ["-P", "-m", "sandbox", "call", "write_file", arguments]
        terminal = pexpect.spawn(
            sys.executable, command, cwd=tmp_path, encoding="utf-8", timeout=60
        )
        opened.append(terminal)
        terminal.delaybeforesend = None
        terminal.send(typed_ahead)
        terminal.expect_exact("Run it?")
        return terminal

    yield start
    for terminal in opened:
        terminal.close()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "workspace" / "a.txt"


def exit_code(terminal):
    terminal.expect(pexpect.EOF)
    return terminal.wait()


def test_the_prompt_shows_everything_and_nothing_acts_on_the_terminal(prompt, file):
    terminal = prompt(HOSTILE)
    shown = terminal.before
    terminal.sendline("y")
    assert (exit_code(terminal), file.read_text(encoding="utf-8")) == (0, HOSTILE)
    assert "你好\\x1b[2J\\u202e" in shown and "\x1b" not in shown and "x" * 3000 + "END" in shown
    assert shown.count("\nWhy it asks:") == 1 and "writes: " in shown and "| +你好" in shown


@pytest.mark.parametrize("keys", ["\n", "\x04"])
def test_the_default_is_no_and_keys_typed_ahead_do_not_answer(prompt, file, keys):
    terminal = prompt(typed_ahead="y\n")
    terminal.send(keys)
    assert (exit_code(terminal), file.exists()) == (1, False)


def test_a_reason_reaches_the_model(prompt, file):
    terminal = prompt()
    terminal.send("maybe\nr\nUse b.txt\n")
    assert (exit_code(terminal), file.exists()) == (1, False)
    assert "Reason: Use b.txt" in terminal.before


def test_an_edit_starts_from_the_arguments(prompt, file):
    terminal = prompt()
    terminal.sendline("e")
    terminal.expect_exact('"hello"}')
    terminal.send('\x7f\x7f there"}\r')
    assert (exit_code(terminal), file.read_text()) == (0, "hello there")


def test_allowing_for_the_run_shows_the_scope_first(prompt, cli):
    terminal = prompt()
    terminal.sendline("a")
    terminal.expect_exact("Allow that?")
    assert "Every later call of write_file" in terminal.before
    terminal.sendline("y")
    assert exit_code(terminal) == 0
    assert len(json.loads(cli("approvals", "allowances", "--json").stdout)) == 1


def test_an_allowance_can_be_narrowed_at_the_prompt(prompt, cli, tmp_path):
    (tmp_path / "workspace" / "notes").mkdir()
    terminal = prompt(path="notes/a.txt")
    terminal.sendline("a")
    terminal.expect_exact("[1] Only this: ")
    terminal.expect_exact("[y/1/N]")
    terminal.sendline("1")
    terminal.expect(pexpect.EOF)
    assert "whose path lies in notes/" in cli("approvals", "allowances").stdout


REPLY = """
from sandbox import Executor, ask_in_terminal
from sandbox.models import ToolCall

calls = [ToolCall("write_file", {"path": name, "content": f"text of {name}"}) for name in "abc"]
with Executor("policy.yaml", approver=ask_in_terminal) as executor:
    executor.start().results(calls)
"""


@pytest.mark.parametrize(("keys", "written"), [(["all"], "abc"), (["n", "y", "n"], "b")])
def test_a_replys_requests_are_shown_together(write_policy, tmp_path, keys, written):
    write_policy(POLICY)
    command = [sys.executable, ["-c", REPLY]]
    with pexpect.spawn(*command, cwd=tmp_path, encoding="utf-8", timeout=60) as terminal:
        terminal.expect_exact("text of c")
        for key in keys:
            terminal.expect(r"\[y\]es, \[N\]o")
            terminal.sendline(key)
        terminal.expect(pexpect.EOF)
    assert sorted(file.name for file in (tmp_path / "workspace").iterdir()) == [*written]
