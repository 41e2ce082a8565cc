"""Going on with a database that was put back to an earlier state."""

from dataclasses import dataclass

from sandbox.errors import StoreError
from sandbox.models import Status
from sandbox.store import allowances
from sandbox.store.keys import read_head
from sandbox.store.records import APPROVED, EVERY_RUN, select
from sandbox.store.store import Store, Writer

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


def accept(store: Store, by: str) -> Accepted:
    """Record the gap, and void all that a person allowed: it may have been used or revoked."""
    store.sign()
    head = read_head(store.database.head_file)
    key = store.key
    with store.database.transaction(durable=True) as sql:
        if head is None or head.fits(sql, key):
            raise StoreError(f"The log of {store.name} fits its head: there is nothing to accept.")
        [(kept,)] = sql("SELECT coalesce(max(seq), 0) FROM records")
        sql("DELETE FROM checkpoints WHERE seq > ?", (kept,))
        writer = Writer(sql, key)
        body = {"approver": by, "kept": kept, "lost": head._asdict()}
        writer.append("restore", EVERY_RUN, body, seq=(max(kept, head.seq) // JUMP + 1) * JUMP)
        waiting = select(sql, "seq IN (SELECT seq FROM requests) ORDER BY seq")
        waiting = [last for last in waiting if last.status in (Status.PENDING, APPROVED)]
        for last in waiting:
            ending = {"content": _VOID}
            writer.append("outcome", last.run_id, ending, last.call_id, last.tool, Status.REJECTED)
        sql("DELETE FROM requests")
        granted = allowances.unrevoked(sql, None).values()
        for each in granted:
            body = {"id": each.body["id"], "approver": by}
            writer.append("revocation", each.run_id, body, tool=each.tool)
    store.wrote(writer)
    store.sign()
    return Accepted(kept, head.seq, len(waiting), len(granted))
