"""Appends to the log. The threads of a process share commits, and processes share no lock.

A commit locks only the runs and the budgets that it touches. On PostgreSQL it takes one round
trip, or two if it has to read first.
"""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

from sandbox import forks
from sandbox.errors import StoreError
from sandbox.models import Charge, JsonObject
from sandbox.store.budgets import Spending
from sandbox.store.database import Batcher, Database, Job, Row, Sql, Statement, Transaction, Unmet
from sandbox.store.head import Mark, read_head
from sandbox.store.keys import Key, Keys
from sandbox.store.records import COLUMNS, RUNNING, Entry, Record, now, to_json
from sandbox.store.signer import Signer

_APPEND = f"INSERT INTO records ({COLUMNS}) VALUES ({{next_seq}}{', ?' * 12}, ''){{returning}}"  # nosec B608
_HOLDS = "SELECT 1 FROM records WHERE seq = ? AND hash = ?"


class Check(NamedTuple):
    """If the query gives any row, the change is not made and `error` is raised."""

    sql: str
    parameters: Sequence[object]
    error: Exception | type[Exception]


@dataclass(slots=True)
class Change:
    """What one commit writes, all or nothing. Changes to one run take turns."""

    entries: Sequence[Entry]
    checks: Sequence[Check] = ()
    statements: Sequence[Statement] = ()  # run after the entries are appended
    durable: bool = False  # it survives a power cut
    charges: Sequence[Charge] = ()  # must fit their budgets
    spends: bool = True  # whether the charges are also taken
    run_id: str = ""  # by default, that of the first entry
    records: Sequence[Record] = ()  # what the entries became, even if the commit then failed


class Writer:
    """Thread-safe, and usable on both sides of a fork."""

    def __init__(self, database: Database, keys: Keys) -> None:
        self._database = database
        self._keys = keys
        self._append = _APPEND.format_map(database.dialect)
        self._start_afresh()
        forks.register(self)

    def commit(self, change: Change) -> list[Record]:
        change.records = records = [_unsealed(entry) for entry in change.entries]
        change.run_id = change.run_id or (records[0].run_id if records else "")
        self._batcher.run(change)
        return records

    def refuse_if_restored(self) -> None:
        """The log must still hold what this process, and this machine, last wrote to it."""
        database = self._database
        head, own = read_head(database.head_file), self.signer.written
        is_lost = head.lost(database.read, self._keys) or not own.is_kept(database.read, self._keys)
        if is_lost or database.read("SELECT 1 FROM signer WHERE restored <> 0"):
            if own.seq:
                self.signer.save_head()  # which shows it to the machine's other processes
            raise StoreError(
                f"The store {database.name} has lost records that it once held, so no call may run."
                " If it was restored from a backup, run `sandbox store accept-restore`."
                " If not, run `sandbox audit verify`."
            )
        self._excused = {Mark(), *(m for m in (head.written, own) if not m.is_in(database.read))}

    def before_fork(self) -> None:
        pass

    def after_fork(self, in_child: bool) -> None:
        if in_child:  # it has neither its parent's threads nor its duties
            self._start_afresh()

    def _start_afresh(self) -> None:
        self.signer = Signer(self._database, self._keys)
        self._batcher = Batcher(self._commit_all)
        self._id, self._count = new_writer(), 0
        self._excused = {Mark()}  # records that are gone for a reason that the log gives

    def _commit_all(self, jobs: list[Job[Change]]) -> None:
        for together in _rounds(jobs) if len(jobs) > 1 else (jobs,):
            try:
                self._commit(together)
            except Unmet:
                # The key was rotated, or a record that was looked for is pruned or lost.
                self._keys.reload()
                self.refuse_if_restored()
                try:
                    self._commit(together)
                except Unmet:
                    raise self._database.failure("it changed during a commit") from None

    def _commit(self, jobs: list[Job[Change]]) -> None:
        key, signer = self._keys.current, self.signer
        durable, locks = False, []
        checks: list[Check] = []
        charges: list[tuple[str, Charge]] = []
        for job in jobs:
            change = job.item
            durable |= change.durable
            locks.append(change.run_id)
            checks += change.checks
            charges += zip(repeat(change.run_id), change.charges)
        spending = Spending(charges) if charges else None
        guard = self._guard(key, checks, durable)
        records: list[Record] = []
        statements: list[Statement] = []
        errors = []
        try:
            with self._database.transaction(durable, [*locks, *(spending or ())]) as sql:
                if checks or durable:  # as for every decision: something will depend on it
                    self._database.check_in_place()
                failed = _read(sql, guard, bool(checks), spending)
                for job in jobs:
                    errors.append(error := _refusal(job.item, failed, spending))
                    if error is None:
                        records += job.item.records
                        statements += job.item.statements
                statements += spending.statements if spending else ()
                numbers = sql.commit(self._appends(records, key) + statements)
        except BaseException:
            self._id, self._count = new_writer(), 0  # nobody knows how far the old one got
            raise
        for record, rows in zip(records, numbers, strict=False):
            record.seq = rows[0][0]
        for job, error in zip(jobs, errors, strict=True):
            job.result, job.error = True, error
        if records:
            signer.written = Mark(records[-1].seq, records[-1].hash)
            if signer.is_idle:
                signer.wake()

    def _appends(self, records: list[Record], key: Key) -> list[Statement]:
        appends = []
        for record in records:
            self._count += 1
            appends.append(Statement(self._append, _seal(record, key, self._id, self._count)))
        return appends

    def _guard(self, key: Key, checks: list[Check], durable: bool) -> Statement:
        """Gives a row only if this process may write, with a column for each check that fails.

        The key must be in force, and the log must hold what was last written. Before anything
        that has effects, that goes for the machine's other processes too.
        """
        marks = [self.signer.written]
        if durable or not marks[0].seq:
            marks.append(read_head(self._database.head_file).written)
        columns, holds = "", ""
        values: list[object] = []
        for check in checks:
            columns += f"EXISTS ({check.sql}), "
            values += check.parameters
        values.append(key.public)
        for mark in marks:
            if mark not in self._excused:
                holds += f" AND EXISTS ({_HOLDS})"
                values += mark
        may_write = f"SELECT {columns}1 FROM signer WHERE key = ? AND restored = 0{holds}"  # nosec B608
        return Statement(may_write, values)


