import json
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

ROOT = Path(__file__).parents[2]


def statuses(printed):
    return [line.split()[1].rstrip(":") for line in printed.splitlines() if "   <- " in line]


def test_the_version_is_the_latest_in_the_changelog(cli):
    latest = (ROOT / "CHANGELOG.md").read_text("utf-8").split("## ")[1].split()[0]
    assert cli("--version").stdout == f"{latest}\n"


def test_the_demo(cli):
    done = cli("demo")
    assert done.returncode == 0, done.stderr
    assert " ".join(statuses(done.stdout)) == "ok invalid ok timeout ok error rejected ok"
    assert "scripted" in done.stdout
    assert "made-up-" not in done.stdout
    assert "The log verifies" in done.stdout


def test_the_demo_without_a_wall_says_so_and_shows_it(cli):
    printed = cli("demo", "--isolation", "process").stdout
    assert "not confined" in printed
    assert "made-up-" in printed


def test_the_demo_asks_the_person_at_a_terminal():
    demo = pexpect.spawn(sys.executable, ["-m", "sandbox", "demo"], encoding="utf-8", timeout=60)
    for answer, outcome in (("", "<- rejected"), ("y", "<- ok: Sent")):
        demo.expect("Run it?")
        demo.sendline(answer)
        demo.expect(outcome)
    demo.expect(pexpect.EOF)
    demo.close()
    assert demo.exitstatus == 0


def test_doctor_tells_the_two_modes_apart(cli):
    kernel, process = (
        json.loads(cli("doctor", "--json", "--isolation", mode).stdout)["enforced"]
        for mode in ("kernel", "process")
    )
    assert all(kernel.values())
    assert process["timeout"]
    assert not any(enforced for name, enforced in process.items() if name.startswith("no "))


@pytest.mark.parametrize("starter", sorted(path.stem for path in (ROOT / "policies").iterdir()))
def test_each_starter_loads_and_passes_its_tests(cli, tmp_path, starter):
    for command in (["init", starter], ["policy", "test"], ["call", "list_files", "{}"]):
        done = cli(*command)
        assert done.returncode == 0, done.stdout + done.stderr
    (tmp_path / "policy.yaml").write_text("mine")
    assert cli("init", starter).returncode == 2
    assert (tmp_path / "policy.yaml").read_text() == "mine"


def test_the_public_names():
    names = subprocess.check_output(
        [sys.executable, "-c", "from sandbox import *; print(*(n for n in dir() if n[0] != '_'))"]
    )
    assert names.decode().strip() == (
        "Agent Answer ApprovalRequest CallInfo Executor Media Result Run SandboxError Status Tool "
        "ask_in_terminal tool"
    )
