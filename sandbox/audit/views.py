"""Calls and runs as people read them. Every field comes from records that `verify` covers."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields
from datetime import UTC, datetime
from typing import Any

from sandbox.errors import AuditError
from sandbox.models import Json, JsonObject, Status
from sandbox.store.records import ENDED, ERASED, STATUSES, Body, Details, Record, as_moment


class _View:
    @classmethod
    def columns(cls: Any) -> list[str]:
        return [f.name for f in sorted(fields(cls), key=lambda f: f.kw_only is True) if f.repr]

    def as_json(self: Any) -> JsonObject:
        values = {name: getattr(self, name) for name in self.columns()}
        return {name: v.isoformat() if isinstance(v, datetime) else v for name, v in values.items()}


@dataclass(frozen=True)
class Page[T]:
    items: list[T]  # newest first
    next: int | None  # pass it as `before` for older ones; None at the end


@dataclass(frozen=True)
class AnswerView(_View):
    """What one person did about a request."""

    approver: str
    action: str  # approve, edit, reject or withdraw
    proof: str | None
    via: str | None
    time: datetime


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
    _: KW_ONLY
    asked: bool = False  # whether it made a request for approval
    asked_why: Sequence[str] = ()  # of that request, whatever an edit has changed since
    answers: Sequence[AnswerView] = field(default=(), repr=False)
    erased: bool = False
    damaged: bool = False  # one of its records has been edited

    @property
    def confined(self) -> bool:
        return self.isolation not in ("process", "host")


@dataclass(frozen=True)
class Note(_View):
    """An entry of a run's timeline that is not a call."""

    kind: str  # that of its record
    time: datetime
    seq: int
    text: str
    run_id: str = ""
    erased: bool = False
    damaged: bool = False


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
    erased: bool = False
    damaged: bool = False


_FROM_BODIES = {f.name for f in fields(Details)}
# The types of the values in a record's body, and of their items, by the type of the field.
_TYPES: dict[object, tuple[Any, type]] = {
    Sequence[str]: (list, str),
    Sequence[JsonObject]: (list, dict),
    JsonObject: (dict, object),
    JsonObject | None: (dict | None, object),
    float | None: (float | int | None, object),
    Json: (object, object),
}
_EXPECTED: dict[str, tuple[Any, type]] = {
    f.name: _TYPES.get(f.type, (f.type, object)) for f in fields(Body)
}
_LAST_TIME = as_moment(datetime(9000, 1, 1, tzinfo=UTC))


def readable(record: Record) -> tuple[Record, bool]:
    """The record, and whether it has been edited. What cannot be read of it is left out."""
    time_fits = type(record.time) is int and 0 <= record.time < _LAST_TIME
    names = (record.kind, record.run_id, record.call_id, record.tool, record.status)
    with suppress(AuditError, TypeError, ValueError, LookupError):
        if time_fits and all(type(name) is str for name in names) and _is_well_formed(record):
            return record, bool(record.writer) and record.computed_hash() != record.hash
    kind, run_id, call_id, tool, status = map(str, names)
    status = status if status in ("", *STATUSES) else Status.UNKNOWN.value
    time = record.time if time_fits else 0
    return Record(
        record.seq, time, kind, run_id, call_id, tool, status, "{}", str(record.hash)
    ), True


def _is_well_formed(record: Record) -> bool:
    for name, value in record.body.items():
        kind, item = _EXPECTED.get(name, (object, object))
        if not isinstance(value, kind):
            return False
        if item is not object and not all(isinstance(each, item) for each in value):
            return False
    if record.status in ENDED:
        record.result()
    return record.status in ("", *STATUSES) and bool(record.body or record.erased)


def call_view(stored: Sequence[Record]) -> CallView:
    """From all of one call's records, in order. A later one overrides an earlier."""
    records, damage = zip(*map(readable, stored), strict=True)
    first, last = records[0], records[-1]
    known: JsonObject = {"damaged": any(damage), "erased": any(each.erased for each in records)}
    for record in records:
        known.update({name: v for name, v in record.body.items() if name in _FROM_BODIES})
    if "content" in last.body and last.status in ENDED:
        result = last.result()
        known.update(content=result.content, value=result.value)
    if known.get("action") == "edit" and known.get("arguments") is not first.body.get("arguments"):
        known["original_arguments"] = first.body.get("arguments")
    if request := next((each for each in records if each.status == Status.PENDING), None):
        answers = [_answer(each) for each in records if each.kind in ("answer", "withdrawal")]
        known.update(asked=True, asked_why=request.details.why, answers=answers)
    names = (last.call_id, last.run_id, last.tool, last.status)
    return CallView(*names, first.when, last.when, last.seq, records, **known)


def _answer(record: Record) -> AnswerView:
    said = record.details
    return AnswerView(said.approver or "", said.action or "", said.proof, said.via, record.when)


def note(stored: Record) -> Note:
    record, damaged = readable(stored)
    said = record.details
    texts = {
        "join": f"The model asked again for {said.request}.",
        "allowance": f"{said.approver} allowed such calls of {record.tool} ({said.id}).",
        "revocation": f"{said.approver} no longer allows such calls of {record.tool} ({said.id}).",
        "erasure": f"{said.approver} erased this run.",
        "changes": f"{record.body.get('by')}: {said.action}",
    }
    text = ERASED if record.erased else texts.get(record.kind, said.text) if record.body else ""
    erased = bool(record.erased)
    return Note(record.kind, record.when, record.seq, text, record.run_id, erased, damaged)


def run_view(opening: Record, last: Record, prompt: Record | None, *counts: int) -> RunView:
    first, damaged = readable(opening)
    said, times = first.details, (first.when, readable(last)[0].when)
    text = note(prompt).text if prompt else ""
    made, waiting = counts
    erased = bool(first.erased)
    return RunView(
        first.run_id, *times, said.context, text, said.policy, made, waiting, erased, damaged
    )
