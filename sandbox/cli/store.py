"""`sandbox store`: look after the database itself."""

from pathlib import Path
from typing import Annotated

import typer

from sandbox.cli import records
from sandbox.cli.common import StoreOption, note, say
from sandbox.cli.records import ByOption, YesOption, count
from sandbox.errors import StoreError

app = typer.Typer(help="Back up and restore the store.", no_args_is_help=True)


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(help="A new file.")], store: StoreOption = None
) -> None:
    """Copy one moment of the store into a file, while calls go on."""
    from sandbox.store import restore

    with records.opened(store) as opened:
        say(f"Backed up {count(restore.back_up(opened, file), 'record')}.")
        note(f"The backup holds no key. Keep a copy of {opened.database.key_file} apart from it.")


@app.command("restore")
def put_back(
    file: Annotated[Path, typer.Argument(help="A backup.", exists=True, dir_okay=False)],
    yes: YesOption = False,
    store: StoreOption = None,
) -> None:
    """Replace all that the store holds with a backup. Calls then wait for `accept-restore`."""
    from sandbox.audit.verify import verify
    from sandbox.store import open_store, restore

    with open_store(file, create=False) as copy, open_store(store) as opened:
        keys = restore.public_keys(opened)
        with records.progress("Verifying") as progress:
            report = verify(copy, " ".join(keys), progress, needs_head=False)
        if not report.ok:
            raise StoreError(f"The backup does not verify with this store's key. {report.problem}")
        records.confirm(f"Replace all that {opened.name} holds?", yes)
        restore.put_back(opened, copy)
    say(f"Restored {count(report.records, 'record')}.")
    note("No call runs until you have run `sandbox store accept-restore`.")


@app.command("accept-restore")
def accept_restore(by: ByOption = None, store: StoreOption = None) -> None:
    """Let calls go on after the database was put back to an earlier state."""
    from sandbox.audit.upkeep import operator
    from sandbox.store import open_store, restore

    with open_store(store, create=False) as opened:
        done = restore.accept(opened, operator(by))
    voided = f"{count(done.requests, 'request')} and {count(done.allowances, 'allowance')}"
    say(f"The log now records the gap after record {done.kept}. Voided {voided}.")
    note(
        "All else is as it was at the backup. Budgets have forgotten what was spent since. Repeat"
        " any erasure, stop or revocation of a token that came after it."
    )


@app.command()
def reindex(store: StoreOption = None) -> None:
    """Make the index for searches of text again, from the records."""
    from sandbox.store import fulltext

    with records.opened(store) as opened, records.progress("Indexing") as progress:
        with opened.database.transaction(locks=[fulltext.LOCK]) as sql:
            fulltext.clear(opened.database, sql)
        fulltext.catch_up(opened.database, progress=progress)
