"""Allowances, which stand in for approvals within a run. The log is their only storage."""

from collections import defaultdict
from collections.abc import Callable

from sandbox.store import Check
from sandbox.store.calls import Overtaken
from sandbox.store.database import Sql
from sandbox.store.records import Record, select
from sandbox.store.schema import IS_ALLOWANCE


def unrevoked(
    sql: Sql, run_id: str | None, is_intact: Callable[[Record], bool] = lambda _: True
) -> dict[str, Record]:
    """By id, and within a run oldest first."""
    if run_id is None:
        records = select(sql, IS_ALLOWANCE)
    else:
        records = select(sql, f"{IS_ALLOWANCE} AND run_id = ?", run_id)
    by_run: defaultdict[str, dict[str, Record]] = defaultdict(dict)
    for record in sorted(records, key=lambda each: each.seq):
        if record.erased or not is_intact(record):
            by_run[record.run_id].clear()  # it may have been the revocation of any of them
        elif record.kind == "revocation":
            by_run[record.run_id].pop(record.body["id"], None)
        else:
            by_run[record.run_id][record.body["id"]] = record
    return {key: record for found in by_run.values() for key, record in found.items()}


def still_in_force(allowance: Record) -> Check:
    revoked = (
        f"SELECT 1 FROM records WHERE {IS_ALLOWANCE} AND run_id = ? AND seq > ? AND body LIKE ?"  # nosec B608
    )
    values = (allowance.run_id, allowance.seq, f'%"{allowance.body["id"]}"%')
    return Check(revoked, values, Overtaken())
