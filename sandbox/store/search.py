"""Finds calls by their latest records, in time that does not grow with the log."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain

from sandbox.errors import AuditError
from sandbox.models import Json, Status
from sandbox.store import fulltext, runs
from sandbox.store.database import Database, Sql
from sandbox.store.records import (
    APPROVED,
    EVERY_RUN,
    NEVER,
    PAGE,
    RUNNING,
    STATUSES,
    Record,
    as_moment,
    select,
    stream,
)
from sandbox.store.schema import HAS_STATUS, IS_RUN
from sandbox.text import did_you_mean, one_line

FEW_CALLS = 500

# Not `=`, which PostgreSQL takes to be rare, and then sorts all matches to find the first few.
_IS_LATEST = "seq >= (SELECT max(seq) FROM records later WHERE later.call_id = records.call_id)"
_LATEST = (
    "(SELECT {} FROM records later WHERE later.call_id = records.call_id ORDER BY seq DESC LIMIT 1)"
)
_OF_TOOL = " AND tool = ?"
_IS_NOTE = "kind IN ('user', 'untrusted')"
_OPEN = {RUNNING: "running", Status.PENDING: "requests", APPROVED: "requests"}

_Conditions = dict[str, tuple[object, ...]]  # each with its parameters


@dataclass(frozen=True)
class Query:
    """Times are those of a call's latest record. `since` is included, and `until` is not."""

    run: str | None = None
    tool: str | None = None
    status: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    text: str | None = None  # anywhere in what is shown of the call, in any case

    def __post_init__(self) -> None:
        if self.status and self.status not in STATUSES:
            hint = did_you_mean(self.status, STATUSES) or f" Use one of {', '.join(STATUSES)}."
            raise AuditError(f"There is no status {self.status[:40]!r}.{hint}")


def last_seq(sql: Sql, before: int = NEVER) -> int:
    return int(sql("SELECT max(seq) FROM records WHERE seq < ?", (before,))[0][0] or 0)


def last_hash(sql: Sql, context: Mapping[str, Json]) -> str:
    """Of the latest record in the runs with this context."""
    condition, pairs = runs.within(sql, "records", context)
    rows = sql(f"SELECT hash FROM records WHERE {condition} ORDER BY seq DESC LIMIT 1", pairs)  # nosec B608
    return str(rows[0][0]) if rows else ""


def record_at(sql: Sql, seq: int) -> Record | None:
    return next(iter(select(sql, "seq = ?", seq)), None)


def open_calls(sql: Sql) -> set[int]:
    """The latest record of each."""
    return {seq for (seq,) in sql("SELECT seq FROM running UNION ALL SELECT seq FROM requests")}


def in_order(sql: Sql, after: int, end: int) -> Iterator[Record]:
    return stream(sql, "seq <= ?", end, after=after)


def span(sql: Sql, query: Query) -> range:
    """Numbers that take in all records within the query's times. Times follow no order."""
    if not (query.since or query.until):
        return range(1, last_seq(sql) + 1)
    timely = f"SELECT seq FROM records WHERE {HAS_STATUS} AND time >= ? AND time < ?"  # nosec B608
    statement = f"SELECT min(seq), max(seq) FROM ({timely} UNION ALL SELECT seq FROM running) a"  # nosec B608
    [(first, last)] = sql(statement, _times(query))
    return range(first or 1, (last or 0) + 1)


def _times(query: Query) -> tuple[int, int]:
    since = as_moment(query.since) if query.since else 0
    return since, as_moment(query.until) if query.until else NEVER


def find(
    database: Database,
    query: Query,
    context: Mapping[str, Json],
    within: range,
    limit: int,
    newest: bool,
) -> list[tuple[int, str]]:
    """The newest or oldest calls, whatever their text: the latest record's number, and the id."""
    sql, conditions = database.search, ["seq >= ? AND seq < ?", _IS_LATEST]
    values: list[object] = [within.start, within.stop]
    if query.since or query.until:
        conditions.append("time + 0 >= ? AND time + 0 < ?")
        values += _times(query)
    if context:
        condition, pairs = runs.within(sql, "records", context)
        conditions.append(condition)
        values += pairs
    found = []
    for condition, more in _index_ranges(query):
        where = " AND ".join([condition, *conditions])
        order = "DESC" if newest else "ASC"
        table = database.dialect["records_by_tool"] if condition.endswith(_OF_TOOL) else "records"
        statement = f"SELECT seq, call_id FROM {table} WHERE {where} ORDER BY seq {order} LIMIT ?"  # nosec B608
        found += sql(statement, (*more, *values, limit))
    return sorted(found, reverse=newest)[:limit]


