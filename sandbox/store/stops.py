"""The stops in force. The log says who made and lifted each."""

from collections.abc import Iterable

from sandbox.store import Change, Check, Entry, Statement, Store
from sandbox.store.database import Sql
from sandbox.store.records import to_json

ANY = "*"

_ON = "SELECT id FROM stops WHERE run IN ('*', ?) AND tool IN ('*', ?)"


class MayBeStopped(Exception):
    """A stop concerns this call, unless it is for another context. Never leaves the package."""


def add(store: Store, entry: Entry) -> None:
    body = entry.body
    row = (body["id"], body["run_id"], body["tool"], to_json(body["context"]))
    insert = Statement("INSERT INTO stops VALUES (?, ?, ?, ?)", row)
    store.commit(Change([entry], statements=[insert], durable=True))


def remove(store: Store, entry: Entry) -> None:
    delete = Statement("DELETE FROM stops WHERE id = ?", (entry.body["id"],))
    store.commit(Change([entry], statements=[delete], durable=True))


def ids(sql: Sql, *run_and_tool: str) -> list[str]:
    return [id_ for (id_,) in sql(_ON if run_and_tool else "SELECT id FROM stops", run_and_tool)]


def none_but(run_id: str, tool: str, others: Iterable[str] = ()) -> Check:
    """Fails on any stop of this run and tool, apart from `others`, which are for other contexts."""
    listed = " ".join(others)
    return Check(f"{_ON} AND replace(?, id, '') = ?", (run_id, tool, listed, listed), MayBeStopped)