def new_writer() -> str:
    return os.urandom(8).hex()


def append_alone(sql: Sql, database: Database, key: Key, entry: Entry, seq: int = 0) -> Record:
    """For a transaction that excludes all others, and needs none of a writer's checks."""
    record = _unsealed(entry)
    statement = _APPEND.format_map(database.dialect | ({"next_seq": f"{seq:d}"} if seq else {}))
    [(record.seq,)] = sql(statement, _seal(record, key, new_writer(), 1))
    return record


def _unsealed(entry: Entry) -> Record:
    kind, run_id, body, call_id, tool, status = entry
    record = Record(0, now(), kind, run_id, call_id, tool, str(status), _as_text(body))
    record.salt = os.urandom(16).hex()
    return record


def _as_text(body: JsonObject) -> str:
    import pydantic_core  # several times as fast as `json`, but not needed to read the log

    try:
        return pydantic_core.to_json(body, ensure_ascii=True).decode()
    except ValueError:  # it takes no lone surrogate
        return to_json(body)


def _seal(r: Record, key: Key, writer: str, number: int) -> Row:
    r.writer, r.number = writer, number
    r.hash = r.computed_hash()
    r.seal = key.seal(r.hash)
    names = (r.kind, r.run_id, r.call_id, r.tool, r.status)
    return (r.time, *names, r.text, r.hash, r.seal, writer, number, r.salt)


def _read(
    sql: Transaction, guard: Statement, has_checks: bool, spending: Spending | None
) -> Iterator[object]:
    """Whether each check fails. If there is nothing to learn, the guard goes with the writes."""
    if not (has_checks or spending):
        sql.waiting.append(Statement(guard.sql, guard.parameters, required=True))
        return iter(())
    rows, *answers = sql.all([guard, *(spending.queries() if spending else ())])
    if not rows:
        raise Unmet
    if spending:
        spending.read(iter(answers), sql)
    return iter(rows[0])


def _refusal(
    change: Change, failed: Iterator[object], spending: Spending | None
) -> Exception | None:
    """Why the change may not be made. It takes one value of `failed` for each of its checks."""
    error = None
    for check in change.checks:
        if next(failed):
            error = error or check.error
    if error is None and spending:
        return spending.take(change.run_id, change.charges, change.spends)
    return error() if isinstance(error, type) else error


def _rounds(jobs: list[Job[Change]]) -> Iterator[list[Job[Change]]]:
    """All checks of a commit come before its writes. So a change that could depend on an earlier
    one waits for the next commit."""
    while jobs:
        first: list[Job[Change]] = []
        later: list[Job[Change]] = []
        touched: set[tuple[str, str]] = set()
        for job in jobs:
            change = job.item
            calls = {(change.run_id, record.call_id) for record in change.records}
            whole_run = (change.run_id, "")
            is_free = touched.isdisjoint(calls - {whole_run}) and not (
                change.checks and whole_run in touched
            )
            (first if is_free else later).append(job)
            # A call's start or outcome says nothing about the run's other calls.
            is_routine = all(r.status == RUNNING or r.kind == "outcome" for r in change.records)
            touched |= calls if calls and is_routine else {*calls, whole_run}
        yield first
        jobs = later
