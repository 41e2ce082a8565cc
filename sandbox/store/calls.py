"""The life of a call: its records, and its rows in `requests` and `running` until it ends.

    (new) -> invalid | denied | held | running | pending
    pending -> approved | rejected          approved -> running | invalid | denied | rejected
    running -> ok | error | timeout | limit | unknown

Every step names the record that it follows, and fails if that is no longer the latest. That is
why an approval is used once, whoever races for it.
"""

from dataclasses import dataclass

from sandbox.models import JsonObject, Status
from sandbox.store.database import Sql
from sandbox.store.records import APPROVED, RUNNING, Record, now, select
from sandbox.store.store import Store, Writer

EXPIRED = "The request for approval expired, so the call did not run."
CUT_OFF = (
    "The program was stopped while this call ran, so it may or may not have taken effect."
    " Check that before you repeat it."
)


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


def finish(writer: Writer, started: Record, status: str, body: JsonObject) -> Record:
    """Also after `unknown`: a process that only lost its connection still has the last word."""
    writer.sql("DELETE FROM running WHERE seq = ?", (started.seq,))
    return writer.append("outcome", started.run_id, body, started.call_id, started.tool, status)


def finish_later(store: Store, started: Record, status: str, body: JsonObject) -> None:
    """After a failed write, of which it is not known whether it reached the store."""

    def write() -> None:
        with store.write() as writer:
            records = history(writer.sql, started.call_id)
            if started in records and records[-1].status in (RUNNING, Status.UNKNOWN):
                finish(writer, started, status, body)

    store.retry(write)


def withdraw(writer: Writer, last: Record, body: JsonObject) -> None:
    """End a request that nobody has rejected, and that can no longer be used."""
    drop_request(writer.sql, last.call_id)
    writer.append("outcome", last.run_id, body, last.call_id, last.tool, Status.REJECTED)


def settle(store: Store) -> None:
    """End the calls whose process has died, and the requests whose time is up."""
    database = store.database
    owners = database.read("SELECT DISTINCT owner FROM running")
    dead = [owner for (owner,) in owners if not database.is_present(owner)]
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
