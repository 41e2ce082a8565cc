import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agent.server import answers, call, calls, say

EXAMPLES = Path(__file__).parents[2] / "examples" / "frameworks"


@pytest.mark.parametrize("name", ["openai_agents", "langchain", "pydantic_ai"])
def test_the_example_runs(serve, name):
    model = serve(calls(call("calculator", expression="17*23")), say("It is 391."))
    command = [sys.executable, EXAMPLES / f"with_{name}.py", "What is 17 * 23?"]
    printed = subprocess.check_output(command, env=os.environ | model.env, text=True, timeout=120)
    assert (printed, answers(model.requests[1])) == ("It is 391.\n", ["391"])
