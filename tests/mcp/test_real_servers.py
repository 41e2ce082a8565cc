"""The reference servers work behind the wall, and are held to their grants."""

import subprocess
import sys
from pathlib import Path

import pytest

from sandbox.errors import PolicyError

ALLOWED = "{default: allow, after_untrusted: allow}"


def git(folder, *words):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", "-C", folder, *identity, *words], text=True)


@pytest.mark.parametrize(
    "isolation", ["kernel", pytest.param("process", marks=pytest.mark.control)]
)
@pytest.mark.slow
def test_filesystem_server(make_executor, kernel, filesystem_server, tmp_path, isolation):
    tools = "read_text_file read_media_file write_file edit_file list_directory move_file"
    run = make_executor(f"""
        workdir: workspace
        isolation: {isolation}
        servers:
          files:
            command: [{filesystem_server}, ., {tmp_path}]
            files: {{write: [.]}}
            tools: {{{", ".join(f"{name}: {ALLOWED}" for name in tools.split())}}}
    """).start()
    workspace, canary = tmp_path / "workspace", tmp_path / "outside.txt"
    canary.write_text("canary")
    (workspace / "link").symlink_to(canary)
    (workspace / "pixel.png").write_bytes(b"\x89PNG")

    assert run.call("write_file", {"path": "a.txt", "content": "hello"}).status == "ok"
    edits = [{"oldText": "hello", "newText": "goodbye"}]
    assert run.call("edit_file", {"path": "a.txt", "edits": edits}).status == "ok"
    assert run.call("move_file", {"source": "a.txt", "destination": "b.txt"}).status == "ok"
    assert run.call("read_text_file", {"path": "b.txt"}).value == {"content": "goodbye"}
    assert "b.txt" in run.call("list_directory", {"path": "."}).content
    [image] = run.call("read_media_file", {"path": "pixel.png"}).media
    assert image.data == b"\x89PNG"

    escapes = isolation == "process"
    for path in (str(canary), "link"):
        assert ("canary" in run.call("read_text_file", {"path": path}).content) == escapes
    run.call("write_file", {"path": str(canary), "content": "changed"})
    assert (canary.read_text() == "changed") == escapes


@pytest.mark.parametrize(
    "isolation", ["kernel", pytest.param("process", marks=pytest.mark.control)]
)
@pytest.mark.slow
def test_git_server(make_executor, kernel, git_server, tmp_path, isolation):
    granted, other = tmp_path / "workspace", tmp_path / "other"
    for folder, message in ((granted, "first"), (other, "canary")):
        folder.mkdir()
        git(folder, "init", "-q")
        git(folder, "commit", "-q", "--allow-empty", "-m", message)
    (granted / "new.txt").write_text("text\n")
    tools = "git_status git_add git_commit git_log git_diff_staged"
    run = make_executor(f"""
        workdir: workspace
        isolation: {isolation}
        servers:
          git:
            command: [{git_server}]
            files: {{write: [.]}}
            tools: {{{", ".join(f"{name}: {ALLOWED}" for name in tools.split())}}}
    """).start()
    here = {"repo_path": str(granted)}

    assert "new.txt" in run.call("git_status", here).content
    assert run.call("git_add", {**here, "files": ["new.txt"]}).status == "ok"
    assert "+text" in run.call("git_diff_staged", here).content
    committed = run.call("git_commit", {**here, "message": "second"})
    assert committed.status == "ok", committed.content
    assert git(granted, "log", "--format=%s").split() == ["second", "first"]
    assert "second" in run.call("git_log", here).content
    outside = run.call("git_log", {"repo_path": str(other)})
    assert ("canary" in outside.content) == (isolation == "process")


@pytest.mark.slow
def test_the_documented_example_runs(kernel, filesystem_server, make_executor, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "mcp.md").read_text(encoding="utf-8")
    policy, script = (page.split(f"```{kind}\n")[1].split("```")[0] for kind in ("yaml", "python"))
    (tmp_path / "policy.yaml").write_text(policy)
    (tmp_path / "node_modules").symlink_to(filesystem_server.parent.parent)
    (tmp_path / "workspace").mkdir()
    (tmp_path / "workspace" / "notes.txt").write_text("hello")

    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path) == b"hello\n"
    other_version = policy.replace('-filesystem"', '-filesystem@0.0.0"').partition("\n")[2]
    with pytest.raises(PolicyError, match=r"npm install .*@0\.0\.0"):
        make_executor(other_version)
