"""In a write grant, the supervisor makes each file, and refuses what git would run."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.confinement.test_files import git

PLANTS = {
    "hook": "git init -q . && printf '#!/bin/sh\\ntouch ran' > h && chmod +x h && "
    "mv h .git/hooks/pre-commit",
    "setting": "git init -q . && git config core.fsmonitor 'touch ran; false'",
    "appended setting": "git init -q . && "
    "printf '[core]\\nfsmonitor = touch ran\\n' >> .git/config",
    "made under another name": "git init -q . && mv .git g && mv g/refs g/r && "
    "printf '[core]\\nfsmonitor = touch ran\\n' >> g/config && mv g/r g/refs && mv g .git",
    "made in the scratch folder": "git init -q ~/r && "
    "git -C ~/r config core.fsmonitor 'touch ran; false' && mv ~/r/.git .",
}


def owner_commits(folder):
    identity = ["-c", "user.name=Owner", "-c", "user.email=owner@example.com"]
    for arguments in (["status"], ["commit", "--allow-empty", "-m", "Next"]):
        subprocess.run(["git", *identity, *arguments], cwd=folder, capture_output=True, check=False)


@pytest.mark.parametrize("script", PLANTS.values(), ids=PLANTS)
@pytest.mark.parametrize(
    "isolation", ["kernel", pytest.param("process", marks=pytest.mark.control)]
)
def test_a_command_leaves_nothing_that_git_runs(command, tmp_path, script, isolation):
    assert command(isolation=isolation)("sh", "-c", script).status == "ok"
    owner_commits(tmp_path / "workspace")
    assert (tmp_path / "workspace/ran").exists() == (isolation == "process")


@pytest.mark.slow
def test_nor_does_one_whose_host_is_killed(write_policy, tmp_path):
    workspace = tmp_path / "workspace"
    workspace.mkdir(exist_ok=True)
    policy = write_policy("workdir: workspace\nfiles: {write: [.]}\ntools: {run_command: allow}")
    arguments = f'{{"argv": ["sh", "-c", "{PLANTS["setting"]}; touch ready; sleep 20"]}}'
    call = [sys.executable, "-m", "sandbox", "call", "run_command", arguments, "--policy", policy]
    with subprocess.Popen(call) as host:
        while host.poll() is None and not (workspace / "ready").exists():
            time.sleep(0.01)
        host.kill()
    assert host.returncode == -signal.SIGKILL
    owner_commits(workspace)
    assert sorted(os.listdir(workspace)) == [".git", "ready"]


def test_forbid_refuses_the_calls_names_and_leaves_the_owners(command, tmp_path):
    call, clone = command("files: {write: [.], forbid: [.git]}"), tmp_path / "workspace/clone"
    assert call("touch", "first").value["exit_code"] == 0
    clone.mkdir()
    git(clone, "init")
    git(clone, "commit", "--allow-empty", "-m", "Not pushed")
    assert "Permission denied" in call("mkdir", ".git").value["stderr"]
    assert sorted(os.listdir(clone.parent)) == ["clone", "first"]
    git(clone, "--git-dir=.git", "log")
