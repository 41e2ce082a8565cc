"""What an approver is shown, and what an approver says."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, Literal, Self

from sandbox.errors import ApprovalError
from sandbox.models import Json, JsonObject
from sandbox.store.records import Record
from sandbox.store.tokens import Token


class EditRefused(ApprovalError):
    """The edited call fails the schema or the policy. The request still waits."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class NotCounted(ApprovalError):
    """The request needs somebody else's approval, and still waits."""


@dataclass(frozen=True, slots=True)
class Returned:
    """An edit that was sent back for correction."""

    error: str
    arguments: JsonObject
    field: str | None  # the argument that is most likely at fault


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
    scopes: Mapping[str, str] = field(default_factory=dict)  # narrower ones, by `Answer.only`
    needs: tuple[str, ...] = ()  # who must approve, where the policy says
    approvals: tuple[str, ...] = ()  # who has approved so far
    revision: int = 0  # grows whenever the request changes in a way that needs a fresh look
    edited_by: str | None = None
    returned: Returned | None = None
    batch: str = ""  # the id of the first request of the model's reply
    following: tuple[ApprovalRequest, ...] = ()  # for a callback: the reply's later requests

    def as_json(self) -> JsonObject:
        return {name: value for name, value in as_json(self).items() if name != "following"}


@dataclass(frozen=True, slots=True)
class Answer:
    action: Literal["approve", "reject", "edit", "later"]
    reason: str = ""  # the model reads it
    arguments: Mapping[str, Json] | str | None = None
    for_run: bool = False
    by: str | None = None  # the approver's name, which the application vouches for
    token: Token | None = None  # proves the name. The answer lasts only as long as the token.
    typed: bool = False  # nobody has checked `by`, so it cannot meet a rule's `approvers`
    groups: Sequence[str] = ()  # those of `by`
    only: str = ""  # with `for_run`: a key of the request's `scopes`
    revision: int | None = None  # that the approver saw. The answer holds for no other.
    also: Sequence[str] = ()  # further requests of the same reply, to approve or reject alike

    @classmethod
    def approve(cls, *, for_run: bool = False, by: str | None = None, **more: Any) -> Self:
        """With `for_run`, also the later calls that the request's `scope` describes."""
        return cls("approve", for_run=for_run, by=by, **more)

    @classmethod
    def reject(cls, reason: str = "", *, by: str | None = None, **more: Any) -> Self:
        return cls("reject", reason, by=by, **more)

    @classmethod
    def edit(
        cls, arguments: Mapping[str, Json] | str, *, by: str | None = None, **more: Any
    ) -> Self:
        """Approve with these arguments in place of all the model's. They are judged anew."""
        return cls("edit", arguments=arguments, by=by, **more)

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
        calls = body.get("calls", "with any arguments")
        scope = body.get("scope") or describe_scope(tool, calls, why)
        return cls(body["id"], record.run_id, tool, body["definition"], why, scope, by, record.when)

    def as_json(self) -> JsonObject:
        return as_json(self)


def describe_scope(tool: str, calls: str, why: Sequence[str]) -> str:
    reasons = "".join(f"\n- {reason}" for reason in why)
    return (
        f"Every later call of {tool} in this run, {calls}, as long as it asks for"
        f" no other reason than:{reasons}"
    )


def as_json(value: Any) -> JsonObject:
    return {n: v.isoformat() if isinstance(v, datetime) else v for n, v in asdict(value).items()}
