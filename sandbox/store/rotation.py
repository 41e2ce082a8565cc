"""Replaces the key in force. The old ones stay in the key's file, to check what they sealed."""

from itertools import pairwise

from sandbox.store.database import Sql
from sandbox.store.head import Mark
from sandbox.store.keys import Key, add_key
from sandbox.store.records import EVERY_RUN, GENESIS, NEVER, Entry, Record, advance, stream
from sandbox.store.schema import GIVE_RIGHTS
from sandbox.store.signer import ADD_CHECKPOINT, last_checkpoint, next_checkpoint
from sandbox.store.store import Store
from sandbox.store.writer import append_alone


def prepare(store: Store) -> Key:
    """The next key, which is added to the file if it is not there. It is not in force yet."""
    keys = store.keys
    keys.reload()
    if keys.current.public == keys.all[-1].public:
        # The lock keeps a second command from replacing a key that this one is about to use.
        with store.database.transaction():
            add_key(store.database.key_file)
        keys.reload()
    return next(new for old, new in pairwise(keys.all) if old.public == keys.current.public)


def rotate(store: Store, by: str) -> Key:
    store.writer.refuse_if_restored()
    new = prepare(store)
    store.sign()
    old = store.key
    with store.database.transaction(durable=True) as sql:
        if sql("SELECT key FROM signer") != [(old.public,)]:
            raise store.database.failure("another rotation of its key has just been made")
        record = hand_over(store, sql, old, new, by)
    store.keys.reload()
    store.signer.written = Mark(record.seq, record.hash)
    store.sign()
    return new


def hand_over(store: Store, sql: Sql, old: Key, new: Key, by: str) -> Record:
    """In a transaction that excludes all others. Each key signs for the other.

    What gives a right is sealed again, since the old key will no longer count for that.
    """
    last = last_checkpoint(sql)
    if last and not (last.key == old.public and last.is_genuine()):
        raise store.database.failure("its last checkpoint is forged. Run `sandbox audit verify`.")
    while signed := next_checkpoint(sql, old, last, NEVER):
        sql(ADD_CHECKPOINT, last := signed)
    pair = [old.public, new.public]
    signatures = [key.sign(0, " ".join(pair), "rotation").signature for key in (old, new)]
    entry = Entry("rotation", EVERY_RUN, {"approver": by, "keys": pair, "signatures": signatures})
    record = append_alone(sql, store.database, new, entry)
    log_hash = advance(last.hash if last else GENESIS, record.seq, record.writer, record.hash)
    sql(ADD_CHECKPOINT, new.sign(record.seq, log_hash))
    for condition in GIVE_RIGHTS:
        for each in stream(sql, condition):
            if each.seal == old.seal(each.hash):
                sql("UPDATE records SET seal = ? WHERE seq = ?", (new.seal(each.hash), each.seq))
    sql("UPDATE signer SET key = ?", (new.public,))
    return record
