"""Options, exit codes and output that mean the same in every command."""

import json
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from sandbox.text import visible

FAILED = 1
WRONG_USAGE = 2
WAITING = 3

DEFAULT_POLICY = Path("policy.yaml")


class IsolationChoice(StrEnum):
    KERNEL = "kernel"
    PROCESS = "process"


PolicyOption = Annotated[Path, typer.Option("--policy", help="The policy file.")]
StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        help="A SQLite path or a PostgreSQL URL. Else SANDBOX_STORE, else your state folder.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
IsolationOption = Annotated[
    IsolationChoice | None,
    typer.Option("--isolation", help="'process' runs anywhere, but does not confine tools."),
]
ContextOption = Annotated[
    str | None,
    typer.Option("--context", help='What rules see as context, such as \'{"user": "ann"}\'.'),
]


def parse_context(text: str | None) -> dict[str, Any] | None:
    from sandbox.errors import InvalidArguments
    from sandbox.tools.arguments import parse

    try:
        return None if text is None else parse(text)
    except InvalidArguments as error:
        raise typer.BadParameter(str(error), param_hint="--context") from None


def say(text: str = "") -> None:
    """Print a result. Whatever the text holds, the terminal only displays it."""
    print(visible(text), flush=True)


def note(text: str = "") -> None:
    """Print progress or an error."""
    print(visible(text), file=sys.stderr, flush=True)


def say_json(value: object) -> None:
    """Print one line of JSON, in which only the characters that `visible` spells are escaped."""
    text = json.dumps(value, ensure_ascii=False)
    unsafe = {ord(c): json.dumps(c)[1:-1] for c in set(text) if visible(c) != c}
    print(text.translate(unsafe), flush=True)
