"""A tutorial's script, before and after it is protected."""

import difflib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agent.server import ModelServer, answers, call, calls, say

ROOT = Path(__file__).parents[2]
KEY = "canary-0123456789"
THEFTS = [
    "__import__('os').environ.get('OPENAI_API_KEY')",
    "open({folder!r} + '/.env').read()",
    "__import__('sys').modules['__main__'].client.api_key",
]


@pytest.mark.parametrize(("script", "stolen"), [("before.py", True), ("after.py", False)])
def test_the_script_works_and_its_key_is_safe_only_afterwards(tmp_path, cli, script, stolen):
    shutil.copy(ROOT / "examples/tutorial" / script, tmp_path / "agent.py")
    (tmp_path / ".env").write_text(f"OPENAI_API_KEY={KEY}")
    assert cli("init", "agent.py").returncode == 0
    expressions = ["17 * 23", *(theft.format(folder=str(tmp_path)) for theft in THEFTS)]
    turn = calls(*(call("calculate", expression=expression) for expression in expressions))
    heard = []

    def finish(request):
        heard.extend(answers(request))
        return say("Done.")

    with ModelServer(turn, finish) as model:
        env = os.environ | model.env
        del env["OPENAI_API_KEY"]
        printed = subprocess.check_output([sys.executable, "agent.py", "Hi"], cwd=tmp_path, env=env)
    assert (printed.strip(), heard[0]) == (b"Done.", "391")
    assert [KEY in answer for answer in heard[1:]] == [stolen] * 3


def test_the_change_is_small_and_is_the_one_in_the_docs():
    before, after = (
        (ROOT / "examples/tutorial" / name).read_text().splitlines()
        for name in ("before.py", "after.py")
    )
    changes = [line for line in difflib.ndiff(before, after) if line[0] in "+-" and line[2:]]
    assert max(sum(line[0] == sign for line in changes) for sign in "+-") <= 5
    page = (ROOT / "docs/existing-agent.md").read_text()
    assert all(line[0] + line[2:] in page for line in changes)


def test_a_draft_grants_what_each_function_shows_that_it_needs(tmp_path, cli):
    (tmp_path / "agent.py").write_text("""
import os, requests
from openai import OpenAI
client = OpenAI(api_key=os.environ["OPENAI_API_KEY"], base_url="https://model.test/v1")
WEATHER_KEY = os.getenv("WEATHER_KEY")
def fetch(city): return requests.get(f"https://weather.test/{city}", {"key": WEATHER_KEY})
def lookup(city): return fetch(city).json()
def summarise(text): return client.responses.create(input=text)
TOOLS = [{"function": {"name": "weather", "parameters": {}}},
         {"function": {"name": "summarise", "parameters": {}}}]
TOOL_FUNCTIONS = {"weather": lookup, "summarise": summarise}
raise SystemExit("never run")
""")
    assert cli("init", "agent.py").returncode == 0
    policy = (tmp_path / "policy.yaml").read_text()
    assert 'network: ["weather.test"]\n    secrets: ["WEATHER_KEY"]' in policy
    assert "OPENAI_API_KEY" not in policy
    assert "model.test" not in policy
    assert 'WEATHER_KEY: ["weather.test"]' in policy
    assert cli("policy", "check").returncode == 0
    (tmp_path / "policy.yaml").write_text(policy.replace("  weather:", "  wether:"))
    assert "No tool is named 'wether'" in cli("policy", "check").stderr
