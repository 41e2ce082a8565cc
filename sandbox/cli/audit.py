"""`sandbox audit`: read, verify and export the log."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from sandbox.cli import records
from sandbox.cli.common import FAILED, JsonOption, StoreOption, note, say, say_json
from sandbox.cli.records import (
    RunOption,
    SinceOption,
    StatusOption,
    TextOption,
    ToolOption,
    UntilOption,
)
from sandbox.errors import AuditError

if TYPE_CHECKING:
    from sandbox.audit import AuditLog

app = typer.Typer(help="Read, verify and export the log of all calls.", no_args_is_help=True)

LimitOption = Annotated[
    int, typer.Option("--limit", "-n", min=0, max=10**9, help="How many of the latest.")
]


class Format(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"


@app.command("list")
def list_calls(
    run: RunOption = None,
    tool: ToolOption = None,
    status: StatusOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    text: TextOption = None,
    limit: LimitOption = 50,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """The latest calls, oldest first."""
    query = records.query(run, tool, status, since, until, text)
    with _log(store) as log:
        found = list(islice(log.newest(query, limit + 1), limit + 1))
    calls = found[:limit][::-1]
    if as_json:
        say_json([call.as_json() for call in calls])
    elif calls:
        records.table(records.CALL_HEADINGS, [records.call_row(call) for call in calls])
    if len(found) > limit:
        note(f"These are the latest {limit}. Raise --limit for more.")
    elif not calls and not as_json:
        note("No call matches.")


@app.command()
def show(
    id: Annotated[str, typer.Argument(help="A call's id, or a run's.")],
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """All that is known of one call, or the timeline of one run."""
    with _log(store) as log:
        if id.startswith("run_"):
            run, timeline = log.run(id), log.timeline(id)
            if as_json:
                say_json({**run.as_json(), "timeline": [entry.as_json() for entry in timeline]})
            else:
                records.show_run(run, timeline)
        elif as_json:
            say_json(log.call(id).as_json())
        else:
            records.show_call(log.call(id))


@app.command()
def tail(
    run: RunOption = None,
    tool: ToolOption = None,
    status: StatusOption = None,
    limit: LimitOption = 10,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """The latest calls, and then each as it changes, until Ctrl-C."""
    query = records.query(run, tool, status)
    with _log(store) as log, suppress(KeyboardInterrupt):
        seen = log.position()
        latest = (call for call in log.newest(query) if call.seq <= seen)
        calls = iter(list(islice(latest, limit))[::-1])
        while True:
            for call in calls:
                seen = max(seen, call.seq)
                if as_json:
                    say_json(call.as_json())
                else:
                    say("  ".join(map(str.ljust, records.call_row(call), (0, 29, 8, 0, 0))))
            time.sleep(0.2)
            calls = log.oldest(query, after=seen)


@app.command()
def stats(
    run: RunOption = None,
    tool: ToolOption = None,
    status: StatusOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """How the calls of each tool ended, and how long they ran."""
    query = records.query(run, tool, status, since, until)
    with _log(store) as log, records.progress("Counting") as progress:
        found = log.stats(query, progress=progress)
    if as_json:
        say_json(found.as_json())
    else:
        records.show_stats(found)


@app.command()
def verify(
    file: Annotated[
        Path | None, typer.Argument(help="An export. Else the store.", exists=True, dir_okay=False)
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="The public key, or its file: see `sandbox audit key`.")
    ] = None,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check that no record was changed, removed, moved or added, and name the first that was."""
    from sandbox.audit import AuditLog
    from sandbox.audit.export import verify_jsonl
    from sandbox.store import open_store

    public = "" if key is None else _public_key(key)
    with records.progress("Verifying") as progress:
        if file is None:
            with open_store(store, create=False) as opened:
                report = AuditLog(opened).verify(public, progress)
        elif not public:
            raise typer.BadParameter("an export needs its store's public key", param_hint="--key")
        else:
            with file.open("rb") as lines:
                report = verify_jsonl(lines, public, progress)
    if as_json:
        say_json(report.as_json())
    else:
        records.show_report(report)
    if not report.ok:
        raise typer.Exit(FAILED)


@app.command()
def export(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new file. Else standard output.")
    ] = None,
    form: Annotated[
        Format | None, typer.Option("--format", help="Else by the file's ending, or jsonl.")
    ] = None,
    run: RunOption = None,
    tool: ToolOption = None,
    status: StatusOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    store: StoreOption = None,
) -> None:
    """The whole log as JSON Lines, which verifies anywhere; or calls as CSV."""
    from sandbox.audit import AuditLog, Query
    from sandbox.audit.export import write_csv, write_jsonl

    query = records.query(run, tool, status, since, until)
    as_csv = form is Format.CSV or (form is None and output and output.suffix.lower() == ".csv")
    if not as_csv and query != Query():
        raise typer.BadParameter("only the whole log verifies, so filters need --format csv")
    with (
        records.opened(store) as opened,
        _new(output) as out,
        records.progress("Exporting") as progress,
    ):
        if as_csv:
            out.write("\ufeff" if output else "")  # or Excel guesses another encoding
            count = write_csv(AuditLog(opened).oldest(query, progress=progress), out)
            done = f"Exported {count:,} calls."
        else:
            count = write_jsonl(opened, out, progress).records
            done = f"Exported {count:,} records. They verify with --key {opened.key.public}"
    note(done)


@app.command("key")
def public_key(store: StoreOption = None) -> None:
    """The public key, with which anyone can verify the log or an export."""
    with records.opened(store) as opened:
        say(opened.key.public)


@contextmanager
def _log(location: str | None) -> Iterator["AuditLog"]:
    from sandbox.audit import AuditLog

    with records.opened(location) as store:
        yield AuditLog(store)


@contextmanager
def _new(path: Path | None) -> Iterator[TextIO]:
    """A private file that replaces none, and is removed if the export fails."""
    if path is None:
        yield sys.stdout
        return
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with open(descriptor, "w", encoding="utf-8", newline="") as file:
                yield file
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise AuditError(f"{path} cannot be written: {error.strerror}.") from None


def _public_key(key: str) -> str:
    with suppress(OSError, ValueError):
        key = Path(key).read_text(encoding="ascii")
    if not re.fullmatch("[0-9a-f]{64}", key := key.strip().lower()):
        raise typer.BadParameter("expected 64 hex digits, or their file", param_hint="--key")
    return key
