from contextlib import ExitStack

import pytest

from tests.agent.server import ModelServer

POLICY = """
workdir: workspace
import: [tools.py]
tools:
  calculator: allow
  note: {default: allow, runs_in: host, after_untrusted: allow}
  send: {default: ask, runs_in: host}
"""

# Every argument is optional, so that a call with lost arguments would leave its mark too.
TOOLS = '''
import time
from pathlib import Path

from sandbox import tool


def mark(text):
    with Path(__file__).with_name("effects").open("a", encoding="utf-8") as effects:
        effects.write(text + "\\n")


@tool
def note(text: str = "nothing", pause: float = 0) -> str:
    """Write a note."""
    mark(text)
    time.sleep(pause)
    return "noted " + text


@tool
def send(text: str = "nothing") -> str:
    """Send a message."""
    mark("sent " + text)
    return "sent " + text
'''


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_MODEL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")


@pytest.fixture
def serve():
    with ExitStack() as servers:
        yield lambda *replies, **options: servers.enter_context(ModelServer(*replies, **options))


@pytest.fixture
def policy(tmp_path, write_policy):
    (tmp_path / "tools.py").write_text(TOOLS, encoding="utf-8")
    return write_policy(POLICY)


@pytest.fixture
def executor(policy):
    from sandbox import Executor

    with Executor(policy) as made:
        yield made


@pytest.fixture
def effects(tmp_path):
    """What the tools have really done so far."""
    path = tmp_path / "effects"
    path.touch()
    return lambda: path.read_text(encoding="utf-8").splitlines()


@pytest.fixture(params=["chat", "chat-streamed", "responses", "responses-streamed"])
def mode(request):
    api, _, streamed = request.param.partition("-")
    return {"api": api, "stream": bool(streamed)}


@pytest.fixture
def talk(serve, executor, monkeypatch):
    """An agent, and the scripted model that it talks to."""
    from sandbox import Agent

    monkeypatch.setattr("sandbox.agent.endpoint.FIRST_PAUSE", 0)

    def make(*replies, forever=None, **options):
        model = serve(*replies, forever=forever)
        return Agent(executor, model.client(), "m", **options), model

    return make
