"""`sandbox store`: look after the database itself."""

import getpass
from typing import Annotated

import typer

from sandbox.cli.common import StoreOption, note, say

app = typer.Typer(help="Look after the store's database.", no_args_is_help=True)

ByOption = Annotated[str | None, typer.Option("--by", help="Your name, for the log.")]


@app.callback()
def _commands() -> None:
    pass


@app.command("accept-restore")
def accept_restore(by: ByOption = None, store: StoreOption = None) -> None:
    """Let calls go on after the database was put back to an earlier state."""
    from sandbox.store import open_store, restore

    with open_store(store, create=False) as opened:
        done = restore.accept(opened, by or getpass.getuser())
    requests = f"{done.requests} request{'s' * (done.requests != 1)}"
    allowances = f"{done.allowances} allowance{'s' * (done.allowances != 1)}"
    say(
        f"The log now records the gap after record {done.kept}. Voided {requests} and {allowances}."
    )
    note(
        "Budgets have forgotten what was spent since the backup, and tokens that were revoked"
        " since then work again. Check `sandbox tokens list`."
    )
