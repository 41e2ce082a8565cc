"""Validate, approve, confine and audit the tool calls of LLM agents."""

# Names load on first use: every worker imports this package and needs none of them.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.agent import Agent
    from sandbox.approvals import Answer, ApprovalRequest, ask_in_terminal
    from sandbox.errors import SandboxError
    from sandbox.executor import Executor
    from sandbox.models import CallInfo, Media, Result, Status
    from sandbox.run import Run
    from sandbox.tools.tool import Tool, tool

_HOMES = {
    "Agent": "agent",
    "Answer": "approvals",
    "ApprovalRequest": "approvals",
    "CallInfo": "models",
    "Executor": "executor",
    "Media": "models",
    "Result": "models",
    "Run": "run",
    "SandboxError": "errors",
    "Status": "models",
    "Tool": "tools.tool",
    "ask_in_terminal": "approvals",
    "tool": "tools.tool",
}

__all__ = [
    "Agent",
    "Answer",
    "ApprovalRequest",
    "CallInfo",
    "Executor",
    "Media",
    "Result",
    "Run",
    "SandboxError",
    "Status",
    "Tool",
    "ask_in_terminal",
    "tool",
]


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name not in _HOMES:
        raise AttributeError(f"module 'sandbox' has no attribute {name!r}")
    return getattr(import_module(f"sandbox.{_HOMES[name]}"), name)
