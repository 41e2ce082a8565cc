"""The life of a call: its records, and its rows in `requests` and `running` until it ends.

    (new) -> invalid | denied | held | running | pending
    pending -> approved | rejected          approved -> running | invalid | denied | rejected
    running -> ok | error | timeout | limit | unknown

Every step names the record that it follows, and fails if that is no longer the latest. That is
why an approval is used once, whoever races for it.
"""

from collections.abc import Sequence
from contextlib import suppress

from sandbox.errors import StoreError
from sandbox.models import Charge, JsonObject, Status
from sandbox.store.database import Sql, Statement
from sandbox.store.records import APPROVED, RUNNING, Entry, Record, now, select
from sandbox.store.store import Store
from sandbox.store.writer import Change, Check

EXPIRED = "The request for approval expired, so the call did not run."
CUT_OFF = (
    "The program was stopped while this call ran, so it may or may not have taken effect."
    " Check that before you repeat it."
)
NOT_STARTED = "This call did not run, because it could not be recorded. Tell the user."

# For a statement that needs the number of the record that its change appends.
LATEST = "(SELECT max(seq) FROM records WHERE call_id = ?)"
_HAS_MOVED = f"SELECT 1 WHERE coalesce({LATEST}, 0) <> ?"  # nosec B608
_START = f"INSERT INTO running VALUES ({LATEST}, ?)"  # nosec B608
_STOP = "DELETE FROM running WHERE seq = ?"
_IS_OVER = "SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM runs WHERE run_id = ?)"


class RunIsGone(StoreError):
    def __init__(self) -> None:
        super().__init__("This run has been erased or pruned, so it cannot go on.")


class Overtaken(Exception):
    """Another thread or process moved the call on first. Never leaves the package."""


def goes_on(run_id: str) -> Check:
    return Check(_IS_OVER, (run_id,), RunIsGone)


def latest(sql: Sql, call_id: str) -> Record | None:
    return next(iter(select(sql, "call_id = ? ORDER BY seq DESC LIMIT 1", call_id)), None)


def standing(sql: Sql, call_id: str) -> Record | None:
    """The latest record of the call, or of the request that it joined."""
    last = latest(sql, call_id)
    return latest(sql, last.body["request"]) if last and last.kind == "join" else last


def history(sql: Sql, call_id: str) -> list[Record]:
    return select(sql, "call_id = ? ORDER BY seq", call_id) if call_id else []


def move(
    store: Store,
    entry: Entry,
    *more: Entry,
    after: int | None = None,
    charges: Sequence[Charge] = (),
    checks: Sequence[Check] = (),
    statements: Sequence[Statement] = (),
    durable: bool = False,
) -> Record:
    """Take a call to the state of `entry`.

    `after` is the number of the call's latest record, or 0 if it should have none. With None
    nothing is checked, which suits a new call with a random id. A call that starts takes its
    `charges`; for any other they only have to fit.
    """
    starts = entry.status == RUNNING
    if after is not None:
        checks = (Check(_HAS_MOVED, (entry.call_id, after), Overtaken), *checks)
    if entry.kind in ("decision", "join"):
        checks = (goes_on(entry.run_id), *checks)
    if starts:
        owner = store.database.owner_id()
        statements = (Statement(_START, (entry.call_id, owner)), *statements)
    elif entry.kind == "outcome" and after:
        statements = (Statement(_STOP, (after,)), *statements)
    change = Change((entry, *more), checks, statements, durable, charges, spends=starts)
    try:
        record = store.commit(change)[0]
        if starts and after:
            # The head must show that an approval was used, should a backup return.
            store.signer.save_head()
    except BaseException:
        # The commit may have got through, though its answer did not.
        if starts and change.records and change.records[0].hash:
            _end_later(store, change.records[0], Status.ERROR, {"content": NOT_STARTED})
        raise
    return record


def _end_later(store: Store, started: Record, status: str, body: JsonObject) -> None:
    def end() -> None:
        records = history(store.read, started.call_id)
        last = records[-1] if started.hash in (record.hash for record in records) else None
        if last and last.status in (RUNNING, Status.UNKNOWN):
            try:
                move(store, last.followed_by("outcome", status, body), after=last.seq)
            except Overtaken:
                end()

    store.signer.retry(end)


def finish(store: Store, started: Record, status: str, body: JsonObject) -> Record:
    """End a running call. If that fails, it raises, and is tried again in the background.

    It also follows `unknown`: a process that only lost its connection still has the last word.
    """
    try:
        stop = [Statement(_STOP, (started.seq,))]
        return move(store, started.followed_by("outcome", status, body), statements=stop)
    except BaseException:
        _end_later(store, started, status, body)
        raise


def settle(store: Store) -> None:
    """End the calls whose process has died, and the requests whose time is up."""
    if store.database.read_only:
        return
    sql = store.read
    for (owner,) in sql("SELECT DISTINCT owner FROM running"):
        if not store.database.is_alive(owner):
            for started in select(sql, "seq IN (SELECT seq FROM running WHERE owner = ?)", owner):
                ending = started.followed_by("outcome", Status.UNKNOWN, {"content": CUT_OFF})
                with suppress(Overtaken):
                    move(store, ending, after=started.seq)
    for (call_id,) in sql("SELECT call_id FROM requests WHERE expires <= ?", (now(),)):
        with suppress(Overtaken):
            end_request(store, call_id, {"content": EXPIRED, "expired": True})


def end_request(store: Store, call_id: str, body: JsonObject) -> None:
    """Remove a request, and reject its call if that is still open."""
    deletion = [Statement("DELETE FROM requests WHERE call_id = ?", (call_id,))]
    last = latest(store.read, call_id)
    if last is None or last.status not in (Status.PENDING, APPROVED):
        store.commit(Change([], statements=deletion))
    else:
        ending = last.followed_by("outcome", Status.REJECTED, body)
        move(store, ending, after=last.seq, statements=deletion)
