"""Finds calls by their latest records, in time that does not grow with the log."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from sandbox.errors import AuditError
from sandbox.models import Json, Status
from sandbox.store import runs
from sandbox.store.database import Sql
from sandbox.store.records import (
    APPROVED,
    NEVER,
    RUNNING,
    STATUSES,
    Record,
    as_moment,
    select,
    stream,
)
from sandbox.store.schema import HAS_STATUS
from sandbox.text import did_you_mean, one_line

# No index holds text, so one page looks through this many records, and says where it stopped.
TEXT_WINDOW = 2_000

# Not `=`, which PostgreSQL takes to be rare, and then sorts all matches to find the first few.
_IS_LATEST = "seq >= (SELECT max(seq) FROM records later WHERE later.call_id = records.call_id)"
_HAS_TEXT = (
    "EXISTS (SELECT 1 FROM records part WHERE part.call_id = records.call_id"
    " AND lower(part.call_id || ' ' || part.tool || ' ' || part.body) LIKE ? ESCAPE '!')"
)
_OPEN = {RUNNING: "running", Status.PENDING: "requests", APPROVED: "requests"}


@dataclass(frozen=True)
class Query:
    """Times are those of a call's latest record. `since` is included, and `until` is not."""

    run: str | None = None
    tool: str | None = None
    status: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    text: str | None = None  # anywhere in the call's records

    def __post_init__(self) -> None:
        if self.status and self.status not in STATUSES:
            hint = did_you_mean(self.status, STATUSES) or f" Use one of {', '.join(STATUSES)}."
            raise AuditError(f"There is no status {self.status[:40]!r}.{hint}")


def last_seq(sql: Sql, before: int = NEVER) -> int:
    return int(sql("SELECT max(seq) FROM records WHERE seq < ?", (before,))[0][0] or 0)


def extent(sql: Sql) -> tuple[int, int, set[int]]:
    """The last checkpoint, the last record and the open calls. One statement sees one state."""
    rows = sql(
        "SELECT 1, max(seq) FROM checkpoints UNION ALL SELECT 2, max(seq) FROM records"
        " UNION ALL SELECT 0, seq FROM running UNION ALL SELECT 0, seq FROM requests"
    )
    ends = dict(rows)
    return ends[1] or 0, ends[2] or 0, {seq for is_end, seq in rows if not is_end}


def in_order(sql: Sql, end: int) -> Iterator[Record]:
    return stream(sql, "seq <= ?", end, after=-(2**63))


def span(sql: Sql, query: Query) -> range:
    """Numbers that take in all records within the query's times. Times follow no order."""
    if not (query.since or query.until):
        return range(1, last_seq(sql) + 1)
    timely = f"SELECT seq FROM records WHERE {HAS_STATUS} AND time >= ? AND time < ?"  # nosec B608
    statement = f"SELECT min(seq), max(seq) FROM ({timely} UNION ALL SELECT seq FROM running) a"  # nosec B608
    [(first, last)] = sql(statement, _times(query))
    return range(first or 1, (last or 0) + 1)


def _times(query: Query) -> tuple[int, int]:
    return as_moment(query.since) if query.since else 0, as_moment(
        query.until
    ) if query.until else NEVER


def find(
    sql: Sql, query: Query, context: Mapping[str, Json], within: range, limit: int, newest: bool
) -> list[tuple[int, str]]:
    """The newest or oldest matches: for each, its latest record's number and the call's id."""
    conditions = ["seq >= ? AND seq < ?", _IS_LATEST]
    values: list[object] = [within.start, within.stop]
    if query.since or query.until:
        conditions.append("time + 0 >= ? AND time + 0 < ?")
        values += _times(query)
    if context:
        condition, pairs = runs.within(sql, "records", context)
        conditions.append(condition)
        values += pairs
    if query.text:
        conditions.append(_HAS_TEXT)
        values.append(_pattern(query.text))
    found = []
    for condition, more in _index_ranges(query):
        where = " AND ".join([condition, *conditions])
        order = "DESC" if newest else "ASC"
        statement = f"SELECT seq, call_id FROM records WHERE {where} ORDER BY seq {order} LIMIT ?"  # nosec B608
        found += sql(statement, (*more, *values, limit))
    return sorted(found, reverse=newest)[:limit]


def histories(sql: Sql, found: Sequence[tuple[int, str]]) -> list[list[Record]]:
    """The records of each call that was found, as it stood when it matched."""
    latest = {call_id: seq for seq, call_id in found}
    calls: dict[str, list[Record]] = {call_id: [] for call_id in latest}
    records = select(sql, f"call_id IN ({','.join('?' * len(latest))})", *latest) if found else []
    for record in sorted(records, key=lambda record: record.seq):
        if record.seq <= latest[record.call_id]:
            calls[record.call_id].append(record)
    return [history for history in calls.values() if history]


def _index_ranges(query: Query) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Conditions that each read one stretch of one index. `|| ''` keeps the others out of it."""
    tool = (one_line(query.tool),) if query.tool else ()
    unindexed_tool = " AND tool || '' = ?" if tool else ""
    if query.run:
        status = (str(query.status),) if query.status else ()
        has_status = "status || '' = ?" if status else "status <> ''"
        yield f"run_id = ? AND {has_status}{unindexed_tool}", (one_line(query.run), *status, *tool)
    elif not query.status and not tool:
        yield "status <> ''", ()
    else:
        for name in [str(query.status)] if query.status else STATUSES:
            if name in _OPEN:
                is_open = f"seq IN (SELECT seq FROM {_OPEN[name]})"  # nosec B608
                yield f"{is_open} AND status || '' = ?{unindexed_tool}", (name, *tool)
            else:
                yield f"{HAS_STATUS} AND status = ?{' AND tool = ?' * len(tool)}", (name, *tool)


def _pattern(text: str) -> str:
    stored = json.dumps(text)[1:-1].lower()
    return "%" + "".join(f"!{c}" if c in "!%_" else c for c in stored) + "%"
