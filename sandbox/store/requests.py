"""Requests for approval. Each has a row until its call has started or ended."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

from sandbox.models import Charge, Json, Status
from sandbox.store import Change, Check, Entry, Statement, Store, calls, runs
from sandbox.store.calls import LATEST, Overtaken
from sandbox.store.database import Sql
from sandbox.store.records import Record, now

_SAME = "run_id = ? AND fingerprint = ? AND expires > ?"


@dataclass(frozen=True, slots=True)
class RequestRow:
    call_id: str
    run_id: str
    seq: int  # of the call's latest record
    status: str  # pending, approved, or rejected and not yet collected by its run
    expires: int
    fingerprint: str  # the same for the same call of the same tool
    private: str  # JSON that the log holds only a digest of. Not redacted, so stored encrypted.
    edited: str | None = None


def find(store: Store, call_id: str) -> RequestRow | None:
    return next(iter(_rows(store, "call_id = ?", (call_id,))), None)


def for_same_call(store: Store, run_id: str, fingerprint: str) -> RequestRow | None:
    return next(iter(_rows(store, _SAME, (run_id, fingerprint, now()))), None)


def of_format_1(sql: Sql, run_id: str) -> list[str]:
    """The ids of a run's requests whose fingerprint is the longer, unkeyed one of that format."""
    old = "SELECT call_id FROM requests WHERE run_id = ? AND length(fingerprint) = 64"
    return [call_id for (call_id,) in sql(f"{old} AND expires > ?", (run_id, now()))]


def of_run(sql: Sql, run_id: str) -> list[Record]:
    """The latest record of each call that has a request, in the order of asking."""
    rows = sql("SELECT call_id FROM requests WHERE run_id = ? ORDER BY expires, seq", (run_id,))
    return [last for (call_id,) in rows if (last := calls.latest(sql, call_id))]


def all_unanswered(store: Store) -> Iterator[RequestRow]:
    """A few at a time, so that large ones do not fill the memory."""
    after = 0
    while page := _rows(store, "status = 'pending' AND seq > ?", (after,), limit=50):
        yield from page
        after = page[-1].seq


def unanswered(
    sql: Sql, context: Mapping[str, Json], run_id: str | None = None, limit: int | None = None
) -> list[str]:
    """Their ids, oldest first."""
    within, pairs = runs.within(sql, "requests", context)
    condition, values = f"status = 'pending' AND expires > ? AND {within}", (now(), *pairs)
    if run_id is not None:
        condition, values = f"{condition} AND run_id = ?", (*values, run_id)
    statement = f"SELECT call_id FROM requests WHERE {condition} ORDER BY seq LIMIT ?"  # nosec B608
    return [call_id for (call_id,) in sql(statement, (*values, limit or 2**62))]


def add(
    store: Store,
    entry: Entry,
    after: int | None,
    charges: Sequence[Charge],
    row: RequestRow,
    *checks: Check,
) -> None:
    """Raises Overtaken if the same call has a request, and OverBudget if asking is in vain."""
    same = (row.run_id, row.fingerprint, now())
    check = Check(f"SELECT 1 FROM requests WHERE {_SAME}", same, Overtaken())  # nosec B608
    insert = Statement(
        f"INSERT INTO requests VALUES (?, ?, {LATEST}, 'pending', ?, ?, ?, NULL)",  # nosec B608
        (
            row.call_id,
            row.run_id,
            row.call_id,
            row.expires,
            row.fingerprint,
            store.encrypt(row.private),
        ),
    )
    calls.move(
        store,
        entry,
        after=after,
        charges=charges,
        checks=[*checks, check],
        statements=[insert],
        durable=True,
    )


def update(store: Store, row: RequestRow, entry: Entry, *more: Entry) -> Record:
    """Move a request on. `row` has the `seq` that was read, and the content to be stored."""
    edited, private = row.edited and store.encrypt(row.edited), store.encrypt(row.private)
    statement = Statement(
        f"UPDATE requests SET seq = {LATEST}, status = ?, edited = ?, private = ?"  # nosec B608
        " WHERE call_id = ?",
        (row.call_id, str(entry.status), edited, private, row.call_id),
    )
    checks = [unexpired(row)]
    return calls.move(
        store, entry, *more, after=row.seq, checks=checks, statements=[statement], durable=True
    )


def unexpired(row: RequestRow) -> Check:
    expired = "SELECT 1 FROM requests WHERE call_id = ? AND expires <= ?"
    return Check(expired, (row.call_id, now()), Overtaken())


def deletion(call_id: str) -> Statement:
    return Statement("DELETE FROM requests WHERE call_id = ?", (call_id,))


def collect(store: Store, rejection: Record) -> None:
    """A rejection has reached its run, so the same call may be asked about afresh."""
    store.commit(Change([], statements=[deletion(rejection.call_id)]))


def end(store: Store, last: Record, content: str) -> None:
    """End a request that nobody has rejected, and that may no longer be used."""
    body = {"content": content}
    entry = Entry("outcome", last.run_id, body, last.call_id, last.tool, Status.REJECTED)
    calls.move(store, entry, after=last.seq, statements=[deletion(last.call_id)], durable=True)


def _rows(
    store: Store, condition: str, values: Sequence[object], limit: int = 1
) -> list[RequestRow]:
    """What cannot be decrypted is left as it is, and then fails to fit its record."""
    query = f"SELECT * FROM requests WHERE {condition} ORDER BY seq LIMIT ?"  # nosec B608
    rows = store.read(query, (*values, limit))

    def clear(text: str) -> str:
        return store.decrypt(text) or text

    found = starmap(RequestRow, rows)
    return [
        replace(r, private=clear(r.private), edited=r.edited and clear(r.edited)) for r in found
    ]
