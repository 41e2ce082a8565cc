"""A record of the log, and the exact text that its hash covers."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime, timedelta
from json.encoder import encode_basestring_ascii as quoted
from typing import NamedTuple

from sandbox.errors import AuditError
from sandbox.models import Json, JsonObject, Media, Result, Status
from sandbox.store.database import Sql

GENESIS = "0" * 64  # the log's hash before its first record
NEVER = 2**62  # later than any time, and higher than any record's number
EVERY_RUN = "*"  # in place of a run's id, for a record that concerns them all
COLUMNS = (
    "seq, time, kind, run_id, call_id, tool, status, body, hash, seal, writer, number, salt, erased"
)
ERASED = "[erased]"

# What a call can be in the log, besides the statuses of a `Result`.
APPROVED = "approved"
RUNNING = "running"
HELD = "held"  # behind an earlier call of its batch, which is pending
ENDED = frozenset(status.value for status in Status) - {Status.PENDING.value}
STATUSES = (*(status.value for status in Status), APPROVED, RUNNING, HELD)

PAGE = 200  # records
PAGE_BYTES = 4_000_000
_EPOCH = datetime.fromtimestamp(0, UTC)

# ASCII, so that NUL and lone surrogates are stored like any other text.
to_json = json.JSONEncoder(separators=(",", ":")).encode
canonical = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def now() -> int:
    """Microseconds since 1970, as all times in the store are."""
    return time.time_ns() // 1000


def as_datetime(moment: int) -> datetime:
    return _EPOCH + timedelta(microseconds=moment)


def as_moment(when: datetime) -> int:
    return (when.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class Entry(NamedTuple):
    """A record that is yet to be written."""

    kind: str
    run_id: str
    body: JsonObject
    call_id: str = ""
    tool: str = ""
    status: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Details:
    """What the records of a call say about it. Each record gives some of these."""

    arguments: JsonObject | None = None  # as last judged; None if they were not JSON
    unparsed: str | None = None
    verdict: str | None = None  # None: it never reached the policy
    why: Sequence[str] = ()
    rules: Sequence[JsonObject] = ()  # each: verdict, condition, line
    policy: str = ""
    definition: str | None = None
    isolation: str | None = None  # kernel; or process or host, which do not confine
    provider_id: str | None = None
    approver: str | None = None
    proof: str | None = None  # of the approver's name: token, application, or typed (none)
    via: str | None = None  # the relay that passed the answer on
    approvals: Sequence[JsonObject] = ()  # those that the call ran on: approver, proof, groups
    action: str | None = None  # the approver's: approve, edit, reject or withdraw
    reason: str | None = None
    allowance: str | None = None
    content: str | None = None  # what the model was told
    value: Json = None
    media: Sequence[JsonObject] = field(default=(), repr=False)  # each: mime, and data or bytes
    limit: str | None = None
    printed: str = ""
    connections: Sequence[JsonObject] = ()
    seconds: float | None = None
    cpu_seconds: float | None = None
    peak_memory: int | None = None
    cancelled: bool = False
    expired: bool = False
    stopped_by: str | None = None  # who made the stop that refused or ended the call
    vouched: Sequence[str] = ()  # what spoke for its destinations after untrusted text


@dataclass(frozen=True, slots=True, kw_only=True)
class Body(Details):
    """All that one record can say, whatever its kind."""

    text: str = ""  # user, untrusted
    context: JsonObject = field(default_factory=dict)  # run
    policy_path: str = ""  # run
    labels: JsonObject = field(default_factory=dict)  # decision: for provenance
    sent: str | None = None  # a keyed call's first record: a hash of the call, in format 1
    sent_hash: str | None = None  # the same, as a keyed hash
    binding: str | None = None  # a request, or its answer: a digest of the request's row
    request: str = ""  # join: the call that it waits with
    id: str = ""  # allowance, revocation
    through: int = 0  # prune, restore: records up to this one may be gone


_BODY_FIELDS = frozenset(each.name for each in fields(Body))


@dataclass(slots=True)
class Record:
    seq: int
    time: int
    kind: str  # docs/audit.md lists them
    run_id: str
    call_id: str
    tool: str
    status: str  # of the call, from this record on; empty where it says nothing of that
    text: str  # the body, as JSON
    hash: str = ""
    seal: str = ""
    writer: str = ""  # random, for each process that writes; empty in format 1
    number: int = 0  # counts its writer's records, so that a missing one shows
    salt: str = ""  # goes with the body, so that nobody can try out guesses at an erased one
    erased: str = ""  # once the body is gone: its hash, or with no writer, a signature
    _body: JsonObject | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def body(self) -> JsonObject:
        try:
            if self._body is None:
                self._body = {} if self.erased else {**json.loads(self.text)}
            return self._body
        except ValueError, TypeError, RecursionError:
            raise AuditError(f"Record {self.seq} is damaged. Run `sandbox audit verify`.") from None

    @property
    def details(self) -> Body:
        return Body(**{name: v for name, v in self.body.items() if name in _BODY_FIELDS})

    @property
    def when(self) -> datetime:
        return as_datetime(self.time)

    @property
    def is_general(self) -> bool:
        """Whether it belongs to no run, as a token does. Such a record is never erased."""
        return self.run_id in ("", EVERY_RUN)

    @property
    def outlives_pruning(self) -> bool:
        """Whether its content stays for as long as its run goes on."""
        return self.kind in ("run", "allowance", "revocation", "changes")

    def followed_by(self, kind: str, status: str, body: JsonObject) -> Entry:
        """The next record of the same call."""
        return Entry(kind, self.run_id, body, self.call_id, self.tool, status)

    def line(self) -> str:
        """Everything that is ever displayed of this record, as one JSON object."""
        content = f'"erased":{quoted(self.erased)}' if self.erased else self._content()
        return f'{{"seq":{self.seq:d},{self._fields()},{content}}}'

    def content_hash(self) -> str:
        return self.erased or digest(self._content())

    def computed_hash(self, previous: str = "") -> str:
        """It leaves out `seq`, which the database gives later, and is the same after an erasure.

        In format 1 it covers the whole line, and the `previous` hash of the log.
        """
        if not self.writer:
            return digest(previous + self.line())
        return digest(f'{{{self._fields()},"erased":{quoted(self.content_hash())}}}')

    def result(self) -> Result:
        """What the model is told, from the record that ended its call."""
        body = self.body
        content = ERASED if self.erased else body["content"]
        # A result is stored once, as the text for the model, if its value follows from that.
        value = content if body.get("value_is_content") else body.get("value")
        if body.get("value_is_json"):
            value = json.loads(content)
        told = body.get("note", "") + content
        media = tuple(Media.from_json(each) for each in body.get("media", ()) if "data" in each)
        status = Status(self.status)
        return Result(self.call_id, status, value, told, self.tool, body.get("limit"), media)

    def _fields(self) -> str:
        writer = f',"writer":{quoted(self.writer)},"number":{self.number:d}' if self.writer else ""
        return (
            f'"time":{self.time:d},"kind":{quoted(self.kind)},'
            f'"run":{quoted(self.run_id)},"call":{quoted(self.call_id)},'
            f'"tool":{quoted(self.tool)},"status":{quoted(self.status)}{writer}'
        )

    def _content(self) -> str:
        salt = f'"salt":{quoted(self.salt)},' if self.writer else ""
        return f'{salt}"body":{self.text}'


def advance(log_hash: str, seq: int, writer: str, record_hash: str) -> str:
    """The log's hash after one more record. A record with no writer holds that hash itself."""
    return digest(f"{log_hash} {seq:d} {record_hash}") if writer else record_hash


def hash_before(sql: Sql, record: Record) -> str:
    """The log's hash before a record of format 1."""
    rows = sql("SELECT hash FROM records WHERE seq < ? ORDER BY seq DESC LIMIT 1", (record.seq,))
    return str(rows[0][0]) if rows else GENESIS


def select(sql: Sql, condition: str, *parameters: object) -> list[Record]:
    """`condition` is the package's own text. Values travel only as parameters."""
    statement = f"SELECT {COLUMNS} FROM records WHERE {condition}"  # nosec B608
    return [Record(*row) for row in sql(statement, parameters)]


def stream(sql: Sql, condition: str, *parameters: object, after: int = 0) -> Iterator[Record]:
    """In order, a few at a time: no long read holds up the writers, or fills the memory."""
    size = 10
    while True:
        page = select(
            sql, f"{condition} AND seq > ? ORDER BY seq LIMIT ?", *parameters, after, size
        )
        yield from page
        if len(page) < size:
            return
        after, length = page[-1].seq, sum(len(str(each.text)) for each in page)
        size = max(1, min(4 * size, PAGE, size * PAGE_BYTES // (length + 1)))
