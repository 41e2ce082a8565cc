"""The built-in tools by name, with what each needs from a policy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

from sandbox.tools.tool import Tool


@dataclass(frozen=True)
class Builtin:
    module: str
    files: Literal["read", "write"] | None = None  # its share of the policy's top-level `files`
    takes_setup: bool = True
    processes: int = 0  # its limit, unless the tool's own entry sets one
    options: Mapping[str, Any] = field(default_factory=dict)  # with their defaults
    preload: tuple[str, ...] = ()

    def tool(self, name: str) -> Tool[..., Any]:
        return Tool(getattr(import_module(f"sandbox.tools.builtin.{self.module}"), name))


BUILTINS = {
    "calculator": Builtin("calculator", takes_setup=False),
    "get_current_time": Builtin("clock", takes_setup=False),
    "read_file": Builtin("files", files="read"),
    "list_files": Builtin("files", files="read"),
    "write_file": Builtin("files", files="write"),
    "edit_file": Builtin("files", files="write"),
    "delete_file": Builtin("files", files="write"),
    "run_python": Builtin(
        "python",
        files="write",
        options={"restricted": True, "imports": []},
        preload=("collections", "datetime", "math", "statistics"),
    ),
    "run_command": Builtin("command", files="write", processes=64),
    "http_request": Builtin("web"),
}
