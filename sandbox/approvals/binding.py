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
from sandbox.store import Store, runs
from sandbox.store.calls import RequestRow
from sandbox.store.records import Record, as_datetime, digest, now, select, to_json

FILE_CHANGED = "The file has changed since its diff was made, so this call will not run."


@dataclass(frozen=True, slots=True)
class Stored:
    request: ApprovalRequest
    row: RequestRow
    record: Record  # the call's latest
    file: SeenFile | None


def pack(call: Call, expires: int, shown: JsonObject) -> str:
    """`shown` has why, reach, diff, file, definition, sensitive and allowable."""
    # The salt keeps a short sensitive argument from being guessed from the digest.
    fixed = {"salt": os.urandom(16).hex(), "created": now(), "expires": expires}
    return to_json({**fixed, "arguments": call.arguments, **shown})


def binding(private: str, edited: str | None = None) -> str:
    return digest(private + (edited or ""))


def unpack(store: Store, row: RequestRow) -> Stored:
    sql = store.database.read
    found = select(sql, "seq = ? AND call_id = ? AND run_id = ?", row.seq, row.call_id, row.run_id)
    if not (found and _fits(row, found[0]) and store.is_intact(found[0])):
        raise ApprovalError(
            f"The request {row.call_id} was altered in the store. Run `sandbox audit verify`."
        )
    private, tool = json.loads(row.private), found[0].tool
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
        context=runs.opening(sql, row.run_id).body["context"],
        created=as_datetime(private["created"]),
        expires=as_datetime(private["expires"]),
        status=row.status,
        scope=describe_scope(tool, private["why"]) if private["allowable"] else None,
        definition=private["definition"],
        sensitive=tuple(private["sensitive"]),
        void=FILE_CHANGED if is_void else None,
    )
    return Stored(request, row, found[0], file)


def _fits(row: RequestRow, record: Record) -> bool:
    return (
        record.status == row.status
        and record.body.get("binding") == binding(row.private, row.edited)
        and json.loads(row.private)["expires"] == row.expires
    )
