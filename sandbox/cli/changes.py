"""`sandbox changes`: review what a run changed in its private copy, and bring it back."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from sandbox.cli.common import FAILED, JsonOption, StoreOption, note, say, say_json
from sandbox.errors import ChangesError
from sandbox.text import one_line, size

if TYPE_CHECKING:
    from sandbox.workspace import Changes

app = typer.Typer(help="Review and apply what runs changed in their copies.", no_args_is_help=True)

RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
ByOption = Annotated[str | None, typer.Option("--by", help="Your name, for the log.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


@app.command("list")
def list_copies(as_json: JsonOption = False) -> None:
    """List the private copies on this machine."""
    from sandbox.workspace.copy import Copy

    copies = sorted(filter(Copy.exists, Copy.all()), key=Copy.idle_seconds)
    for copy in copies:
        run, folder, hours = copy.run_id, copy.origin.workdir, copy.idle_seconds() / 3600
        if as_json:
            say_json({"run": run, "folder": folder, "copy": copy.tree.root, "bytes": copy.size()})
        else:
            say(f"{run}  {size(copy.size()):>9}  idle {hours:.0f} h  {one_line(folder)}")
    if not copies:
        note("There are no private copies.")


@app.command()
def show(
    run: RunArgument,
    summary: Annotated[bool, typer.Option("--summary", help="Leave out the diffs.")] = False,
    store: StoreOption = None,
) -> None:
    """Show the run's changes. The next `apply` applies exactly these, or nothing."""
    with _changes_of(run, store) as changes:
        say((changes.review().summary() if summary else changes.diff()).rstrip("\n"))


@app.command()
def apply(
    run: RunArgument,
    paths: Annotated[list[str] | None, typer.Argument(help="Only these files or folders.")] = None,
    yes: YesOption = False,
    by: ByOption = None,
    store: StoreOption = None,
) -> None:
    """Apply the run's changes to your folder. If you have not seen them, they are shown first."""
    with _changes_of(run, store) as changes:
        if not changes.was_shown():
            say(changes.diff().rstrip("\n"))
            if not yes and sys.stdin.isatty() and not typer.confirm("Apply?", err=True):
                raise typer.Exit(FAILED)
        say(_applied(changes, changes.apply(by=by, paths=paths or None)))


@app.command()
def undo(run: RunArgument, by: ByOption = None, store: StoreOption = None) -> None:
    """Take back the run's last apply. The changes stay in its copy."""
    with _changes_of(run, store) as changes:
        say(f"Put back {_files(changes.undo(by=by))}.")


@app.command()
def branch(
    run: RunArgument,
    name: Annotated[str | None, typer.Argument(help="By default, sandbox/RUN.")] = None,
    by: ByOption = None,
    store: StoreOption = None,
) -> None:
    """Put the run's commits on a new branch of your repository. No file of yours changes."""
    with _changes_of(run, store) as changes:
        say(f"The run's commits are on the branch {changes.branch(name, by=by)}.")


@app.command()
def discard(
    run: RunArgument, yes: YesOption = False, by: ByOption = None, store: StoreOption = None
) -> None:
    """Remove the run's copy, with any work that was not applied."""
    with _changes_of(run, store) as changes:
        if not yes and sys.stdin.isatty() and (review := changes.review()).has_work():
            note(review.summary())
            if not typer.confirm("Discard this work for good?", err=True):
                raise typer.Exit(FAILED)
        changes.discard(by=by)
        say("The copy is removed.")


def offer_to_apply(changes: Changes) -> None:
    """Ends a conversation: sums up its changes, and asks whether to apply them."""
    try:
        review = changes.review()
        if not (review or review.has_commits):
            return
        note(f"\n{review.summary()}")
        if review.has_commits:
            note(f"To get its commits as a branch: sandbox changes branch {changes.run_id}")
        while review and sys.stdin.isatty() and sys.stderr.isatty():
            answer = typer.prompt("Apply these changes? [y]es, [n]o, [d]iff", "n", err=True)
            if answer.lower() in ("y", "yes"):
                note(_applied(changes, changes.apply(review.digest)))
                return
            if answer.lower() in ("n", "no"):
                break
            note(review.diff())
    except ChangesError as error:
        note(f"error: {error}")
    except typer.Abort:
        note()
    note(
        f"Your folder is unchanged. Later: sandbox changes show | apply | discard {changes.run_id}"
    )


@contextmanager
def _changes_of(run: str, store: str | None) -> Iterator[Changes]:
    from sandbox.store import open_store
    from sandbox.workspace import Changes

    with open_store(store, create=False) as opened:
        if not (changes := Changes(opened, run)).exists():
            raise ChangesError(f"The run {run} has no private copy. See `sandbox changes list`.")
        yield changes


def _applied(changes: Changes, paths: list[str]) -> str:
    if not paths:
        return "There is nothing to apply."
    return f"Applied {_files(paths)}. To take that back: sandbox changes undo {changes.run_id}"


def _files(paths: list[str]) -> str:
    return f"{len(paths)} file{'s' * (len(paths) != 1)}"
