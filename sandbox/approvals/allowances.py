""" "Allow such calls for this run". The log itself is their only storage."""

from sandbox.approvals.values import Allowance, ApprovalRequest, describe_scope
from sandbox.models import Call, Decision
from sandbox.store import Store, Writer
from sandbox.store.database import Sql
from sandbox.store.records import Record, select
from sandbox.store.schema import IS_ALLOWANCE


def grant(writer: Writer, request: ApprovalRequest, by: str) -> None:
    body = {
        "id": request.id.replace("call_", "allow_"),
        "definition": request.definition,
        "why": request.why,
        "approver": by,
    }
    writer.append("allowance", request.run_id, body, tool=request.tool)


def revoke(writer: Writer, allowance: Allowance, by: str) -> None:
    body = {"id": allowance.id, "approver": by}
    writer.append("revocation", allowance.run_id, body, tool=allowance.tool)


def in_force(sql: Sql, run_id: str | None) -> dict[str, Record]:
    """By id, oldest first."""
    if run_id is None:
        records = select(sql, IS_ALLOWANCE)
    else:
        records = select(sql, f"{IS_ALLOWANCE} AND run_id = ?", run_id)
    revoked = {record.body["id"] for record in records if record.kind == "revocation"}
    records.sort(key=lambda record: record.seq)
    return {record.body["id"]: record for record in records if record.body["id"] not in revoked}


def from_record(record: Record) -> Allowance:
    body, tool = record.body, record.tool
    why = tuple(body["why"])
    scope = describe_scope(tool, why)
    return Allowance(
        body["id"],
        record.run_id,
        tool,
        body["definition"],
        why,
        scope,
        body["approver"],
        record.when,
    )


def covering(store: Store, call: Call, definition: str, decision: Decision) -> Allowance | None:
    if decision.always_ask:
        return None
    for record in in_force(store.database.read, call.run_id).values():
        allowance = from_record(record)
        same_tool = (allowance.tool, allowance.definition) == (call.tool, definition)
        if same_tool and set(decision.why) <= set(allowance.why) and store.is_intact(record):
            return allowance
    return None
