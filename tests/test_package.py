"""What the package promises to those who install and import it."""

import platform
import sys
from importlib import import_module

import pytest

import sandbox
import start

EXPORTS = """
    Agent Answer ApprovalRequest CallInfo Executor Media Result Run SandboxError Status Tool
    ask_in_terminal tool
""".split()

# The names that the manual imports from a module below the package.
DOCUMENTED = {
    "agent": "Listener",
    "approvals": "Approvals",
    "audit": "AuditLog Query",
    "errors": """ApprovalError AuditError IsolationError ModelError PolicyError RunError
        SandboxError StoreError ToolError""",
    "integrations.langchain": "gated_tools",
    "integrations.openai_agents": "gated_tools",
    "integrations.pydantic_ai": "gated_toolset",
    "store": "open_store",
    "tools.wire": "responses_schemas",
}


def test_the_exports_are_these_and_each_loads():
    assert sorted(sandbox.__all__) == EXPORTS
    assert [getattr(sandbox, name).__name__ for name in EXPORTS] == EXPORTS


@pytest.mark.parametrize("module", DOCUMENTED)
def test_the_names_in_the_manual_stay_where_they_are(module):
    assert set(DOCUMENTED[module].split()) <= set(dir(import_module(f"sandbox.{module}")))


@pytest.mark.parametrize(
    ("version", "libc", "cause"),
    [((3, 13), "glibc", "Python 3.14"), ((3, 15), "glibc", "Python 3.14"), ((3, 14), "", "musl")],
)
def test_a_python_with_no_wheel_is_refused_before_pip_runs(monkeypatch, version, libc, cause):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match=cause):
        patch.setattr(sys, "version_info", version)
        patch.setattr(sys, "platform", "linux")
        patch.setattr(platform, "libc_ver", lambda: (libc, ""))
        patch.setattr(start, "subprocess", None)
        patch.setenv("PATH", "")
        start.main("demo")


def test_another_python_hands_over_to_the_one_that_fits(monkeypatch, tmp_path):
    (fitting := tmp_path / "python3.14").touch(mode=0o755)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 15, 1))
        patch.setenv("PATH", str(tmp_path))
        found = start.interpreter()
    assert found == str(fitting)
