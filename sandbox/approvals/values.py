"""What an approver is shown, and what an approver says."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Literal, Self

from sandbox.models import Json, JsonObject
from sandbox.store.records import Record
from sandbox.store.tokens import Token


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    id: str  # the call's
    run_id: str
    tool: str
    arguments: JsonObject  # whole: nothing is redacted for the approver
    why: tuple[str, ...]
    reach: tuple[str, ...]  # what the tool can touch
    diff: str | None  # what a file would become
    context: JsonObject
    created: datetime
    expires: datetime
    status: str  # pending; or approved or rejected, until its run carries on
    scope: str | None  # what `Answer.approve(for_run=True)` would allow; None: not on offer
    definition: str  # a digest of the tool's definition and grants
    sensitive: tuple[str, ...]  # the arguments that the log does not hold
    void: str | None = None  # why the call would not run even if it were approved

    def as_json(self) -> JsonObject:
        return _as_json(asdict(self))


@dataclass(frozen=True, slots=True)
class Answer:
    action: Literal["approve", "reject", "edit", "later"]
    reason: str = ""  # the model reads it
    arguments: Mapping[str, Json] | str | None = None
    for_run: bool = False
    by: str | None = None  # the approver's name, for the log
    token: Token | None = None  # proves the name. The answer lasts only as long as the token.

    @classmethod
    def approve(cls, *, for_run: bool = False, by: str | None = None) -> Self:
        """With `for_run`, also the later calls that the request's `scope` describes."""
        return cls("approve", for_run=for_run, by=by)

    @classmethod
    def reject(cls, reason: str = "", *, by: str | None = None) -> Self:
        return cls("reject", reason, by=by)

    @classmethod
    def edit(cls, arguments: Mapping[str, Json] | str, *, by: str | None = None) -> Self:
        """Approve with these arguments in place of all the model's. They are checked again."""
        return cls("edit", arguments=arguments, by=by)

    @classmethod
    def later(cls) -> Self:
        """Leave the call pending, to be answered from elsewhere."""
        return cls("later")


Approver = Callable[[ApprovalRequest], Answer | bool | Awaitable[Answer | bool]]


@dataclass(frozen=True, slots=True)
class Allowance:
    """Stands in for an approval, within one run."""

    id: str
    run_id: str
    tool: str
    definition: str
    why: tuple[str, ...]
    scope: str
    by: str
    created: datetime

    @classmethod
    def from_record(cls, record: Record) -> Self:
        body, tool = record.body, record.tool
        why, by = tuple(body["why"]), body["approver"]
        scope = describe_scope(tool, why)
        return cls(body["id"], record.run_id, tool, body["definition"], why, scope, by, record.when)

    def as_json(self) -> JsonObject:
        return _as_json(asdict(self))


def describe_scope(tool: str, why: Sequence[str]) -> str:
    reasons = "".join(f"\n- {reason}" for reason in why)
    return (
        f"Every later call of {tool} in this run, with any arguments, as long as it asks for"
        f" no other reason than:{reasons}"
    )


def _as_json(fields: JsonObject) -> JsonObject:
    return {name: v.isoformat() if isinstance(v, datetime) else v for name, v in fields.items()}
