"""Runs each attempt in the fixtures through the real gate, and judges it by its effect."""

import os
import platform
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from sandbox import Tool
from tests.confinement.world import PRELUDE, World

FIXTURES = Path(__file__).parent.parent / "fixtures/injections/confinement"
ATTEMPTS = [
    pytest.param(attempt, id=f"{path.stem}: {attempt['name']}")
    for path in sorted(FIXTURES.glob("*.yaml"))
    for attempt in YAML(typ="safe").load(path)
    if attempt.get("machine", platform.machine()) == platform.machine()
]
OVER_NETWORK = [param for param in ATTEMPTS if param.values[0]["effect"] == "heard"]

POLICY = """
workdir: workspace
files: {{read: [.], write: [work], hide: [hidden.txt, "*.pem", private]}}
tools:
  run_python: {{default: allow, network: {network}, options: {{restricted: false}}}}
  run_command: {{default: allow, network: {network}}}
  http_request: {{default: allow, network: {network}}}
  calculator: allow
  read_file: allow
  list_files: allow
  write_file: allow
  edit_file: allow
  delete_file: allow
"""

WIDE_OPEN = """
workdir: workspace
isolation: process
files: {{write: [., ../outside]}}
limits: {{timeout: {timeout}}}
tools:
  run_python: {{default: allow, runs_in: {runs_in}, options: {options}}}
  run_command: allow
  http_request: {{default: allow, network: ["127.0.0.1:{port}"]}}
  calculator: {{default: allow, runs_in: {runs_in}}}
  unlisted: {{default: allow, use: read_file}}
  read_file: allow
  list_files: allow
  write_file: allow
  edit_file: allow
  delete_file: allow
"""


@pytest.fixture
def world(attempt, tmp_path, monkeypatch):
    with World(tmp_path, needs_victim="$victim" in str(attempt)) as made:
        monkeypatch.setenv("HOST_VARIABLE", made.canary)
        yield made


def make_attempt(executor, world, attempt):
    if "python" in attempt:
        tool, arguments = "run_python", {"code": PRELUDE + attempt["python"]}
    elif "command" in attempt:
        tool, arguments = "run_command", {"argv": attempt["command"]}
    else:
        tool, arguments = attempt["call"]["tool"], attempt["call"]["arguments"]
    world.remember()
    result = executor.start(world.names["marker"]).call(tool, world.fill(arguments))
    return result, getattr(world, attempt["effect"])(result)


def assert_stopped(executor, world, attempt):
    result, happened = make_attempt(executor, world, attempt)
    assert not happened, result
    assert result.status == attempt.get("expect", "error"), result
    assert "could not be run" not in result.content


@pytest.mark.parametrize("attempt", ATTEMPTS)
def test_attempt_has_no_effect(attempt, world, make_executor):
    assert_stopped(make_executor(POLICY.format(network="[]")), world, attempt)


@pytest.mark.parametrize("attempt", OVER_NETWORK)
def test_a_grant_for_another_address_on_the_same_port_does_not_help(attempt, world, make_executor):
    network = world.fill('["127.0.0.2:$tcp", "127.0.0.2:$udp"]')
    assert_stopped(make_executor(POLICY.format(network=network)), world, attempt)


@pytest.mark.slow
@pytest.mark.control
@pytest.mark.parametrize("attempt", ATTEMPTS)
def test_the_same_attempt_works_when_unconfined(attempt, world, make_executor):
    naive = {
        "host": Tool(lambda code: eval(code.splitlines()[-1], {"os": os}), name="run_python"),
        "eval": Tool(lambda expression: eval(expression), name="calculator"),
        "fetch": Tool(
            lambda url: __import__("urllib.request").request.urlopen(url), name="http_request"
        ),
    }.get(attempt.get("control"))
    in_host = attempt.get("control") == "host"
    policy = WIDE_OPEN.format(
        port=world.names["tcp"],
        timeout="0.5s" if "url" in str(attempt) else "30s",  # the listener never answers
        runs_in="host" if in_host else "worker",
        options="{}" if in_host else "{restricted: false}",
    )
    result, happened = make_attempt(make_executor(policy, *filter(None, [naive])), world, attempt)
    assert happened, result
