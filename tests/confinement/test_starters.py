"""Every tool of these starters works, also on the limited hosts. `coding` is in test_files.py."""

import subprocess
from pathlib import Path

import pytest

from sandbox import Executor
from tests.confinement.test_network import resolver, serve  # noqa: F401
from tests.programs import need

POLICIES = Path(__file__).parents[2] / "policies"


@pytest.mark.parametrize("starter", ["assistant", "research"])
def test_each_tool_works(starter, tmp_path, serve):  # noqa: F811
    site = f"127.0.0.1:{serve().server_port}"
    text = (POLICIES / f"{starter}.yaml").read_text("utf-8")
    (tmp_path / "policy.yaml").write_text(text.replace("docs.python.org]", f'"{site}"]'))
    (tmp_path / "workspace").mkdir()
    steps = [
        ("calculator", {"expression": "6 * 7"}, "42"),
        ("get_current_time", {"timezone": "Asia/Tokyo"}, "+09:00"),
        ("run_python", {"code": "sum(range(10))"}, "45"),
        ("http_request", {"url": f"http://{site}/"}, "你好"),
        ("write_file", {"path": "a.txt", "content": "old"}, "a.txt"),
        ("edit_file", {"path": "a.txt", "old_text": "old", "new_text": "new"}, "a.txt"),
        ("read_file", {"path": "a.txt"}, "new"),
        ("list_files", {}, "a.txt"),
        ("delete_file", {"path": "a.txt"}, "a.txt"),
    ]
    with Executor(tmp_path / "policy.yaml", approver=lambda request: True) as executor:
        run, untried = executor.start(), {s["function"]["name"] for s in executor.schemas()}
        for name, arguments, expected in steps:
            if name in untried:
                untried.remove(name)
                result = run.call(name, arguments)
                assert (result.status, expected in result.content) == ("ok", True), result
    assert not untried


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Accept": "text/html"}, "ok"),
        ({"X-Notes": "x" * 200}, "denied"),
        ({"X" * 200: ""}, "denied"),
        ({f"X-{number}": "x" for number in range(50)}, "denied"),
    ],
)
def test_research_sends_little_in_headers(headers, status, tmp_path, serve):  # noqa: F811
    site = f"127.0.0.1:{serve().server_port}"
    text = (POLICIES / "research.yaml").read_text("utf-8")
    (tmp_path / "policy.yaml").write_text(text.replace("docs.python.org]", f'"{site}"]'))
    (tmp_path / "workspace").mkdir()
    with Executor(tmp_path / "policy.yaml") as executor:
        arguments = {"url": f"http://{site}/", "headers": headers}
        assert executor.start().call("http_request", arguments).status == status


@pytest.mark.parametrize("isolation", ["kernel", "process"])
@pytest.mark.parametrize("starter", ["assistant", "research"])
def test_written_files_cannot_make_git_run_a_program(starter, isolation, tmp_path):
    (tmp_path / "policy.yaml").write_text((POLICIES / f"{starter}.yaml").read_text("utf-8"))
    canary = tmp_path / "canary"
    files = {
        "HEAD": "ref: refs/heads/main\n",
        "config": f"[core]\nrepositoryformatversion = 0\nfsmonitor = touch {canary}\n",
        "objects/keep": "",
        "refs/keep": "",
    }
    (tmp_path / "workspace").mkdir()
    with Executor(tmp_path / "policy.yaml", isolation=isolation) as executor:
        for first in range(len(files)):
            names = [*files][first:] + [*files][:first]
            run, folder = executor.start(), f"drafts/{first}"
            results = [
                run.call("write_file", {"path": f"{folder}/.git/{name}", "content": files[name]})
                for name in names
            ]
            subprocess.run([need("git"), "status"], cwd=tmp_path / "workspace" / folder)
            assert not canary.exists()
            assert "error" in [result.status for result in results]
