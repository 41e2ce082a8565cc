"""A record of the log, and the exact text that its hash covers."""

import hashlib
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from json.encoder import encode_basestring_ascii as quoted

from sandbox.errors import AuditError
from sandbox.models import JsonObject, Result, Status
from sandbox.store.database import Sql

GENESIS = "0" * 64  # stands for the hash before the first record
COLUMNS = "seq, time, kind, run_id, call_id, tool, status, body, hash, seal"

# What a call can be in the log, besides the statuses of a `Result`.
APPROVED = "approved"
RUNNING = "running"
HELD = "held"  # behind an earlier call of its batch, which is pending
ENDED = frozenset(status.value for status in Status) - {Status.PENDING.value}
STATUSES = (*(status.value for status in Status), APPROVED, RUNNING, HELD)

_PAGE = 200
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


@dataclass(slots=True)
class Record:
    seq: int
    time: int
    kind: str  # run, user, untrusted, decision, join, answer, outcome, allowance or revocation
    run_id: str
    call_id: str
    tool: str
    status: str  # of the call, from this record on; empty where it says nothing of that
    text: str  # the body, as JSON
    hash: str = ""
    seal: str = ""
    _body: JsonObject | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def body(self) -> JsonObject:
        try:
            if self._body is None:
                self._body = dict(json.loads(self.text))
            return self._body
        except (ValueError, TypeError):
            raise AuditError(f"Record {self.seq} is damaged. Run `sandbox audit verify`.") from None

    @property
    def when(self) -> datetime:
        return as_datetime(self.time)

    def line(self) -> str:
        """Everything that is ever displayed of this record, as one JSON object."""
        return (
            f'{{"seq":{self.seq:d},"time":{self.time:d},"kind":{quoted(self.kind)},'
            f'"run":{quoted(self.run_id)},"call":{quoted(self.call_id)},'
            f'"tool":{quoted(self.tool)},"status":{quoted(self.status)},"body":{self.text}}}'
        )

    def result(self) -> Result:
        """What the model is told, from the record that ended its call."""
        body = self.body
        content = body.get("note", "") + body["content"]
        value = body["content"] if body.get("value_is_content") else body.get("value")
        status = Status(self.status)
        return Result(self.call_id, status, value, content, self.tool, body.get("limit"))


def select(sql: Sql, condition: str, *parameters: object) -> list[Record]:
    """`condition` is the package's own text. Values travel only as parameters."""
    statement = f"SELECT {COLUMNS} FROM records WHERE {condition}"  # nosec B608
    return [Record(*row) for row in sql(statement, parameters)]


def pages(sql: Sql, condition: str, *parameters: object, after: int = 0) -> Iterator[list[Record]]:
    """In order, a few at a time: no long read holds up the writers, or fills the memory."""
    while True:
        page = select(
            sql, f"{condition} AND seq > ? ORDER BY seq LIMIT {_PAGE}", *parameters, after
        )
        yield page
        if len(page) < _PAGE:
            return
        after = page[-1].seq
