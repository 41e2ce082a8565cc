import os
import signal
import subprocess
import sys
import textwrap

import pytest

# A background job ignores Ctrl-C, and would pass that on to the programs that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    """No test sees the developer's store, or the import path of an earlier test."""
    state = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(state))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(state / "config"))
    monkeypatch.setenv("SANDBOX_STORE", str(state / "store.db"))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def write_policy(tmp_path):
    """Writes `policy.yaml`, after its version line, with an empty `workspace` beside it."""

    def write(text):
        (tmp_path / "workspace").mkdir(exist_ok=True)
        path = tmp_path / "policy.yaml"
        path.write_text("version: 1\n" + textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    return write


@pytest.fixture
def make_executor(write_policy):
    from sandbox import Executor

    made = []

    def make(text, *tools, **options):
        made.append(Executor(write_policy(text), tools=tools, **options))
        return made[-1]

    yield make
    for executor in made:
        executor.close()


@pytest.fixture
def cli(tmp_path):
    """Runs the real command in `tmp_path`, with no terminal."""

    def run(*arguments, input="", env=None):
        return subprocess.run(
            [sys.executable, "-P", "-m", "sandbox", *map(str, arguments)],
            cwd=tmp_path,
            input=input,
            env={**os.environ, **(env or {})},
            capture_output=True,
            encoding="utf-8",
            timeout=120,
            check=False,
        )

    return run
