"""What `sandbox audit` and `sandbox approvals` share: opening the store, filters and layout."""

import json
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from sandbox.cli.common import note, say
from sandbox.text import one_line, size

if TYPE_CHECKING:
    from sandbox.audit import CallView, Note, Query, Report, RunView, Stats
    from sandbox.audit.verify import Progress
    from sandbox.store import Store

_WHEN = "such as 2h, 7d or 2025-06-30T14:00"
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}

RunOption = Annotated[str | None, typer.Option("--run", help="Only this run.")]
ToolOption = Annotated[str | None, typer.Option("--tool", help="Only this tool.")]
StatusOption = Annotated[str | None, typer.Option("--status", help="Such as ok or denied.")]
SinceOption = Annotated[str | None, typer.Option("--since", help=f"From a time, {_WHEN}.")]
UntilOption = Annotated[str | None, typer.Option("--until", help="Before a time.")]
TextOption = Annotated[str | None, typer.Option("--text", help="Only calls that hold this text.")]
ByOption = Annotated[str | None, typer.Option("--by", help="Your name, for the log.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

CALL_HEADINGS = ("TIME", "CALL", "STATUS", "TOOL", "ARGUMENTS")


def opened(location: str | None) -> Store:
    """A mistyped --store is an error, and not a new, empty store."""
    from sandbox.store import open_store

    return open_store(location, create=location is None)


def query(
    run: str | None,
    tool: str | None,
    status: str | None,
    since: str | None = None,
    until: str | None = None,
    text: str | None = None,
) -> Query:
    from sandbox.audit import Query
    from sandbox.errors import AuditError

    try:
        return Query(run, tool, status, moment(since, "--since"), moment(until, "--until"), text)
    except AuditError as error:
        raise typer.BadParameter(str(error), param_hint="--status") from None


def confirm(question: str, yes: bool) -> None:
    """Only a person at a terminal is asked, so that a scheduled job needs no option."""
    if not yes and sys.stdin.isatty():
        typer.confirm(one_line(question), abort=True, err=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def local_time(when: datetime) -> str:
    return when.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def brief(value: object, width: int = 60) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= width else text[: width - 1] + "…"


def call_row(call: CallView) -> tuple[str, ...]:
    sent = call.unparsed if call.arguments is None else call.arguments
    shown = "[erased]" if call.erased and sent is None else brief(sent)
    return local_time(call.updated), call.id, call.status, call.tool, _mark(call) + shown


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    cells = [list(map(one_line, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    say("\n".join("  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells))


def show_call(call: CallView) -> None:
    unconfined = "" if call.confined else " (not confined)"
    allowance = f", by the allowance {call.allowance}" if call.allowance else ""
    facts = {
        "Call": call.id,
        "Run": call.run_id,
        "Tool": call.tool,
        "Status": call.status + (" (cancelled)" if call.cancelled else ""),
        "Log": _mark(call) or (call.erased and "erased"),
        "Started": local_time(call.started),
        "Model sent": call.unparsed or _json(call.original_arguments),
        "Arguments": _json(call.arguments),
        "Decision": call.verdict,
        "Why": "\n".join(map(one_line, call.why)),
        "Asked": call.asked_why != call.why and "\n".join(map(one_line, call.asked_why)),
        "Vouched": "\n".join(map(one_line, call.vouched)),
        "Rules": "\n".join(
            "line {line}: {verdict}: {condition}".format_map(defaultdict(str, r))
            for r in call.rules
        ),
        "Policy": call.policy,
        "Isolation": call.isolation and call.isolation + unconfined,
        "Approver": call.approver and f"{call.approver} ({call.action or 'approve'}{allowance})",
        "Limit": call.limit,
        "Time": _milliseconds(call.seconds),
        "CPU": _milliseconds(call.cpu_seconds),
        "Memory": call.peak_memory and size(call.peak_memory),
        "Network": "\n".join(json.dumps(each, ensure_ascii=False) for each in call.connections),
        "Printed": call.printed,
        "Result": call.content,
    }
    for name, text in facts.items():
        if text:
            say(f"{name + ':':<12}" + str(text).replace("\n", "\n" + " " * 10 + "| "))


def show_run(run: RunView, timeline: Sequence[CallView | Note]) -> None:
    from sandbox.audit import Note

    say(f"Run {run.id}, started {local_time(run.started)}, with context {_json(run.context)}")
    rows = [
        (local_time(each.time), "", each.kind, "", brief(each.text))
        if isinstance(each, Note)
        else call_row(each)
        for each in timeline
    ]
    table(CALL_HEADINGS, rows)


def show_stats(stats: Stats) -> None:
    statuses = [status for status, _ in stats.total.statuses.most_common()]
    rows = [
        (
            name,
            *(f"{count:,}" for count in (tally.calls, *(tally.statuses[s] for s in statuses))),
            *(_milliseconds(tally.seconds(quantile)) or "" for quantile in (0.5, 0.95)),
        )
        for name, tally in (*sorted(stats.tools.items()), ("(all)", stats.total))
    ]
    table(("TOOL", "CALLS", *map(str.upper, statuses), "MEDIAN", "P95"), rows)


def show_report(report: Report) -> None:
    if not report.ok:
        first = f" The first bad record is {report.first_bad}." if report.first_bad else ""
        first += f" It belongs to {report.first_bad_call}." if report.first_bad_call else ""
        say(f"The log does NOT verify.{first}\n{report.problem}")
        return
    unsigned = report.records - report.signed
    what = f"The part after record {report.after}" if report.after else "The log"
    say(f"{what} verifies: {report.records:,} records{'' if unsigned else ', all signed'}.")
    if unsigned:
        say(f"The last {unsigned:,} are not signed yet: their writer is running, or has crashed.")


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    """Says nothing of a job that ends within a second."""
    on_terminal = sys.stderr.isatty()
    due = time.monotonic() + 1
    drawn = False

    def report(done: int, total: int) -> None:
        nonlocal due, drawn
        if time.monotonic() >= due:
            due, drawn = time.monotonic() + (0.2 if on_terminal else 2), on_terminal
            ending = "\r" if on_terminal else "\n"
            print(f"{label}: {done / max(total, 1):.0%}", end=ending, file=sys.stderr, flush=True)

    try:
        yield report
    finally:
        if drawn:
            note(" " * (len(label) + 6))


def _mark(call: CallView) -> str:
    return "[edited: run `sandbox audit verify`] " if call.damaged else ""


def _json(value: object) -> str | None:
    return None if value is None else json.dumps(value, ensure_ascii=False)


def _milliseconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds * 1000:,.1f} ms"


def moment(text: str | None, option: str) -> datetime | None:
    try:
        if text and (ago := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd])", text)):
            return datetime.now().astimezone() - timedelta(**{_UNITS[ago[2]]: float(ago[1])})
        return datetime.fromisoformat(text).astimezone() if text else None
    except ValueError, OverflowError, OSError:
        raise typer.BadParameter(f"expected a time, {_WHEN}", param_hint=option) from None
