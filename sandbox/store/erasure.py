"""Removes the content of runs. Their records stay, without their bodies, so the log verifies."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from sandbox.errors import AuditError
from sandbox.models import Json
from sandbox.store import calls, fulltext, runs
from sandbox.store.database import Sql, Statement
from sandbox.store.records import PAGE, Entry, Record, hash_before, select, stream
from sandbox.store.schema import IS_RUN
from sandbox.store.store import Store
from sandbox.store.writer import Change
from sandbox.text import one_line

PATIENCE = 60.0  # seconds to wait for a run's calls to end

_VOID = "The run was erased, so this call did not run."
_IS_RUNNING = "SELECT 1 FROM running JOIN records USING (seq) WHERE run_id = ?"


@dataclass(slots=True)
class Erased:
    runs: int = 0
    records: int = 0


def erase(
    store: Store, by: str, run_id: str | None = None, context: Mapping[str, Json] | None = None
) -> Erased:
    """Of one run, or of all whose context has these entries. If it is cut off, repeat it."""
    if (run_id is None) == (not context):
        raise AuditError("Name either one run, or a context with at least one entry.")
    store.writer.refuse_if_restored()
    sql, done = store.database.search, Erased()
    openings = _having(sql, context or {}) if run_id is None else _only(sql, run_id)
    while page := list(islice(openings, PAGE)):
        for opening in page:
            _close(store, opening.run_id)
        for opening in page:
            _wait_for_calls(store, opening.run_id)
        entries = [[Entry("erasure", each.run_id, {"approver": by})] for each in page]
        erasures = [store.commit(Change(each))[0] for each in entries]
        store.sign()  # so that nobody ever sees an erased record without its signed reason
        for opening, erasure in zip(page, erasures, strict=True):
            done.records += _erase_run(store, opening, erasure.seq)
            done.runs += 1
    store.database.compact(wipe=True)
    return done


def blanking(store: Store, record: Record, previous: str) -> Statement:
    """`previous` is the log's hash before the record. Only format 1 needs it."""
    if record.writer:
        proof = record.content_hash()
    elif record.computed_hash(previous) == record.hash:
        proof = store.key.sign_remains(record, previous)
    else:
        proof = "damaged"  # a signature would hide that it had been edited
    update = "UPDATE records SET body = '', salt = '', erased = ? WHERE seq = ?"
    return Statement(update, (proof, record.seq))


def forgetting(opening: Record) -> list[Statement]:
    """What else the store knows of a run that is over."""
    run_id = opening.run_id
    return [
        Statement("DELETE FROM transcripts WHERE run_id = ?", (run_id,)),
        *(
            Statement("DELETE FROM contexts WHERE pair = ? AND run_id = ?", (pair, run_id))
            for pair in runs.context_pairs(opening)
        ),
    ]


def _only(sql: Sql, run_id: str) -> Iterator[Record]:
    return iter([runs.opening(sql, one_line(run_id), or_erased=True)])


def _having(sql: Sql, context: Mapping[str, Json]) -> Iterator[Record]:
    within, pairs = runs.within(sql, "records", context)
    found = stream(sql, f"{IS_RUN} AND {within}", *pairs)
    return (each for each in found if runs.pairs(context) <= runs.context_pairs(each))


def _close(store: Store, run_id: str) -> None:
    """After this the run takes no new call, request or text."""
    closing = Statement("DELETE FROM runs WHERE run_id = ?", (run_id,))
    store.commit(Change([], statements=[closing], run_id=run_id))
    while rows := store.read("SELECT call_id FROM requests WHERE run_id = ?", (run_id,)):
        with suppress(calls.Overtaken):
            calls.end_request(store, rows[0][0], {"content": _VOID})


def _wait_for_calls(store: Store, run_id: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while store.read(_IS_RUNNING, (run_id,)):
        if time.monotonic() > deadline:
            raise AuditError(f"A call of {run_id} is still running. Erase again once it has ended.")
        time.sleep(0.05)
        calls.settle(store)


def _erase_run(store: Store, opening: Record, before: int) -> int:
    """Newest first, since the first record is how a second try finds the run."""
    database, count = store.database, 0
    condition = (
        "run_id = ? AND seq < ? AND kind <> 'erasure' AND erased = ''"
        f" ORDER BY seq DESC LIMIT {PAGE}"
    )
    while True:
        with database.one_of_many([fulltext.LOCK]) as sql:
            page = select(sql, condition, opening.run_id, before)
            statements = fulltext.removal(database, sql, page) + _blankings(store, sql, page)
            is_last = len(page) < PAGE or page[-1].seq == opening.seq
            sql.commit(statements + forgetting(opening) if is_last else statements)
        count += len(page)
        if is_last:
            return count
        before = page[-1].seq


def _blankings(store: Store, sql: Sql, records: Sequence[Record]) -> list[Statement]:
    return [blanking(store, r, "" if r.writer else hash_before(sql, r)) for r in records]
