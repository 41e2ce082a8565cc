"""Binds a stored request, and its answer, to the log.

The request's row holds what the approver sees, sensitive arguments included. The call's latest
record holds a digest of that row, so the row cannot change unnoticed.
"""

import json
import os
from dataclasses import dataclass

from sandbox.approvals.preview import SeenFile
from sandbox.approvals.values import ApprovalRequest, describe_scope
from sandbox.errors import ApprovalError
from sandbox.models import Call, JsonObject
from sandbox.store import Store, calls, runs
from sandbox.store.records import Record, as_datetime, digest, now, to_json
from sandbox.store.requests import RequestRow

FILE_CHANGED = "The file has changed since its diff was made, so this call will not run."


@dataclass(frozen=True, slots=True)
class StoredRequest:
    request: ApprovalRequest
    row: RequestRow
    record: Record  # the call's latest
    file: SeenFile | None


def pack(
    call: Call, expires: int, fingerprint: str, shown: JsonObject
) -> tuple[RequestRow, JsonObject]:
    """A new request's row, and what its record must say of it."""
    # The salt keeps a short sensitive argument from being guessed from the digest.
    fixed = {"salt": os.urandom(16).hex(), "created": now(), "expires": expires}
    private = to_json({**fixed, "arguments": call.arguments, **shown})
    row = RequestRow(call.id, call.run_id, 0, "pending", expires, fingerprint, private)
    return row, {"binding": binding(row), "expires": as_datetime(expires).isoformat()}


def binding(row: RequestRow) -> str:
    return digest(row.private + (row.edited or ""))


def unpack(store: Store, row: RequestRow) -> StoredRequest:
    record = next((r for r in calls.history(store.read, row.call_id) if r.seq == row.seq), None)
    if not (record and _fits(row, record) and store.is_intact(record)):
        raise ApprovalError(
            f"The request {row.call_id} was altered in the store. Run `sandbox audit verify`."
        )
    private, tool = json.loads(row.private), record.tool
    file = SeenFile(*private["file"]) if private.get("file") else None
    is_void = file is not None and row.edited is None and file.has_changed()
    request = ApprovalRequest(
        id=row.call_id,
        run_id=row.run_id,
        tool=tool,
        arguments=private["arguments"] if row.edited is None else json.loads(row.edited),
        why=tuple(private["why"]),
        reach=tuple(private["reach"]),
        diff=private["diff"] if row.edited is None else None,
        context=runs.opening(store.read, row.run_id).body["context"],
        created=as_datetime(private["created"]),
        expires=as_datetime(private["expires"]),
        status=row.status,
        scope=describe_scope(tool, private["why"]) if private["allowable"] else None,
        definition=private["definition"],
        sensitive=tuple(private["sensitive"]),
        void=FILE_CHANGED if is_void else None,
    )
    return StoredRequest(request, row, record, file)


def _fits(row: RequestRow, record: Record) -> bool:
    return (
        (record.run_id, record.status) == (row.run_id, row.status)
        and record.body.get("binding") == binding(row)
        and json.loads(row.private)["expires"] == row.expires
    )
