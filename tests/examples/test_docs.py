"""The manual's general pages. Those of the agent, the policy and the log are tested beside them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agent.server import answers, call, calls, say

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert found
    return found


def output(folder, *command, env=None):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | {"PATH": path} | (env or {})
    return subprocess.check_output(command, cwd=folder, env=env, text=True, timeout=120)


def test_the_readme_example(serve, tmp_path):
    (tmp_path / "policy.yaml").write_text(*blocks("README.md", "yaml"))
    model = serve(calls(call("refund", order="A7", amount=40)), say("Done."))
    [code] = blocks("README.md", "python")
    assert output(tmp_path, "python", "-c", code, env=model.env) == "Done.\n"
    assert answers(model.requests[1]) == ["Refunded 40 for A7."]


def test_the_loop_example(serve, write_policy, tmp_path):
    write_policy("tools: {calculator: allow}")
    model = serve(calls(call("calculator", expression="17*23")), say("It is 391."))
    [code] = blocks("docs/python.md", "python")
    assert output(tmp_path, "python", "-c", code, env=model.env) == "It is 391.\n"
    assert answers(model.requests[1]) == ["391"]


def test_the_tool_example(tmp_path, cli):
    output(tmp_path, "python", "-c", *blocks("docs/tools.md", "python"))
    assert "convert" in cli("audit", "list", "--status", "ok").stdout


def test_the_tour(tmp_path):
    printed = output(tmp_path, "sh", "-ec", *blocks("docs/cli.md", "sh"))
    assert "\n42\n" in printed
    assert "The log verifies" in printed
    assert (tmp_path / "workspace/drafts/note.txt").read_text() == "Hello"


@pytest.mark.parametrize(
    "policy", [*blocks("docs/tools.md", "yaml"), *blocks("docs/isolation.md", "yaml")], ids=len
)
def test_the_policy_loads(policy, tmp_path, cli):
    (tmp_path / "policy.yaml").write_text(policy)
    (tmp_path / "workspace/out").mkdir(parents=True)
    checked = cli("policy", "check")
    assert checked.returncode == 0, checked.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
