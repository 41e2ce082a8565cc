"""`sandbox audit`: read, verify, export and prune the log."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from sandbox.cli import records
from sandbox.cli.common import FAILED, JsonOption, StoreOption, note, say, say_json
from sandbox.cli.records import (
    ByOption,
    RunOption,
    SinceOption,
    StatusOption,
    TextOption,
    ToolOption,
    UntilOption,
    YesOption,
)
from sandbox.errors import AuditError, StoreError
from sandbox.models import JsonObject

if TYPE_CHECKING:
    from sandbox.audit import AuditLog

app = typer.Typer(help="Read, verify, export and prune the log of all calls.", no_args_is_help=True)

LimitOption = Annotated[
    int, typer.Option("--limit", "-n", min=0, max=10**9, help="How many of the latest.")
]
AfterOption = Annotated[
    int | None,
    typer.Option("--after", min=0, max=2**62, metavar="CURSOR", help="Go on from this `seq`."),
]
ContextOption = Annotated[
    bool, typer.Option("--with-context", help="Put the run's context on each line of JSON.")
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
        if text and not run:
            with records.progress("Indexing") as progress, suppress(StoreError):
                log.index(progress)
        found = list(islice(log.newest(query, limit + 1), limit + 1))
        notes = log.notes(query, limit=limit).items if text and not as_json else []
    calls = found[:limit][::-1]
    if as_json:
        say_json([call.as_json() for call in calls])
    elif calls:
        records.table(records.CALL_HEADINGS, [records.call_row(call) for call in calls])
    if notes:
        rows = [
            (records.local_time(n.time), n.run_id, n.kind, records.brief(n.text)) for n in notes
        ]
        records.table(("TIME", "RUN", "KIND", "TEXT"), rows[::-1])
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
    after: AfterOption = None,
    with_context: ContextOption = False,
    store: StoreOption = None,
    as_json: JsonOption = False,
) -> None:
    """The latest calls, and then each as it changes, until Ctrl-C."""
    query = records.query(run, tool, status)
    with _log(store) as log, suppress(KeyboardInterrupt):
        seen = log.cursor() if after is None else after
        latest = (call for call in log.newest(query) if call.seq <= seen)
        calls = iter(list(islice(latest, limit if after is None else 0))[::-1])
        context_of = lru_cache(10_000)(lambda run_id: log.run(run_id).context)
        while True:
            for call in calls:
                if as_json:
                    context = {"context": context_of(call.run_id)} if with_context else {}
                    say_json(call.as_json() | context)
                else:
                    say(
                        "  ".join(
                            map(str.ljust, records.call_row(call), (0, 29, 8, 0, 0), strict=False)
                        )
                    )
            time.sleep(0.2)
            until = max(seen, log.cursor())
            calls, seen = log.oldest(query, after=seen, until=until), until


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
    after: AfterOption = None,
    with_context: ContextOption = False,
    store: StoreOption = None,
) -> None:
    """The log as JSON Lines, which verifies anywhere; or calls as CSV."""
    from sandbox.audit import AuditLog, Query
    from sandbox.audit.export import write_csv, write_jsonl

    query = records.query(run, tool, status, since, until)
    as_csv = form is Format.CSV or (form is None and output and output.suffix.lower() == ".csv")
    if not as_csv and query != Query():
        raise typer.BadParameter("only the whole log verifies, so filters need --format csv")
    if as_csv and with_context:
        raise typer.BadParameter("only JSON Lines can carry it", param_hint="--with-context")
    with (
        records.opened(store) as opened,
        _new(output) as out,
        records.progress("Exporting") as progress,
    ):
        if as_csv:
            out.write("\ufeff" if output else "")  # or Excel guesses another encoding
            log = AuditLog(opened)
            cursor = log.cursor()
            calls = log.oldest(query, after=after or 0, until=cursor, progress=progress)
            done = f"Exported {write_csv(calls, out):,} calls."
        else:
            report = write_jsonl(opened, out, progress, after=after or 0, with_context=with_context)
            done = (
                f"Exported {report.records:,} records. They verify with --key {opened.key.public}"
            )
            cursor = report.cursor
    note(f"{done}\nGo on from here with --after {cursor}")


@app.command()
def erase(
    run: Annotated[str | None, typer.Option(help="This run.")] = None,
    context: Annotated[
        str | None, typer.Option(help='All runs with these entries, such as {"user": "ann"}.')
    ] = None,
    by: ByOption = None,
    yes: YesOption = False,
    store: StoreOption = None,
) -> None:
    """Remove all that runs said and were told, for good. The log still verifies."""
    from sandbox import audit

    if (run is None) == (context is None):
        raise typer.BadParameter("give either --run or --context")
    entries = None if context is None else _context(context)
    with records.opened(store) as opened:
        what = run or f"every run with the context {context}"
        records.confirm(f"Erase {what}? That cannot be undone.", yes)
        done = audit.erase(opened, run_id=run, context=entries, by=by)
        is_shared = opened.database.shared
    say(f"Erased {records.count(done.records, 'record')} of {records.count(done.runs, 'run')}.")
    if is_shared:
        note("PostgreSQL's files and archives may hold them for a while: see docs/audit.md.")
    if not done.runs:
        note('No run has that context. Mind the types: 7 is not "7".')
        raise typer.Exit(FAILED)


@app.command()
def prune(
    before: Annotated[str, typer.Option(help="A time, such as 90d or 2025-06-30.")],
    by: ByOption = None,
    yes: YesOption = False,
    store: StoreOption = None,
) -> None:
    """Remove what is older than a time, for good. The log still verifies."""
    from sandbox import audit

    if (cutoff := records.moment(before, "--before")) is None:
        raise typer.BadParameter("expected a time", param_hint="--before")
    with records.opened(store) as opened, records.progress("Pruning") as progress:
        records.confirm(f"Remove all from before {records.local_time(cutoff)}?", yes)
        done = audit.prune(opened, cutoff, by=by, progress=progress)
    deleted = records.count(done.deleted, "record")
    say(f"Deleted {deleted}, and erased {done.erased:,} of runs that go on.")


@app.command("rotate-key")
def rotate_key(
    prepare: Annotated[
        bool, typer.Option("--prepare", help="Only make the next key, to copy to other machines.")
    ] = False,
    by: ByOption = None,
    store: StoreOption = None,
) -> None:
    """Sign with a new key from now on. Old records and exports still verify."""
    from sandbox import audit
    from sandbox.store import rotation

    with records.opened(store) as opened:
        say(rotation.prepare(opened).public if prepare else audit.rotate_key(opened, by=by))
        path, is_shared = opened.database.key_file, opened.database.shared
    if prepare:
        note(f"Copy {path} to every machine, and then run `sandbox audit rotate-key`.")
    else:
        others = " No call runs on another machine until it has this file." * is_shared
        note(f"That is the new public key. Back up {path} again.{others}")


@app.command("key")
def public_key(
    every: Annotated[bool, typer.Option("--all", help="The earlier keys too.")] = False,
    store: StoreOption = None,
) -> None:
    """The public key, with which anyone can verify the log or an export."""
    with records.opened(store) as opened:
        say("\n".join(key.public for key in (opened.keys.all if every else [opened.key])))


@contextmanager
def _log(location: str | None) -> Iterator[AuditLog]:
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


def _context(text: str) -> JsonObject:
    with suppress(ValueError):
        if isinstance(entries := json.loads(text), dict) and entries:
            return entries
    raise typer.BadParameter('expected JSON, such as {"user": "ann"}', param_hint="--context")


def _public_key(key: str) -> str:
    with suppress(OSError, ValueError):
        key = Path(key).read_text(encoding="ascii")
    if not re.fullmatch(r"[0-9a-f]{64}(\s+[0-9a-f]{64})*", key := key.strip().lower()):
        raise typer.BadParameter("expected 64 hex digits, or their file", param_hint="--key")
    return key
