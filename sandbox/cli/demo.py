"""`sandbox demo`."""

import re
from pathlib import Path

import typer

from sandbox.cli import audit
from sandbox.cli.common import IsolationOption, say
from sandbox.text import visible


def demo(isolation: IsolationOption = None) -> None:
    """See the gate at work. It needs no key, and leaves nothing behind."""
    import tempfile

    from sandbox.isolation import machine
    from sandbox.onboarding.demo import play

    say("The model in this demo is scripted. The gate, the processes and the log are real.")
    obstacle = None if isolation else machine.obstacle()
    chosen = "process" if obstacle else isolation or "kernel"
    if chosen == "process":
        say(
            f"{obstacle or ''} With `isolation: process`, calls are not confined: the policy, the "
            "limits and the log hold, but a tool can reach your files and the network.".lstrip()
        )
    with tempfile.TemporaryDirectory(prefix="demo-") as folder:
        store = Path(folder, "state", "store.db")
        play(Path(folder, "agent"), store, chosen, _say_in_colour)
        for command in ("list", "verify"):
            say(f"\n$ sandbox audit {command}")
            audit.app([command, "--store", str(store)], standalone_mode=False)
    say("\nNext: `sandbox init` writes a policy, and `sandbox run` starts your model under it.")


def _say_in_colour(text: str) -> None:
    colour = None
    if result := re.match(r" *<- (\w+)", text):
        colour = "green" if result[1] == "ok" else "red"
    typer.secho(visible(text), fg=colour, bold=bool(re.match(r"\n\d\.", text)))
