"""Applies a retention period, a page at a time, so that calls go on and a crash loses nothing.

A run that has been idle for the whole period is deleted. In place of each stretch of deleted
records stands one signed `pruned` record, which holds the log's hash after that stretch. A run
that goes on only loses the content of its old records, so its keys still run nothing twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from sandbox.errors import AuditError
from sandbox.store import calls, fulltext
from sandbox.store.database import Sql, Statement
from sandbox.store.erasure import blanking, forgetting
from sandbox.store.records import (
    COLUMNS,
    EVERY_RUN,
    GENESIS,
    PAGE,
    Entry,
    Record,
    advance,
    as_datetime,
    now,
    select,
    stream,
)
from sandbox.store.schema import IS_RUN
from sandbox.store.store import Store
from sandbox.store.tokens import SESSION_LIFETIME
from sandbox.store.writer import Change

_OPEN_CALLS = (
    "SELECT call_id FROM requests UNION ALL SELECT call_id FROM running JOIN records USING (seq)"
)
_CLOSE_IF_IDLE = (
    "DELETE FROM runs WHERE run_id = ?"
    " AND NOT EXISTS (SELECT 1 FROM records WHERE run_id = runs.run_id AND time + 0 >= ?)"
    " AND NOT EXISTS (SELECT 1 FROM requests WHERE run_id = runs.run_id)"
    " AND NOT EXISTS (SELECT 1 FROM running JOIN records USING (seq) WHERE run_id = runs.run_id)"
)
_IS_LATEST_PRUNE = (
    "SELECT 1 WHERE (SELECT max(seq) FROM records WHERE run_id = ? AND kind = 'prune') = ?"
)
# An account needs its latest total, and the one from before its window. Rows of format 1 do not
# say how long that is.
_LAPSED = (
    "DELETE FROM spending WHERE account = ? AND time < (SELECT max(time) FROM spending"
    " WHERE account = ? AND time <= (SELECT CASE lasts WHEN 0 THEN time ELSE"
    " CASE WHEN time < ? THEN time ELSE ? END - lasts END"
    " FROM spending WHERE account = ? ORDER BY time DESC LIMIT 1))"
)
_OF_NO_RUN = (
    "DELETE FROM spending WHERE account = ? AND NOT EXISTS (SELECT 1 FROM runs WHERE run_id = ?)"
)
_HASH_SIZE = 32  # of an account's name, after its run's id


@dataclass(slots=True)
class Pruned:
    deleted: int = 0  # records
    erased: int = 0


def prune(
    store: Store, by: str, before: int, progress: Callable[[int, int], object] | None = None
) -> Pruned:
    """Verify the log first: what is deleted can no longer show that it was edited."""
    database = store.database
    store.writer.refuse_if_restored()
    calls.settle(store)
    last_old = "SELECT seq FROM records WHERE time + 0 < ? AND seq <= ? ORDER BY seq DESC LIMIT 1"
    [(through,)] = database.search(last_old, (before, database.settled())) or [(0,)]
    body = {"approver": by, "before": as_datetime(before).isoformat(), "through": through}
    [reason] = store.commit(Change([Entry("prune", EVERY_RUN, body)], durable=True))
    store.sign()
    _close_idle_runs(store, before, through)
    sweep, after = _Sweep(store, before), 0
    page = f"seq > ? AND seq <= ? ORDER BY seq LIMIT {2 * PAGE}"
    while after < through:
        with database.one_of_many([fulltext.LOCK]) as sql:
            if not sql(_IS_LATEST_PRUNE, (EVERY_RUN, reason.seq)):
                raise AuditError("Another prune has begun, and will do the rest.")
            records = select(sql, page, after, through)
            sql.commit(sweep.statements(sql, records))
        after = records[-1].seq if records else through
        if progress:
            progress(after, through)
    _prune_budgets(store, before)
    database.compact(wipe=False)
    return sweep.done


def _close_idle_runs(store: Store, before: int, through: int) -> None:
    openings = stream(store.database.search, f"{IS_RUN} AND seq <= ?", through)
    while ids := [each.run_id for each in islice(openings, PAGE)]:
        with store.database.one_of_many(ids) as sql:
            sql.commit([Statement(_CLOSE_IF_IDLE, (run_id, before)) for run_id in ids])


class _Sweep:
    """Goes through the log from its start, and knows its hash on the way."""

    def __init__(self, store: Store, before: int) -> None:
        self.done = Pruned()
        self._store = store
        self._before = before
        self._hash = GENESIS
        self._stub = 0  # the latest `pruned` record
        self._kept = (0, GENESIS)  # the last record that stays, and the log's hash after it

    def statements(self, sql: Sql, records: Sequence[Record]) -> list[Statement]:
        ids = list({record.run_id for record in records} | {""})
        among = f"SELECT run_id FROM runs WHERE run_id IN ({','.join('?' * len(ids))})"  # nosec B608
        going_on = {run_id for (run_id,) in sql(among, ids)}
        still_open = {call_id for (call_id,) in sql(_OPEN_CALLS)}
        statements: list[Statement] = []
        gone, last_deleted = [], None
        for record in records:
            previous = self._hash
            self._hash = advance(previous, record.seq, record.writer, record.hash)
            is_due = self._is_due(record) and record.call_id not in still_open
            if is_due and record.run_id not in going_on:
                gone.append(last_deleted := record)
                statements += forgetting(record) if record.kind == "run" else ()
                self.done.deleted += record.kind != "pruned"
                continue
            if last_deleted:
                statements += self._deletion(last_deleted, previous)
            self._kept, last_deleted = (record.seq, self._hash), None
            if is_due and not (record.erased or record.outlives_pruning):
                gone.append(record)
                statements.append(blanking(self._store, record, previous))
                self.done.erased += 1
        if last_deleted:
            statements += self._deletion(last_deleted, self._hash)
        return fulltext.removal(self._store.database, sql, gone) + statements

    def _is_due(self, record: Record) -> bool:
        if record.kind in ("sign_in", "sign_out"):
            return record.time < min(self._before, now() - 2 * SESSION_LIFETIME * 10**6)
        if record.is_general:  # these say what is in force, such as tokens and keys
            return record.kind == "pruned"
        return record.time < self._before

    def _deletion(self, last: Record, log_hash: str) -> list[Statement]:
        """One `pruned` record in place of all since the last one that stays."""
        kept, previous = self._kept
        start = max(kept, self._stub - 1)  # all before that is gone, though still slow to search
        self._stub = last.seq
        stub = Record(last.seq, last.time, "pruned", "", "", "", "", "", log_hash)
        proof = self._store.key.sign_remains(stub, previous)
        values = "?, ?, 'pruned', '', '', '', '', '', ?, '', '', 0, '', ?"
        return [
            Statement("DELETE FROM records WHERE seq > ? AND seq <= ?", (start, last.seq)),
            Statement("DELETE FROM checkpoints WHERE seq > ? AND seq < ?", (start, last.seq)),
            Statement(
                f"INSERT INTO records ({COLUMNS}) VALUES ({values})",  # nosec B608
                (last.seq, last.time, log_hash, proof),
            ),
        ]


def _prune_budgets(store: Store, before: int) -> None:
    page = f"SELECT DISTINCT account FROM spending WHERE account > ? ORDER BY account LIMIT {PAGE}"  # nosec B608
    account = ""
    while rows := store.database.search(page, (account,)):
        statements = []
        for (account,) in rows:
            statements.append(Statement(_LAPSED, (account, account, before, before, account)))
            if run_id := account[:-_HASH_SIZE]:
                statements.append(Statement(_OF_NO_RUN, (account, run_id)))
        store.commit(Change([], statements=statements))
