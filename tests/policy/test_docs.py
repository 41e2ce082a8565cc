import re
from pathlib import Path

import pytest

TOOLS = """
def send_email(to: str, body: str): ...
def refund(amount: float): ...
def search_mail(): ...
def find_contact(name: str): ...
def get_passport(): ...
def delete_mail(id: str): ...
"""


@pytest.mark.parametrize(("page", "tests"), [("policy.md", 3), ("provenance.md", 4)])
def test_the_example_passes_its_own_tests(page, tests, tmp_path, cli):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    [example] = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    (tmp_path / "policy.yaml").write_text(example, encoding="utf-8")
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "workspace").mkdir()
    done = cli("policy", "test")
    assert done.stdout == f"{tests} passed, 0 failed.\n", done.stderr
