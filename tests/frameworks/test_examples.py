import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agent.server import answers, call, calls, say

EXAMPLES = Path(__file__).parents[2] / "examples" / "frameworks"


@pytest.mark.parametrize("name", ["openai_agents", "langchain", "pydantic_ai"])
@pytest.mark.slow
def test_the_example_runs(serve, name):
    model = serve(calls(call("calculator", expression="17*23")), say("It is 391."))
    command = [sys.executable, EXAMPLES / f"with_{name}.py", "What is 17 * 23?"]
    printed = subprocess.check_output(command, env=os.environ | model.env, text=True, timeout=120)
    assert (printed, answers(model.requests[1])) == ("It is 391.\n", ["391"])


@pytest.mark.parametrize(
    ("name", "missing"),
    [("openai_agents", "agents"), ("langchain", "langchain_core"), ("pydantic_ai", "pydantic_ai")],
)
def test_without_its_framework_an_adapter_names_the_extra(name, missing):
    code = f"import sys; sys.modules[{missing!r}] = None; import sandbox.integrations.{name}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"[{name.replace('_', '-')}]" in done.stderr.splitlines()[-1]
