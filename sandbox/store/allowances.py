"""Allowances, which stand in for approvals within a run. The log is their only storage."""

from sandbox.store.database import Sql
from sandbox.store.records import Record, select
from sandbox.store.schema import IS_ALLOWANCE
from sandbox.store.store import Writer


def unrevoked(sql: Sql, run_id: str | None) -> dict[str, Record]:
    """By id, oldest first."""
    if run_id is None:
        records = select(sql, IS_ALLOWANCE)
    else:
        records = select(sql, f"{IS_ALLOWANCE} AND run_id = ?", run_id)
    revoked = {record.body["id"] for record in records if record.kind == "revocation"}
    records.sort(key=lambda record: record.seq)
    return {record.body["id"]: record for record in records if record.body["id"] not in revoked}


def revoke(writer: Writer, allowance: Record, by: str) -> None:
    body = {"id": allowance.body["id"], "approver": by}
    writer.append("revocation", allowance.run_id, body, tool=allowance.tool)


def revoke_all(writer: Writer, by: str) -> None:
    for allowance in unrevoked(writer.sql, None).values():
        revoke(writer, allowance, by)
