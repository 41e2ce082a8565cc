"""`sandbox init`."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from sandbox.cli.common import DEFAULT_POLICY, PolicyOption, say
from sandbox.errors import PolicyError

_HELP = "assistant, coding or research; or your agent's .py file or package, to draft from."


def init(
    starter: Annotated[str, typer.Argument(help=_HELP)] = "assistant",
    policy: PolicyOption = DEFAULT_POLICY,
) -> None:
    """Write a first policy file."""
    from sandbox.onboarding import draft, starters

    if policy.exists():
        raise PolicyError(f"{policy} already exists. Move it, or name another file with --policy.")
    is_script = starter.endswith(".py")
    is_package = (
        any(Path(starter).glob("*.py"))
        and not files("sandbox_starters").joinpath(f"{starter}.yaml").is_file()
    )
    is_code = is_script or is_package
    try:
        text = (
            draft.draft(Path(starter), policy.parent)
            if is_code
            else starters.starter(starter, policy.parent)
        )
        with policy.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise PolicyError(f"{policy} cannot be written: {error}") from None
    if is_script:
        say(f"Wrote {policy}. Read it, then give it to Executor in {starter}.")
    else:
        say(f"Wrote {policy}. `sandbox policy check` shows what it grants; `sandbox run` uses it.")
