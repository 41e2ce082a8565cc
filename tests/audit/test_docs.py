import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = {
    f"{page}-{number}": code
    for page in ("approvals", "audit")
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL)
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_its_assertions_hold(write_policy, name):
    policy = write_policy("""
        workdir: workspace
        files: {write: [.]}
        tools: {calculator: allow, write_file: ask}
    """)
    assert "assert " in EXAMPLES[name]
    subprocess.run(
        [sys.executable, "-c", EXAMPLES[name]], cwd=policy.parent, check=True, timeout=60
    )
