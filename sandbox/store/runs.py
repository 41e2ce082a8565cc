"""Runs: their context, what has entered them, and their transcripts."""

import json
import os
from collections.abc import Iterator, Mapping
from itertools import starmap

from sandbox.errors import AuditError, RunError
from sandbox.models import Call, Event, Json, JsonObject, Status
from sandbox.store import calls
from sandbox.store.database import Sql, Statement
from sandbox.store.records import (
    COLUMNS,
    ENDED,
    EVERY_RUN,
    PAGE,
    Entry,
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
from sandbox.store.writer import Change
from sandbox.text import one_line

FEW_RUNS = 500

_OF_RUN = f"SELECT {COLUMNS} FROM records WHERE run_id = ? AND seq > ?"  # nosec B608
_SINCE = f"{_OF_RUN} UNION ALL {_OF_RUN} AND kind = 'restore' ORDER BY seq LIMIT {PAGE}"
_APPEND = (
    "INSERT INTO transcripts"
    " SELECT ?, coalesce(max(position), 0) + 1, ? FROM transcripts WHERE run_id = ?"
)


def begin(store: Store, body: JsonObject, prompt: str) -> str:
    run_id = f"run_{now() // 1_000_000:08x}{os.urandom(6).hex()}"
    entries = [
        Entry("run", run_id, body),
        *[Entry("user", run_id, {"text": prompt})] * bool(prompt),
    ]
    rows = [Statement("INSERT INTO runs VALUES (?)", (run_id,))]
    rows += (
        Statement("INSERT INTO contexts VALUES (?, ?)", (p, run_id)) for p in pairs(body["context"])
    )
    store.commit(Change(entries, statements=rows))
    return run_id


def add_text(store: Store, run_id: str, kind: str, text: str) -> None:
    store.commit(Change([Entry(kind, run_id, {"text": text})], [calls.goes_on(run_id)]))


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


def opening(
    sql: Sql, run_id: str, having: Mapping[str, Json] | None = None, *, or_erased: bool = False
) -> Record:
    """A run's first record. One whose context lacks an entry of `having` seems not to exist."""
    for record in select(sql, "run_id = ? ORDER BY seq LIMIT 1", one_line(run_id)):
        if record.kind == "run" and (not having or pairs(having) <= context_pairs(record)):
            if record.erased and not or_erased:
                raise RunError(f"The run {record.run_id} has been erased.")
            return record
    raise RunError(f"There is no run {run_id[:80]!r} in this store.")


def context_pairs(opening: Record) -> set[str]:
    """An erased or damaged record has none."""
    try:
        return pairs(opening.details.context)
    except AuditError, AttributeError:
        return set()


def openings(sql: Sql) -> Iterator[Record]:
    """Every run's first record, oldest first."""
    return stream(sql, f"{IS_RUN} AND erased = ''")


def records(sql: Sql, run_id: str, after: int = 0) -> Iterator[Record]:
    return stream(sql, "run_id = ?", run_id, after=after)


def summary(sql: Sql, run_id: str) -> tuple[Record, Record | None, int, int]:
    """A run's last record, its prompt, and how many calls it has made and has waiting."""
    [last] = select(sql, "run_id = ? ORDER BY seq DESC LIMIT 1", run_id)
    said = select(sql, "run_id = ? AND kind = 'user' ORDER BY seq LIMIT 1", run_id)
    [(made, waiting)] = sql(
        "SELECT (SELECT count(DISTINCT call_id) FROM records"
        " WHERE run_id = ? AND kind = 'decision'),"
        " (SELECT count(*) FROM requests WHERE run_id = ? AND status = 'pending')",
        (run_id, run_id),
    )
    return last, next(iter(said), None), made, waiting


def has(sql: Sql, run_id: str, context: Mapping[str, Json]) -> bool:
    """Whether the run's context has all these entries."""
    try:
        return not context or bool(opening(sql, run_id, context))
    except RunError:
        return False


def events(sql: Sql, run_id: str, after: int = 0) -> Iterator[Event]:
    decisions: dict[str, Record] = {}
    for record in _own_and_general(sql, run_id, after):
        if record.erased or record.kind == "restore":
            yield from _lost(record.seq, run_id)
            continue
        if record.kind == "user":
            yield Event(record.seq, "user", record.details.text)
        elif record.kind == "untrusted":
            yield Event(record.seq, "untrusted", record.details.text)
        elif record.kind == "decision":
            decisions[record.call_id] = record
        if record.status in ENDED:
            decision = decisions.pop(record.call_id, None) or _decision(sql, record.call_id)
            if decision.erased:
                yield from _lost(record.seq, run_id)
                continue
            call = Call(record.call_id, run_id, record.tool, decision.body.get("arguments", {}))
            text, value = record.body["content"], record.result().value
            labels = decision.body.get("labels", {})
            yield Event(record.seq, "call", text, call, Status(record.status), value, labels)


def _lost(seq: int, run_id: str) -> Iterator[Event]:
    """What a run read here is no longer known, so it counts as untrusted and as private."""
    yield Event(seq, "untrusted", "")
    call = Call("", run_id, "a call that the log no longer holds", {})
    yield Event(seq, "call", "", call, Status.UNKNOWN, None, {"private": True, "redacted": True})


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
    """Encrypted, since the model needs the values that the log redacts."""
    append = Statement(_APPEND, (run_id, store.encrypt(to_json(items)), run_id))
    store.commit(Change([], [calls.goes_on(run_id)], [append], run_id=run_id))


def load_transcript(store: Store, run_id: str, after: int) -> list[tuple[int, Json]]:
    """Each item that came after the append numbered `after`, with the number of its own."""
    later = "SELECT position, items FROM transcripts WHERE run_id = ? AND position > ?"
    rows = store.read(f"{later} ORDER BY position", (run_id, after))
    items: list[tuple[int, Json]] = []
    for number, stored in rows:
        if (text := store.decrypt(stored)) is None:
            raise store.database.failure(f"the transcript of {run_id} was altered in it")
        items += ((number, item) for item in json.loads(text))
    return items
