"""Verifies a store's log, while others write to it, in flat memory."""

import json
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

from sandbox.audit.chain import Broken, Chain
from sandbox.errors import AuditError, StoreError
from sandbox.models import JsonObject, Status
from sandbox.store import Store, keys, search
from sandbox.store.database import Sql
from sandbox.store.keys import Checkpoint, read_head, staged
from sandbox.store.records import APPROVED, RUNNING, Record, to_json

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

    @classmethod
    def of(cls, chain: Chain, error: AuditError | None = None) -> "Report":
        first_bad = error.seq if isinstance(error, Broken) else None
        sound = chain.count if first_bad is None else max(0, min(chain.count, first_bad - 1))
        when = datetime.now(UTC).isoformat(timespec="seconds")
        problem = None if error is None else str(error)
        signed = min(chain.count_signed, sound)
        return cls(error is None, sound, signed, first_bad, problem, when)

    def as_json(self) -> JsonObject:
        return asdict(self)


@dataclass(frozen=True)
class Verification:
    """What is known without reading the log."""

    records: int
    signed: int  # up to this record, by the head outside the database
    problem: str | None  # the head does not fit the log
    last: Report | None  # of the latest whole verification on this machine


def verify(store: Store, key: str = "", progress: Progress | None = None) -> Report:
    chain = Chain(key)
    try:
        for _ in walk(store, chain, progress):
            pass
        if damage := store.database.index_damage():
            raise AuditError(
                f"An index does not fit the records, so a search may miss some: {damage}"
            )
        report = Report.of(chain)
    except AuditError as error:
        report = Report.of(chain, error)
    if not key:  # or a mistyped one would raise the console's alarm
        path = _report_file(store)
        with suppress(OSError), staged(path, to_json(report.as_json())) as name:
            os.replace(name, path)
    return report


def state(store: Store) -> Verification:
    sql, last, problem, head = store.database.search, None, None, None
    with suppress(OSError, ValueError, TypeError):
        last = Report(**json.loads(_report_file(store).read_bytes()))
    try:
        head = read_head(store.database.head_file)
    except StoreError as error:
        problem = str(error)
    if head and not head.fits(sql, None):
        problem = f"The log no longer holds record {head.seq} as it was signed."
    return Verification(search.last_seq(sql), head.seq if head else 0, problem, last)


def walk(
    store: Store, chain: Chain, progress: Progress | None = None
) -> Iterator[tuple[Record, str] | Checkpoint]:
    """Each record with its line, and each checkpoint, as soon as it has been checked."""
    database = store.database
    # Head, checkpoints, records: each is written after the next, so must be read before it.
    try:
        head = read_head(database.head_file)
    except StoreError as error:
        raise AuditError(str(error)) from None
    signed_to, end, listed = search.extent(database.search)
    if end or head or signed_to:
        _use_own_key(store, chain)
    is_excused = head and keys.restores(database.search, head.seq)
    marks = _checkpoints(database.search, signed_to, None if is_excused else head)
    mark = next(marks, None)
    still_open: dict[str, int] = {}
    for record in search.in_order(database.search, end):
        line = _line(record)
        chain.add(record.seq, line, record.hash, str(record.seal))
        if record.status in _OPEN:
            still_open[record.call_id] = record.seq
        else:
            still_open.pop(record.call_id, None)
        yield record, line
        while mark is not None and mark.seq <= record.seq:
            chain.confirm(mark)
            yield mark
            mark = next(marks, None)
        if progress and (chain.count % 200 == 0 or chain.seq == end):
            progress(chain.seq, end)
    while mark is not None:
        chain.confirm(mark)
        mark = next(marks, None)
    _check_ending(store, chain, head)
    # 6. The lists of open calls, which the filters by status read, hide none.
    if hidden := set(still_open.values()) - listed:
        raise Broken(min(hidden), f"The open call of record {min(hidden)} was taken off its list.")


def _check_ending(store: Store, chain: Chain, head: Checkpoint | None) -> None:
    # 5. Something outside the database vouches for the log.
    path = store.database.head_file
    if chain.seq and not (chain.signed or chain.key):
        raise Broken(1, "No record is signed yet, so the public key alone proves nothing.")
    if head is None and chain.signed and not path.exists():
        problem = f"The log's head {path} is missing, so a cut tail would not show."
        if not store.database.shared:
            raise AuditError(problem)
        log.warning("%s Verify also on a machine that writes to this store.", problem)


def _use_own_key(store: Store, chain: Chain) -> None:
    """Given the public key, the signatures can be checked without it. The seals cannot."""
    try:
        chain.key = store.key
    except StoreError as error:
        if not chain.public:
            raise AuditError(f"{error} Or give the public key, with --key.") from None
    else:
        chain.public = chain.public or chain.key.public


def _checkpoints(sql: Sql, until: int, head: Checkpoint | None) -> Iterator[Checkpoint]:
    """The store's checkpoints, with the head in its place among them."""
    for mark in keys.checkpoints(sql, until):
        if head and head.seq <= mark.seq:
            if head != mark:
                yield head
            head = None
        yield mark
    if head:
        yield head


def _line(record: Record) -> str:
    try:
        if isinstance(record.text, str):
            return record.line()
    except (TypeError, ValueError):
        pass
    raise Broken(record.seq, f"Record {record.seq} is damaged.")


def _report_file(store: Store) -> Path:
    return store.database.head_file.with_suffix(".verified")
