"""The life of a call: its records, and its rows in `requests` and `running` until it ends.

    (new) -> invalid | denied | held | running | pending
    pending -> approved | rejected          approved -> running | invalid | denied | rejected
    running -> ok | error | timeout | limit | unknown

Every step names the record that it follows, and fails if that is no longer the latest. That is
why an approval is used once, whoever races for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sandbox.models import Charge, JsonObject, Status
from sandbox.store.database import Sql, Statement
from sandbox.store.records import APPROVED, RUNNING, Entry, Record, now, select
from sandbox.store.store import Change, Check, Store, Writer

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
_STOP = "DELETE FROM running WHERE seq IN (SELECT seq FROM records WHERE call_id = ?)"


class Overtaken(Exception):
    """Another thread or process moved the call on first. Never leaves the package."""


@dataclass(frozen=True, slots=True)
class RequestRow:
    call_id: str
    run_id: str
    seq: int  # of the call's latest record
    status: str  # pending, approved, or rejected and not yet collected by its run
    expires: int
    fingerprint: str  # the same for the same call of the same tool
    private: str  # JSON that the log holds only a digest of: nothing in it is redacted
    edited: str | None = None


def latest(sql: Sql, call_id: str) -> Record | None:
    return next(iter(select(sql, "call_id = ? ORDER BY seq DESC LIMIT 1", call_id)), None)


def standing(sql: Sql, call_id: str) -> Record | None:
    """The latest record of the call, or of the request that it joined."""
    last = latest(sql, call_id)
    return latest(sql, last.body["request"]) if last and last.kind == "join" else last


def history(sql: Sql, call_id: str) -> list[Record]:
    return select(sql, "call_id = ? ORDER BY seq", call_id) if call_id else []


def expect(sql: Sql, call_id: str, seq: int) -> None:
    """`seq` is 0 for a call that should have no record yet."""
    [(found,)] = sql("SELECT max(seq) FROM records WHERE call_id = ?", (call_id,))
    if (found or 0) != seq:
        raise Overtaken


def requests(
    sql: Sql, condition: str, *values: object, limit: int | None = None
) -> list[RequestRow]:
    statement = f"SELECT * FROM requests WHERE {condition} ORDER BY seq LIMIT ?"  # nosec B608
    return [RequestRow(*row) for row in sql(statement, (*values, limit or 2**62))]


def add_request(
    sql: Sql, record: Record, expires: int, fingerprint: str, private: str
) -> RequestRow:
    row = (record.call_id, record.run_id, record.seq, record.status, expires, fingerprint, private)
    sql("INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", row)
    return RequestRow(*row)


def answer_request(sql: Sql, answer: Record, edited: str | None) -> None:
    sql(
        "UPDATE requests SET seq = ?, status = ?, edited = ? WHERE call_id = ?",
        (answer.seq, answer.status, edited, answer.call_id),
    )


def drop_request(sql: Sql, call_id: str) -> None:
    sql("DELETE FROM requests WHERE call_id = ?", (call_id,))


def use_request(sql: Sql, row: RequestRow) -> None:
    if row.expires <= now():
        raise Overtaken
    drop_request(sql, row.call_id)


def mark_running(sql: Sql, record: Record, owner: int) -> None:
    sql("INSERT INTO running VALUES (?, ?)", (record.seq, owner))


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
    if starts:
        owner = store.database.presence()
        statements = (Statement(_START, (entry.call_id, owner)), *statements)
    elif entry.kind == "outcome":
        statements = (Statement(_STOP, (entry.call_id,)), *statements)
    change = Change((entry, *more), checks, statements, durable, charges, spends=starts)
    try:
        record = store.commit(change)[0]
        if starts and after:
            store.sign()  # the head must show that an approval was used, should a backup return
    except BaseException:
        if starts and change.records:  # the commit may have got through, though its answer did not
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

    store.retry(end)


def finish(store: Store | Writer, started: Record, status: str, body: JsonObject) -> Record:
    """End a running call. If that fails, it raises, and is tried again in the background.

    It also follows `unknown`: a process that only lost its connection still has the last word.
    """
    if isinstance(store, Writer):
        store.sql("DELETE FROM running WHERE seq = ?", (started.seq,))
        return store.append("outcome", started.run_id, body, started.call_id, started.tool, status)

    try:
        return move(store, started.followed_by("outcome", status, body))
    except BaseException:
        _end_later(store, started, status, body)
        raise


finish_later = _end_later


def withdraw(writer: Writer, last: Record, body: JsonObject) -> None:
    """End a request that nobody has rejected, and that can no longer be used."""
    drop_request(writer.sql, last.call_id)
    writer.append("outcome", last.run_id, body, last.call_id, last.tool, Status.REJECTED)


def settle(store: Store) -> None:
    """End the calls whose process has died, and the requests whose time is up."""
    database = store.database
    owners = database.read("SELECT DISTINCT owner FROM running")
    dead = [owner for (owner,) in owners if not database.is_alive(owner)]
    if not dead and not database.read(
        "SELECT 1 FROM requests WHERE expires <= ? LIMIT 1", (now(),)
    ):
        return
    with store.write() as writer:
        sql = writer.sql
        for owner in dead:
            for started in select(sql, "seq IN (SELECT seq FROM running WHERE owner = ?)", owner):
                finish(writer, started, Status.UNKNOWN, {"content": CUT_OFF})
        for row in requests(sql, "expires <= ?", now()):
            last = latest(sql, row.call_id)
            if last is not None and last.status in (Status.PENDING, APPROVED):
                withdraw(writer, last, {"content": EXPIRED, "expired": True})
            else:
                drop_request(sql, row.call_id)
