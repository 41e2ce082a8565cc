import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agent.server import answers, call, calls, say

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = {
    f"{page}-{number}": code
    for page in ("agent", "providers", "frameworks")
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL)
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_the_example_runs(serve, write_policy, name):
    code = EXAMPLES[name]
    policy = write_policy(f"tools: {{calculator: {'ask' if '.approve(' in code else 'allow'}}}")
    model = serve(calls(call("calculator", expression="17*23")), say("It is 391."))
    env = os.environ | model.env | {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=policy.parent, env=env, text=True, timeout=120
    )
    assert printed.startswith("It is 391.")
    assert answers(model.requests[1]) == ["391"]
