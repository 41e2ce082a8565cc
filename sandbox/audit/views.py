"""Calls and runs as people read them. Every field comes from records that `verify` covers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import Any, Generic, TypeVar

from sandbox.models import JsonObject
from sandbox.store.records import Details, Record

T = TypeVar("T")


class _View:
    @classmethod
    def columns(cls: Any) -> list[str]:
        return [f.name for f in sorted(fields(cls), key=lambda f: f.kw_only is True) if f.repr]

    def as_json(self: Any) -> JsonObject:
        values = {name: getattr(self, name) for name in self.columns()}
        return {name: v.isoformat() if isinstance(v, datetime) else v for name, v in values.items()}


@dataclass(frozen=True)
class Page(Generic[T]):
    items: list[T]  # newest first
    next: int | None  # pass it as `before` for older ones; None at the end


@dataclass(frozen=True)
class CallView(Details, _View):
    id: str
    run_id: str
    tool: str
    status: str  # a `Status`, or else approved, running or held
    started: datetime
    updated: datetime
    seq: int  # of its latest record
    records: Sequence[Record] = field(repr=False)
    original_arguments: JsonObject | None = None  # the model's, if the approver changed them

    @property
    def confined(self) -> bool:
        return self.isolation not in ("process", "host")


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


_FROM_BODIES = {f.name for f in fields(Details)}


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
    names = (last.call_id, last.run_id, last.tool, last.status)
    return CallView(*names, first.when, last.when, last.seq, records, **known)


def note(record: Record) -> Note:
    body = record.details
    if record.kind == "join":
        text = f"The model asked again for {body.request}."
    elif record.kind in ("allowance", "revocation"):
        verb = "allowed" if record.kind == "allowance" else "no longer allows"
        text = f"{body.approver} {verb} such calls of {record.tool} ({body.id})."
    else:
        text = body.text
    return Note(record.kind, record.when, record.seq, text)
