"""Allowances, which stand in for approvals within a run. The log is their only storage."""

from sandbox.store import Check
from sandbox.store.calls import Overtaken
from sandbox.store.database import Sql
from sandbox.store.records import Record, select
from sandbox.store.schema import IS_ALLOWANCE


def unrevoked(sql: Sql, run_id: str | None) -> dict[str, Record]:
    """By id, oldest first."""
    if run_id is None:
        records = select(sql, IS_ALLOWANCE)
    else:
        records = select(sql, f"{IS_ALLOWANCE} AND run_id = ?", run_id)
    revoked = {record.body["id"] for record in records if record.kind == "revocation"}
    records.sort(key=lambda record: record.seq)
    return {record.body["id"]: record for record in records if record.body["id"] not in revoked}


def still_in_force(allowance: Record) -> Check:
    revoked = (
        f"SELECT 1 FROM records WHERE {IS_ALLOWANCE} AND run_id = ? AND seq > ? AND body LIKE ?"  # nosec B608
    )
    values = (allowance.run_id, allowance.seq, f'%"{allowance.body["id"]}"%')
    return Check(revoked, values, Overtaken())
