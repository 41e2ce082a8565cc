"""Binds a stored request, and its answers, to the log.

The request's row holds what the approver sees, sensitive arguments included. The call's latest
record holds a digest of that row, so the row cannot change unnoticed.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sandbox.approvals import people
from sandbox.approvals.people import Person
from sandbox.approvals.preview import SeenFile
from sandbox.approvals.values import ApprovalRequest, Returned, describe_scope
from sandbox.errors import ApprovalError, RunError
from sandbox.models import Call, JsonObject, Quorum
from sandbox.store import Entry, Store, calls, requests, runs
from sandbox.store.records import APPROVED, Record, as_datetime, digest, now, to_json
from sandbox.store.requests import RequestRow

FILE_CHANGED = "The file has changed since its diff was made, so this call will not run."


@dataclass(frozen=True, slots=True, kw_only=True)
class Content:
    """All that a request's row holds. A request of format 1 lacks the fields with defaults."""

    salt: str  # keeps a short sensitive argument from being guessed from the digest
    created: int
    expires: int
    arguments: JsonObject  # the model's
    why: list[str]
    reach: list[str]
    diff: str | None
    definition: str
    sensitive: list[str]
    allowable: bool = False  # only in format 1
    file: list[Any] | None = None  # a `SeenFile`
    terms: JsonObject | None = None  # of the tool, to tell which changes void the request
    policy: str = ""  # a digest of the policy's path
    version: str = ""  # a digest of the policy and its tools, as last reviewed
    quorums: list[list[Any]] = field(default_factory=list)
    scopes: dict[str, JsonObject] = field(default_factory=dict)  # "" is the widest
    behind: list[str] = field(default_factory=list)  # the calls of its reply that must go first
    over_budget: list[str] = field(default_factory=list)  # the budgets that `why` says it passes
    approvals: list[Person] = field(default_factory=list)
    revision: int = 0
    edit: JsonObject = field(default_factory=dict)  # the fields that differ for the edited call
    edited_by: str | None = None
    returned: JsonObject | None = None
    void: str | None = None


@dataclass(frozen=True, slots=True)
class StoredRequest:
    request: ApprovalRequest
    row: RequestRow
    record: Record  # the call's latest
    content: Content

    @property
    def file(self) -> SeenFile | None:
        file = self.content.edit.get("file", self.content.file)
        return SeenFile(*file) if file else None

    @property
    def quorums(self) -> list[Quorum]:
        return _quorums(self.content.edit.get("quorums", self.content.quorums))

    @property
    def over_budget(self) -> tuple[str, ...]:
        return tuple(self.content.edit.get("over_budget", self.content.over_budget))

    @property
    def approvals(self) -> list[Person]:
        if self.row.status == APPROVED and not self.content.approvals:  # as in format 1
            return [{"approver": self.record.body["approver"], "time": self.record.time}]
        return self.content.approvals

    def changed(self, status: str, edited: str | None, **changes: Any) -> Self:
        """As it would be after a step. Nothing is stored yet."""
        if edited is None:
            changes |= {"edit": {}, "edited_by": None}
        content = replace(self.content, **changes)
        row = replace(self.row, status=str(status), edited=edited, private=_text(content))
        request = _shown(row, content, self.request.tool, self.request.context)
        return replace(self, request=request, row=row, content=content)

    def reopened(self, edited: str | None, **changes: Any) -> Self:
        """Waiting again, and different enough that its approvers must look afresh."""
        fresh = {"approvals": [], "revision": self.content.revision + 1}
        return self.changed("pending", edited, **fresh | changes)

    def save(self, store: Store, kind: str, body: JsonObject, *more: Entry) -> ApprovalRequest:
        """Raises Overtaken if the request has moved on since it was read."""
        entry = self.record.followed_by(kind, self.row.status, body | {"binding": _seal(self.row)})
        requests.update(store, self.row, entry, *more)
        return self.request


def pack(
    call: Call, expires: int, fingerprint: str, shown: JsonObject
) -> tuple[RequestRow, JsonObject]:
    """A new request's row, and what its record must say of it."""
    content = Content(
        salt=os.urandom(16).hex(), created=now(), expires=expires, arguments=call.arguments, **shown
    )
    row = RequestRow(call.id, call.run_id, 0, "pending", expires, fingerprint, _text(content))
    return row, {"binding": _seal(row), "expires": as_datetime(expires).isoformat()}


def unpack(store: Store, row: RequestRow) -> StoredRequest:
    record = next((r for r in calls.history(store.read, row.call_id) if r.seq == row.seq), None)
    opening = None
    with suppress(RunError):
        opening = runs.opening(store.read, row.run_id)
    is_whole = record and opening and store.is_intact(record) and store.is_intact(opening)
    if not (record and opening and is_whole and _fits(row, record)):
        raise ApprovalError(
            f"The request {row.call_id} was altered in the store. Run `sandbox audit verify`."
        )
    content = Content(**json.loads(row.private))
    context = opening.body["context"]
    return StoredRequest(_shown(row, content, record.tool, context), row, record, content)


def _shown(row: RequestRow, content: Content, tool: str, context: JsonObject) -> ApprovalRequest:
    if row.edited is not None:
        edit: JsonObject = {"arguments": json.loads(row.edited), "diff": None, **content.edit}
        content = replace(replace(content, **edit), scopes={}, returned=None)
    file_changed = (
        content.file and content.diff is not None and SeenFile(*content.file).has_changed()
    )
    scopes = {key: describe_scope(tool, s["calls"], s["why"]) for key, s in content.scopes.items()}
    return ApprovalRequest(
        id=row.call_id,
        run_id=row.run_id,
        tool=tool,
        arguments=content.arguments,
        why=tuple(content.why),
        reach=tuple(content.reach),
        diff=content.diff,
        context=context,
        created=as_datetime(content.created),
        expires=as_datetime(content.expires),
        status=row.status,
        scope=scopes.pop("", None),
        scopes=scopes,
        definition=content.definition,
        sensitive=tuple(content.sensitive),
        void=content.void or (FILE_CHANGED if file_changed else None),
        needs=tuple(map(people.describe, _quorums(content.quorums))),
        approvals=tuple(each["approver"] for each in content.approvals),
        revision=content.revision,
        edited_by=content.edited_by,
        returned=Returned(**content.returned) if content.returned else None,
        batch=[*content.behind, row.call_id][0],
    )


def _quorums(stored: list[list[Any]]) -> list[Quorum]:
    return [Quorum(count, group, tuple(excluded)) for count, group, excluded in stored]


def _text(content: Content) -> str:
    return to_json({name: getattr(content, name) for name in Content.__slots__})


def _seal(row: RequestRow) -> str:
    return digest(row.private + (row.edited or ""))


def _fits(row: RequestRow, record: Record) -> bool:
    return (
        (record.run_id, record.status) == (row.run_id, row.status)
        and record.body.get("binding") == _seal(row)
        and json.loads(row.private)["expires"] == row.expires
    )