def calls_with_text(
    database: Database, query: Query, context: Mapping[str, Json], before: int
) -> Iterator[tuple[int, list[Record]]]:
    """Each call's records, newest first by the number of the last one that holds the text."""
    conditions, wanted = {"status <> ''": ()}, fulltext.fold(query.text or "")
    more = _filters(query, _LATEST.format("status"), _LATEST.format("time"))
    scans = False
    if context or more:  # if these leave only a few calls, reading them beats the index
        few = find(database, query, context, span(database.search, query), FEW_CALLS + 1, True)
        if scans := len(few) <= FEW_CALLS:
            ids = tuple(call_id for _, call_id in few) or ("none",)
            more[f"call_id IN ({','.join('?' * len(ids))})"] = ids
    for page in _with_text(database, query, context, conditions | more, before, scans):
        found = histories(database.search, [(NEVER, record.call_id) for record in page])
        by_call = {history[0].call_id: history for history in found}
        for record in page:
            history = by_call.get(record.call_id, [])
            later = (each for each in history if each.seq > record.seq)
            if history and not any(fulltext.holds(each, wanted) for each in later):
                yield record.seq, history


def notes(
    database: Database, query: Query, context: Mapping[str, Json], before: int
) -> Iterator[Record]:
    """The user's words and added text, newest first."""
    conditions = {_IS_NOTE: (), **_filters(query, "status", "time")}
    return chain.from_iterable(_with_text(database, query, context, conditions, before))


def find_runs(
    database: Database, query: Query, context: Mapping[str, Json], before: int
) -> Iterator[tuple[int, str]]:
    """Newest first, by their start or else by the last record that matches, and with its number."""
    if not (query.text or query.tool or query.status):
        conditions = {IS_RUN: (), **_filters(query, "status", "time")}
        for page in _with_text(database, query, context, conditions, before):
            yield from ((record.seq, record.run_id) for record in page)
        return
    started = "(SELECT time FROM records a WHERE a.run_id = records.run_id ORDER BY seq LIMIT 1)"
    conditions = _filters(query, _LATEST.format("status"), started)
    seen = {"", EVERY_RUN}
    for page in _with_text(database, query, context, conditions, NEVER):
        for record in page:
            if record.run_id not in seen and record.seq < before:
                yield record.seq, record.run_id
            seen.add(record.run_id)


def histories(sql: Sql, found: Sequence[tuple[int, str]]) -> list[list[Record]]:
    """The records of each call that was found, as it stood when it matched."""
    latest = {call_id: seq for seq, call_id in found}
    calls: dict[str, list[Record]] = {call_id: [] for call_id in latest}
    ids = [call_id for call_id in latest if call_id]  # only an edited record lacks one
    records = select(sql, f"call_id IN ({','.join('?' * len(ids))})", *ids) if ids else []
    for record in sorted(records, key=lambda record: record.seq):
        if record.seq <= latest[record.call_id]:
            calls[record.call_id].append(record)
    return [history for history in calls.values() if history]


def _filters(query: Query, status: str, time: str) -> _Conditions:
    """`status` and `time` are the expressions that give them."""
    conditions: _Conditions = {}
    if query.tool:
        conditions["tool || '' = ?"] = (one_line(query.tool),)
    if query.status:
        conditions[f"{status} || '' = ?"] = (str(query.status),)
    if query.since or query.until:
        conditions[f"{time} BETWEEN ? AND ? - 1"] = _times(query)
    return conditions


def _with_text(
    database: Database,
    query: Query,
    context: Mapping[str, Json],
    conditions: _Conditions,
    before: int,
    scans: bool = False,
) -> Iterator[list[Record]]:
    """Pages of the records that meet the conditions and hold the query's text, newest first."""
    sql, wanted = database.search, fulltext.fold(query.text or "")
    within, pairs = runs.within(sql, "records", context)
    conditions = {**conditions, within: pairs}
    if query.run:
        conditions["run_id = ?"] = (one_line(query.run),)
    where = " AND ".join(conditions)
    values = [value for each in conditions.values() for value in each]

    def scan(start: int, stop: int) -> Iterator[list[Record]]:
        condition = f"{where} AND seq >= ? AND seq < ? ORDER BY seq DESC LIMIT {PAGE}"
        while page := select(sql, condition, *values, start, stop):
            yield page
            stop = page[-1].seq

    def look_up(expression: str) -> Iterator[list[Record]]:
        indexed = fulltext.reach(sql)
        yield from scan(indexed + 1, before)
        for numbers in fulltext.candidates(database, expression, min(before, indexed + 1)):
            among = f"seq IN ({','.join('?' * len(numbers))}) AND {where} ORDER BY seq DESC"
            yield select(sql, among, *numbers, *values)

    expression = None if scans or query.run else fulltext.expression(database, wanted)
    for page in look_up(expression) if expression else scan(0, before):
        yield [record for record in page if fulltext.holds(record, wanted)] if wanted else page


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
                yield f"{HAS_STATUS} AND status = ?{_OF_TOOL * len(tool)}", (name, *tool)
