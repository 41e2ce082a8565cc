"""Runs: their context, what has entered them, and their transcripts."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import starmap

from sandbox.errors import RunError
from sandbox.models import Call, Event, Json, JsonObject, Status
from sandbox.store import calls
from sandbox.store.database import Sql
from sandbox.store.records import (
    COLUMNS,
    ENDED,
    EVERY_RUN,
    PAGE,
    Record,
    canonical,
    digest,
    now,
    select,
    stream,
    to_json,
)
from sandbox.store.schema import IS_RUN
from sandbox.store.store import Store
from sandbox.text import one_line

FEW_RUNS = 500

_OF_RUN = f"SELECT {COLUMNS} FROM records WHERE run_id = ? AND seq > ?"  # nosec B608
_SINCE = f"{_OF_RUN} UNION ALL {_OF_RUN} ORDER BY seq LIMIT {PAGE}"


def begin(store: Store, body: JsonObject, prompt: str) -> str:
    run_id = f"run_{now() // 1_000_000:08x}{os.urandom(6).hex()}"
    with store.write() as writer:
        writer.append("run", run_id, body)
        for pair in pairs(body["context"]):
            writer.sql("INSERT INTO contexts VALUES (?, ?)", (pair, run_id))
        if prompt:
            writer.append("user", run_id, {"text": prompt})
    return run_id


def pairs(context: Mapping[str, Json]) -> set[str]:
    """One token for each entry, so that contexts compare as sets, and 1 is not true."""
    return {digest(canonical(entry))[:32] for entry in context.items()}


def within(sql: Sql, table: str, context: Mapping[str, Json]) -> tuple[str, tuple[str, ...]]:
    """A condition on `table`, with its parameters: the row's run has all these entries."""
    # A few runs are best read one by one. With many, the newest rows soon give a page.
    few = "run_id IN (SELECT run_id FROM contexts WHERE pair = ?)"
    many = f"EXISTS (SELECT 1 FROM contexts WHERE pair = ? AND run_id = {table}.run_id)"  # nosec B608
    is_common = f"SELECT 1 FROM contexts WHERE pair = ? LIMIT 1 OFFSET {FEW_RUNS}"  # nosec B608
    tokens = tuple(pairs(context))
    conditions = [many if sql(is_common, (token,)) else few for token in tokens]
    return " AND ".join(conditions) or "1 = 1", tokens


def opening(sql: Sql, run_id: str, having: Mapping[str, Json] | None = None) -> Record:
    """A run's first record. One whose context lacks an entry of `having` seems not to exist."""
    for record in select(sql, "run_id = ? ORDER BY seq LIMIT 1", one_line(run_id)):
        if record.kind == "run" and (not having or pairs(having) <= pairs(record.body["context"])):
            return record
    raise RunError(f"There is no run {run_id[:80]!r} in this store.")


def openings(sql: Sql) -> Iterator[Record]:
    """Every run's first record, oldest first."""
    return stream(sql, IS_RUN)


def newest(sql: Sql, context: Mapping[str, Json], before: int, limit: int) -> list[Record]:
    condition, tokens = within(sql, "records", context)
    condition = f"{IS_RUN} AND {condition} AND seq < ? ORDER BY seq DESC LIMIT ?"
    return select(sql, condition, *tokens, before, limit)


def records(sql: Sql, run_id: str, after: int = 0) -> Iterator[Record]:
    return stream(sql, "run_id = ?", run_id, after=after)


def summary(sql: Sql, run_id: str) -> tuple[Record, str, int, int]:
    """A run's last record, its prompt, and how many calls it has made and has waiting."""
    [last] = select(sql, "run_id = ? ORDER BY seq DESC LIMIT 1", run_id)
    said = select(sql, "run_id = ? AND kind = 'user' ORDER BY seq LIMIT 1", run_id)
    [(made, waiting)] = sql(
        "SELECT (SELECT count(DISTINCT call_id) FROM records"
        " WHERE run_id = ? AND kind = 'decision'),"
        " (SELECT count(*) FROM requests WHERE run_id = ? AND status = 'pending')",
        (run_id, run_id),
    )
    return last, said[0].details.text if said else "", made, waiting


def has(sql: Sql, run_id: str, context: Mapping[str, Json]) -> bool:
    """Whether the run's context has all these entries."""
    try:
        return not context or bool(opening(sql, run_id, context))
    except RunError:
        return False


def events(sql: Sql, run_id: str, after: int = 0) -> Iterator[Event]:
    decisions: dict[str, Record] = {}
    for record in _own_and_general(sql, run_id, after):
        if record.kind == "user":
            yield Event(record.seq, "user", record.details.text)
        elif record.kind == "untrusted":
            yield Event(record.seq, "untrusted", record.details.text)
        elif record.kind == "restore":  # what the run read since the backup is not known
            yield Event(record.seq, "untrusted", "")
        elif record.kind == "decision":
            decisions[record.call_id] = record
        if record.status in ENDED:
            decision = decisions.pop(record.call_id, None) or _decision(sql, record.call_id)
            call = Call(record.call_id, run_id, record.tool, decision.body.get("arguments", {}))
            text, value = record.body["content"], record.result().value
            labels = decision.body.get("labels", {})
            yield Event(record.seq, "call", text, call, Status(record.status), value, labels)


def _own_and_general(sql: Sql, run_id: str, after: int) -> Iterator[Record]:
    """The run's records, and those for every run that came after its start."""
    has_begun = after > 0
    while True:
        rows = sql(_SINCE, (run_id, after, EVERY_RUN, after))
        for record in starmap(Record, rows):
            has_begun = has_begun or record.run_id == run_id
            if has_begun:
                yield record
        if len(rows) < PAGE:
            return
        after = rows[-1][0]


def _decision(sql: Sql, call_id: str) -> Record:
    return [record for record in calls.history(sql, call_id) if record.kind == "decision"][-1]


def append_transcript(store: Store, run_id: str, items: list[Json]) -> None:
    text = to_json(items)
    with store.write() as writer:
        [(last,)] = writer.sql("SELECT max(position) FROM transcripts WHERE run_id = ?", (run_id,))
        writer.sql("INSERT INTO transcripts VALUES (?, ?, ?)", (run_id, (last or 0) + 1, text))


def load_transcript(sql: Sql, run_id: str, after: int) -> list[tuple[int, Json]]:
    """Each item that came after the append numbered `after`, with the number of its own."""
    later = "SELECT position, items FROM transcripts WHERE run_id = ? AND position > ?"
    rows = sql(f"{later} ORDER BY position", (run_id, after))
    return [(number, item) for number, text in rows for item in json.loads(text)]
