"""The one table of facts about the built-in tools."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Builtin:
    module: str
    files: Literal["read", "write"] | None = None  # its share of the policy's top-level `files`
    is_fixed: bool = False  # it does nothing but what `files` says, confined or not
    runs_code: bool = False  # it runs what the model writes
    computes: bool = False  # the model can make it return anything
    checks_hosts: bool = False  # it keeps to its `network` grant even with no wall
    change: Literal["write", "edit", "delete", "apply"] | None = None  # shown as a diff
    follows_up: str | None = None  # what it asks of a command that runs in the background
    processes: int = 0  # its limit, unless the tool's own entry sets one
    options: Mapping[str, Any] = field(default_factory=dict)  # with their defaults
    preload: tuple[str, ...] = ()


BUILTINS = {
    "calculator": Builtin("calculator", is_fixed=True, computes=True),
    "get_current_time": Builtin("clock", is_fixed=True),
    "read_file": Builtin("files", "read", is_fixed=True),
    "list_files": Builtin("search", "read", is_fixed=True),
    "search_files": Builtin("search", "read", is_fixed=True),
    "write_file": Builtin("files", "write", is_fixed=True, change="write"),
    "edit_file": Builtin("files", "write", is_fixed=True, change="edit"),
    "delete_file": Builtin("files", "write", is_fixed=True, change="delete"),
    "apply_changes": Builtin("changes", "write", is_fixed=True, change="apply"),
    "run_python": Builtin(
        "python",
        "write",
        runs_code=True,
        computes=True,
        options={"restricted": True, "imports": [], "session": False},
        preload=("collections", "datetime", "math", "statistics"),
    ),
    "run_command": Builtin("command", "write", runs_code=True, computes=True, processes=64),
    # These pass on what a command has read, but change nothing.
    "check_command": Builtin("command", "read", is_fixed=True, computes=True, follows_up="check"),
    "stop_command": Builtin("command", "read", is_fixed=True, computes=True, follows_up="stop"),
    "request_access": Builtin("access", is_fixed=True),
    "http_request": Builtin("web", checks_hosts=True),
}


def facts_of(name: str | None) -> Builtin:
    """For a tool that is not built in, nothing is known."""
    return BUILTINS.get(name or "") or Builtin("")
