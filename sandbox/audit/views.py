"""Calls and runs as people read them. Every field comes from records that `verify` covers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Generic, TypeVar

from sandbox.models import Json, JsonObject
from sandbox.store.records import Record

T = TypeVar("T")


class _View:
    def as_json(self: Any) -> JsonObject:
        values = {f.name: getattr(self, f.name) for f in fields(self) if f.repr}
        return {name: v.isoformat() if isinstance(v, datetime) else v for name, v in values.items()}


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]  # newest first
    next: int | None  # pass it as `before` for older ones; None at the end


@dataclass(frozen=True)
class CallView(_View):
    id: str
    run_id: str
    tool: str
    status: str  # a `Status`, or else approved, running or held
    started: datetime
    updated: datetime
    seq: int  # of its latest record
    records: Sequence[Record] = field(repr=False)
    arguments: JsonObject | None = None  # as last judged; None if they were not JSON
    unparsed: str | None = None
    original_arguments: JsonObject | None = None  # the model's, if the approver changed them
    verdict: str | None = None  # None: it never reached the policy
    why: Sequence[str] = ()
    rules: Sequence[JsonObject] = ()  # each: verdict, condition, line
    policy: str = ""
    definition: str | None = None
    isolation: str | None = None  # kernel; or process or host, which do not confine
    provider_id: str | None = None
    approver: str | None = None
    action: str | None = None  # the approver's: approve, edit or reject
    reason: str | None = None
    allowance: str | None = None
    content: str | None = None  # what the model was told
    value: Json = None
    limit: str | None = None
    printed: str = ""
    connections: Sequence[JsonObject] = ()
    seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    cancelled: bool = False


@dataclass(frozen=True)
class Note(_View):
    """An entry of a run's timeline that is not a call."""

    kind: str  # user, untrusted, join, allowance or revocation
    time: datetime
    seq: int
    text: str


@dataclass(frozen=True)
class RunView(_View):
    id: str
    started: datetime
    updated: datetime
    context: JsonObject
    prompt: str
    policy: str
    calls: int
    waiting: int  # calls that are pending


_FROM_BODIES = {f.name for f in fields(CallView)[8:]}


def call_view(records: Sequence[Record]) -> CallView:
    """From all of one call's records, in order. A later one overrides an earlier."""
    first, last = records[0], records[-1]
    known: JsonObject = {}
    for record in records:
        known.update({name: v for name, v in record.body.items() if name in _FROM_BODIES})
    if "content" in last.body:
        result = last.result()
        known.update(content=result.content, value=result.value)
    if known.get("action") == "edit" and known["arguments"] is not first.body.get("arguments"):
        known["original_arguments"] = first.body.get("arguments")
    return CallView(
        last.call_id,
        last.run_id,
        last.tool,
        last.status,
        first.when,
        last.when,
        last.seq,
        records,
        **known,
    )


def note(record: Record) -> Note:
    body = record.body
    if record.kind == "join":
        text = f"The model asked again for {body['request']}."
    elif record.kind in ("allowance", "revocation"):
        verb = "allowed" if record.kind == "allowance" else "no longer allows"
        text = f"{body['approver']} {verb} such calls of {record.tool} ({body['id']})."
    else:
        text = body["text"]
    return Note(record.kind, record.when, record.seq, text)
