"""Verifies a store's log, while others write to it, in flat memory."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from sandbox.audit.chain import Broken, Chain
from sandbox.errors import AuditError, StoreError
from sandbox.models import JsonObject, Status
from sandbox.store import Store, search
from sandbox.store.database import Sql
from sandbox.store.head import Head, excused, read_head
from sandbox.store.keys import Checkpoint, Keys, staged
from sandbox.store.records import APPROVED, NEVER, RUNNING, Record, to_json
from sandbox.store.signer import checkpoints

Progress = Callable[[int, int], object]  # how much is done, of how much

_OPEN = (RUNNING, Status.PENDING.value, APPROVED)

log = logging.getLogger("sandbox.audit")


@dataclass(frozen=True)
class Report:
    ok: bool
    records: int  # how many were found sound
    signed: int  # how many of those are under a signature
    first_bad: int | None
    problem: str | None
    checked: str  # when, in ISO 8601
    first_bad_call: str | None = None  # as far as the bad record still says
    first_bad_run: str | None = None
    after: int = 0  # of a part of a log: the cursor that it follows
    cursor: int = 0  # the last record that was read

    @classmethod
    def of(cls, chain: Chain, error: AuditError | None = None) -> Report:
        first_bad = error.seq if isinstance(error, Broken) else None
        doubtful = 0 if first_bad is None else max(0, chain.seq - first_bad + 1)
        sound = max(0, chain.count - doubtful)
        when = datetime.now(UTC).isoformat(timespec="seconds")
        problem = None if error is None else str(error)
        signed = min(chain.count_signed, sound)
        extent = {"after": chain.after, "cursor": chain.seq}
        return cls(error is None, sound, signed, first_bad, problem, when, None, None, **extent)

    def as_json(self) -> JsonObject:
        return asdict(self)


@dataclass(frozen=True)
class Verification:
    """What is known without reading the log."""

    records: int  # the number of the latest
    signed: int  # up to this record, by the head outside the database
    problem: str | None  # the head does not fit the log
    last: Report | None  # of the latest whole verification on this machine


def verify(
    store: Store, key: str = "", progress: Progress | None = None, *, needs_head: bool = True
) -> Report:
    chain = Chain(key.split())
    try:
        head, keys = prepare(store, chain)
        with store.database.snapshot() as sql:
            for _ in walk(sql, chain, head, keys, search.last_seq(sql), progress):
                pass
        if needs_head:
            check_head_exists(store, chain)
        if damage := store.database.index_damage():
            raise AuditError(
                f"An index does not fit the records, so a search may miss some: {damage}"
            )
        report = Report.of(chain)
    except AuditError as error:
        report = Report.of(chain, error)
        if bad := search.record_at(store.database.search, report.first_bad or 0):
            call_id = str(bad.call_id) if bad.status else None
            run_id = None if bad.is_general else str(bad.run_id)
            report = replace(report, first_bad_call=call_id, first_bad_run=run_id)
    if not key and not store.database.read_only:  # a mistyped key must raise no alarm
        path = _report_file(store)
        with suppress(OSError), staged(path, to_json(report.as_json())) as name:
            os.replace(name, path)
    return report


def state(store: Store) -> Verification:
    sql, last, problem, head = store.database.search, None, None, Head()
    with suppress(OSError, ValueError, TypeError):
        last = Report(**json.loads(_report_file(store).read_bytes()))
    try:
        head = read_head(store.database.head_file)
        keys = None
        with suppress(StoreError):
            keys = store.keys if head.written.seq or head.checkpoint else None
        if lost := head.lost(sql, keys):
            problem = f"The log no longer holds record {lost.seq} as it was written."
    except (StoreError, AuditError) as error:
        problem = str(error)
    return Verification(search.last_seq(sql), head.signed.seq, problem, last)


def prepare(store: Store, chain: Chain) -> tuple[Head, Keys | None]:
    """Call it before the snapshot begins, since the head is written after what it names.

    Given a public key, the signatures can be checked without the store's own. The seals cannot.
    """
    try:
        head = read_head(store.database.head_file)
    except StoreError as error:
        raise AuditError(str(error)) from None
    if head == Head() and not search.last_seq(store.database.search):
        return head, None
    try:
        keys = store.keys
    except StoreError as error:
        if not chain.trusted:
            raise AuditError(f"{error} Or give the public key, with --key.") from None
        return head, None
    chain.trusted = chain.trusted or [keys.current.public]
    chain.keys, chain.public = keys, keys.all[0].public
    return head, keys


def walk(
    sql: Sql, chain: Chain, head: Head, keys: Keys | None, end: int, progress: Progress | None
) -> Iterator[Record | Checkpoint]:
    """Each record up to `end`, and each checkpoint, as soon as it has been checked."""
    start = chain.seq or -NEVER
    is_due = head.signed.seq > max(chain.seq, excused(sql, keys))
    marks = _merged(checkpoints(sql, start), head.checkpoint if is_due else None)
    mark = next(marks, None)
    still_open: dict[str, int] = {}
    for record in search.in_order(sql, start, end):
        if mark is not None and mark.seq < record.seq:
            chain.confirm(mark)  # which fails, since its own record was not there
        try:
            chain.add(record)
        except TypeError, ValueError:
            raise Broken(record.seq, f"Record {record.seq} is damaged.") from None
        if record.status in _OPEN:
            still_open[record.call_id] = record.seq
        else:
            still_open.pop(record.call_id, None)
        yield record
        while mark is not None and mark.seq == record.seq:
            chain.confirm(mark)
            yield mark
            mark = next(marks, None)
        if progress and (chain.count % 200 == 0 or chain.seq == end):
            progress(chain.seq, end)
    if mark is not None:
        chain.confirm(mark)
    chain.finish()
    # 7. Something outside the database vouches for the log.
    if lost := head.lost(sql, keys):
        problem = f"The log was cut or changed: record {lost.seq} is not as it was written."
        raise Broken(min(lost.seq, chain.seq + 1), problem)
    if chain.seq and not (chain.signed or keys):
        raise Broken(1, "No record is signed yet, so the public key alone proves nothing.")
    # 8. The lists of open calls, which the filters by status read, hide none.
    if end >= search.last_seq(sql) and (hidden := {*still_open.values()} - search.open_calls(sql)):
        raise Broken(min(hidden), f"The open call of record {min(hidden)} was taken off its list.")


def check_head_exists(store: Store, chain: Chain) -> None:
    path = store.database.head_file
    if chain.signed and not path.exists():
        problem = f"The log's head {path} is missing, so a cut tail would not show."
        if not store.database.shared:
            raise AuditError(problem)
        log.warning("%s Verify also on a machine that writes to this store.", problem)


def _merged(marks: Iterator[Checkpoint], head: Checkpoint | None) -> Iterator[Checkpoint]:
    """The store's checkpoints, with the head's in its place among them."""
    for mark in marks:
        if head and head.seq <= mark.seq:
            if head != mark:
                yield head
            head = None
        yield mark
    if head:
        yield head


def _report_file(store: Store) -> Path:
    return store.database.head_file.with_suffix(".verified")
