"""Backups, and going on with a database that was put back to an earlier state.

A backup of either kind of database is a SQLite store, so every command can read it.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from sandbox.errors import StoreError
from sandbox.models import Status
from sandbox.store import allowances, fulltext, rotation, schema
from sandbox.store.database import Sql, Statement, Transaction
from sandbox.store.head import Head, Mark, read_head
from sandbox.store.keys import read_keys, staged
from sandbox.store.records import APPROVED, EVERY_RUN, PAGE, Entry, Record, select
from sandbox.store.signer import last_checkpoint
from sandbox.store.store import Store, open_store
from sandbox.store.writer import append_alone

# After a restore, numbers go on from the next multiple of this. No number is then used twice, so
# a reader that had got further than the backup misses nothing.
JUMP = 10**9

_VOID = "The store was restored from a backup, so this request is void. The call may have run."


@dataclass(frozen=True, slots=True)
class Accepted:
    kept: int  # the last record that the restored database holds
    lost: int  # the last record that is known to have been written, or 0
    requests: int
    allowances: int


def back_up(store: Store, path: Path) -> int:
    """One moment of the store, while calls go on. Gives the number of records. Holds no key."""
    if os.path.lexists(path):
        raise StoreError(f"{path} exists already. Choose another name.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise StoreError(f"{path.parent} is not a folder that can be written to.")
    with suppress(StoreError):  # a machine without the key can make a backup too
        store.sign_all()
    # Under another name until it is whole.
    with staged(path, "") as partial:
        os.truncate(partial, 0)
        with open_store(partial) as copy, store.database.snapshot() as source:
            with copy.database.transaction(durable=True) as target:
                _copy(source, target)
            [(count,)] = copy.read("SELECT count(*) FROM records")
            head = Head(checkpoint=last_checkpoint(copy.read))
        os.replace(partial, path)
    with open_store(path) as copy, staged(copy.database.head_file, head.as_text()) as name:
        os.replace(name, copy.database.head_file)
    return int(count)


def put_back(store: Store, backup: Store) -> None:
    """Replace all that the store holds, at once. No call runs until `accept`."""
    database = store.database
    with backup.database.snapshot() as source, database.transaction(durable=True) as target:
        if (own := target("SELECT key FROM signer")) and own[0][0] not in public_keys(store):
            raise StoreError(f"{store.name} is another store than the one that was backed up.")
        [(reached,)] = target("SELECT coalesce(max(seq), 0) FROM records")
        for table in schema.TABLES:
            target(f"DELETE FROM {table}")  # nosec B608
        fulltext.clear(database, target)
        _copy(source, target)
        target("UPDATE signer SET restored = ?", (reached // JUMP + 1,))


def accept(store: Store, by: str) -> Accepted:
    """Record the gap, and void all that a person allowed: it may have been used or revoked."""
    store.sign()
    database, keys = store.database, store.keys
    head = read_head(database.head_file)
    keys.reload()
    key = keys.current
    with database.transaction(durable=True) as sql:
        [(restored,)] = sql("SELECT restored FROM signer")  # how many jumps it takes, at least
        if not (restored or head.lost(sql, keys)):
            raise StoreError(f"The log of {store.name} fits its head: there is nothing to accept.")
        [(kept,)] = sql("SELECT coalesce(max(seq), 0) FROM records")
        sql("DELETE FROM checkpoints WHERE seq > ?", (kept,))
        lost = max(head.written, head.signed).seq
        seq = max(restored, max(kept, lost) // JUMP + 1) * JUMP
        body = {"approver": by, "kept": kept, "lost": lost, "through": seq - 1}
        last = append_alone(sql, database, key, Entry("restore", EVERY_RUN, body), seq)
        if renumber := database.dialect["number_on"]:
            sql(renumber)
        waiting = select(sql, "seq IN (SELECT seq FROM requests) ORDER BY seq")
        waiting = [each for each in waiting if each.status in (Status.PENDING, APPROVED)]
        granted = allowances.unrevoked(sql, None).values()
        entries = [
            each.followed_by("outcome", Status.REJECTED, {"content": _VOID}) for each in waiting
        ]
        for entry in entries + [_revocation(each, by) for each in granted]:
            last = append_alone(sql, database, key, entry)
        sql("DELETE FROM requests")
        sql("UPDATE signer SET restored = 0")
        # A key that was rotated out since the backup must not come back.
        publics = [each.public for each in keys.all]
        newest = head.checkpoint.key if head.checkpoint else key.public
        end = publics.index(newest) if newest in publics else 0
        for old, new in pairwise(keys.all[publics.index(key.public) : end + 1]):
            last = rotation.hand_over(store, sql, old, new, by)
    keys.reload()
    store.signer.written = Mark(last.seq, last.hash)
    store.sign()
    return Accepted(kept, lost, len(waiting), len(granted))


def _revocation(allowance: Record, by: str) -> Entry:
    body = {"id": allowance.details.id, "approver": by}
    return Entry("revocation", allowance.run_id, body, tool=allowance.tool)


def public_keys(store: Store) -> list[str]:
    """From the key's file alone, since the database may be empty."""
    if not (path := store.database.key_file).exists():
        raise StoreError(f"The log's key {path} is missing. Put your copy of it there first.")
    return [key.public for key in read_keys(path)]


def _copy(source: Sql, target: Transaction) -> None:
    for table, order in schema.TABLES.items():
        # The columns of `order` come first in their table, and tell its rows apart.
        size, rows = order.count(",") + 1, source(f"SELECT * FROM {table} ORDER BY {order} LIMIT 1")  # nosec B608
        later = f"SELECT * FROM {table} WHERE ({order}) > ({_marks(size)}) ORDER BY {order}"  # nosec B608
        while rows:
            insert = f"INSERT INTO {table} VALUES ({_marks(len(rows[0]))})"  # nosec B608
            target.all([Statement(insert, row) for row in rows])
            rows = source(f"{later} LIMIT {PAGE}", rows[-1][:size])


def _marks(count: int) -> str:
    return ", ".join("?" * count)
