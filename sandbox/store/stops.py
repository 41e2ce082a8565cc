"""The stops in force. The log says who made and lifted each."""

from collections.abc import Iterable
from typing import NamedTuple

from sandbox.store import Change, Check, Entry, Statement, Store
from sandbox.store.database import Sql
from sandbox.store.records import to_json

ANY = "*"

_ON = "WHERE run IN ('*', ?) AND tool IN ('*', ?)"


class StopRow(NamedTuple):
    id: str
    run_id: str
    tool: str
    context: str  # JSON


class MayBeStopped(Exception):
    """A stop concerns this call, unless it is for another context. Never leaves the package."""


def add(store: Store, entry: Entry) -> StopRow:
    body = entry.body
    row = StopRow(body["id"], body["run_id"], body["tool"], to_json(body["context"]))
    insert = Statement("INSERT INTO stops VALUES (?, ?, ?, ?)", row)
    store.commit(Change([entry], statements=[insert], durable=True))
    return row


def remove(store: Store, entry: Entry) -> None:
    delete = Statement("DELETE FROM stops WHERE id = ?", (entry.body["id"],))
    store.commit(Change([entry], statements=[delete], durable=True))


def in_force(sql: Sql, *run_and_tool: str) -> list[StopRow]:
    query = f"SELECT * FROM stops {_ON if run_and_tool else ''}"  # nosec B608
    return [StopRow(*row) for row in sql(query, run_and_tool)]


def none_but(run_id: str, tool: str, others: Iterable[str] = ()) -> Check:
    """Fails on any stop of this run and tool, apart from `others`, which are for other contexts."""
    listed = " ".join(others)
    query = f"SELECT 1 FROM stops {_ON} AND replace(?, id, '') = ?"  # nosec B608
    return Check(query, (run_id, tool, listed, listed), MayBeStopped)
