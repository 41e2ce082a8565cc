import os
import random
import subprocess

import pytest

from sandbox.approvals import preview
from sandbox.workspace.diff import unified

POLICY = """
workdir: workspace
files: {write: [.]}
tools: {write_file: ask, edit_file: ask, delete_file: ask}
"""


@pytest.fixture
def diff(make_executor, tmp_path):
    executor = make_executor(POLICY)
    (tmp_path / "workspace" / "a.txt").write_text("one\ntwo\n")

    def ask(name, **arguments):
        return executor.approvals.get(executor.start().call(name, arguments).id).diff

    return ask


def test_each_file_tool_shows_what_it_would_change(diff):
    assert diff("write_file", path="a.txt", content="one\n2\n").endswith(" one\n-two\n+2\n")
    assert diff("edit_file", path="a.txt", old_text="one", new_text="1").endswith(
        "-one\n+1\n two\n"
    )
    assert diff("delete_file", path="a.txt").endswith("/dev/null\n@@ -1,2 +0,0 @@\n-one\n-two\n")
    assert diff("write_file", path="new.txt", content="x\n").startswith("--- /dev/null\n")
    assert "not in the file" in diff("edit_file", path="a.txt", old_text="six", new_text="")


def test_a_diff_shows_nothing_outside_the_grant(diff, tmp_path):
    (tmp_path / "key").write_text("canary")
    (tmp_path / "workspace" / "link").symlink_to(tmp_path / "key")
    for path in ("../key", "link", str(tmp_path / "key")):
        assert diff("write_file", path=path, content="") == "No diff: the tool may not write there."


def test_a_link_put_in_after_the_check_shows_nothing(diff, tmp_path, monkeypatch):
    (tmp_path / "key").write_text("canary")
    real = preview.open_without_waiting

    def swap_then_open(path, flags):
        os.unlink(path)
        os.symlink(tmp_path / "key", path)
        return real(path, flags)

    monkeypatch.setattr(preview, "open_without_waiting", swap_then_open)
    assert diff("write_file", path="a.txt", content="").startswith("No diff: the path changed")


def test_odd_files_get_a_note_and_stall_nothing(diff, tmp_path):
    os.mkfifo(tmp_path / "workspace" / "pipe")
    (tmp_path / "workspace" / "image").write_bytes(bytes(range(256)))
    (tmp_path / "workspace" / "large").write_bytes(b"x" * 1_000_001)
    for path, note in (("pipe", "regular"), ("image", "not text"), ("large", "larger")):
        assert note in diff("write_file", path=path, content="")


def test_two_changes_far_apart_in_a_long_file_make_a_short_diff():
    old = "".join(f"line {n}\n}}\n\n" for n in range(30_000))
    lines = unified("f", old, old.replace("line 7\n", "seven\n").replace("line 29000\n", ""))
    changed = [line for line in lines.splitlines()[2:] if line[0] in "+-"]
    assert changed == ["-line 7", "+seven", "-line 29000"] and len(lines) < 200


@pytest.mark.parametrize("lines", [0, 1, 30, 3000])
def test_git_applies_the_diff_to_get_exactly_the_new_text(tmp_path, lines):
    chance = random.Random(lines)
    for _ in range(5):
        old = [chance.choice(["a", "b", "", "c\r", "d\f", str(n)]) for n in range(lines)]
        new = [line for line in old if chance.random() > 0.1]
        new.insert(chance.randint(0, len(new)), "added")
        new.insert(chance.randint(0, len(new)), new.pop())
        before, after = ("\n".join(text) + chance.choice(["", "\n"]) for text in (old, new))
        (tmp_path / "f").write_bytes(before.encode())
        patch = unified("f", before, after).encode()
        subprocess.run(["git", "apply", "-p0", "-"], input=patch, cwd=tmp_path, check=True)
        assert (tmp_path / "f").read_bytes() == after.encode()


CALLS = {
    "write_file": {"path": "a.txt", "content": "new\n"},
    "edit_file": {"path": "a.txt", "old_text": "one", "new_text": "1"},
    "delete_file": {"path": "a.txt"},
}


@pytest.mark.parametrize("tool", CALLS)
@pytest.mark.parametrize("before", [b"one\n", b"one \xff", None])
def test_a_call_does_not_run_on_a_file_that_changed_after_its_diff(
    make_executor, tmp_path, tool, before
):
    executor, file = make_executor(POLICY), tmp_path / "workspace" / "a.txt"
    if before is not None:
        file.write_bytes(before)
    run = executor.start()
    waiting = run.call(tool, CALLS[tool])
    assert executor.approvals.get(waiting.id).void is None
    file.write_text("one\nthe owner's work\n")
    assert "changed" in executor.approvals.list()[0].void
    executor.approvals.approve(waiting.id)
    result = run.proceed(waiting.id)
    assert (result.status, file.read_text()) == ("denied", "one\nthe owner's work\n")
    assert "changed" in result.content
    again = run.call(tool, CALLS[tool])
    assert "owner's work" in executor.approvals.approve(again.id).diff
    assert run.proceed(again.id).status == "ok"


def test_an_edited_call_is_bound_to_the_file_too(make_executor, tmp_path):
    executor, file = make_executor(POLICY), tmp_path / "workspace" / "a.txt"
    run = executor.start()
    waiting = run.call("write_file", CALLS["write_file"])
    executor.approvals.edit(waiting.id, {"path": "./a.txt", "content": "better\n"})
    file.write_text("the owner's work")
    assert (run.proceed(waiting.id).status, file.read_text()) == ("denied", "the owner's work")


def test_an_approval_does_not_follow_a_link_to_another_file(make_executor, tmp_path):
    executor, folder = make_executor(POLICY), tmp_path / "workspace"
    for name in ("a.txt", "b.txt"):
        (folder / name).write_text("one\n")
    run = executor.start()
    waiting = run.call("write_file", CALLS["write_file"])
    executor.approvals.approve(waiting.id)
    (folder / "a.txt").unlink()
    (folder / "a.txt").symlink_to("b.txt")
    assert (run.proceed(waiting.id).status, (folder / "b.txt").read_text()) == ("denied", "one\n")
