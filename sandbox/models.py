"""The values that all parts of the gate share.

Freezing is slow, so those that every call makes and only the gate sees have `Final` fields instead.
"""

import re
from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Any, Final, Literal

Json = Any
JsonObject = dict[str, Any]
Isolation = Literal["kernel", "process", "host"]


class Status(StrEnum):
    OK = "ok"
    INVALID = "invalid"
    DENIED = "denied"
    PENDING = "pending"
    REJECTED = "rejected"
    ERROR = "error"
    TIMEOUT = "timeout"
    LIMIT = "limit"
    UNKNOWN = "unknown"


class Verdict(IntEnum):
    """Ordered by strictness, so that verdicts combine with `max()`."""

    ALLOW = 0
    ASK = 1
    DENY = 2

    def __str__(self) -> str:
        return self._name_.lower()


@dataclass(slots=True)
class ToolCall:
    """What a model asked for, before any check."""

    name: Final[str]
    arguments: Final[object]
    provider_id: Final[str | None] = None
    api: Final[Literal["chat", "responses"]] = "chat"  # which form the answer must take


@dataclass(frozen=True, slots=True)
class Call:
    """A call that has been parsed and validated. `arguments` is never changed again."""

    id: str
    run_id: str
    tool: str
    arguments: JsonObject
    file_state: str | None = None  # of the file whose diff was approved: it runs on no other
    workdir: str | None = None  # the run's private copy of the policy's, if it has one


@dataclass(frozen=True, slots=True)
class CallInfo:
    """Handed to a tool's parameter of this type, which the model never sees."""

    id: str  # stays the same when a call is resumed, so it serves as an idempotency key
    run_id: str
    context: Mapping[str, Json]
    file_state: str | None = field(default=None, repr=False)  # for the built-in file tools


@dataclass(frozen=True, slots=True)
class Media:
    """A picture or a file that a tool returns, alone or in a list beside text."""

    data: bytes = field(repr=False)
    mime: str  # such as "image/png"

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise TypeError(f"Media takes bytes, not {type(self.data).__name__}.")
        # It goes into headers and data: URLs, so it holds no parameter, space or quote.
        if not re.fullmatch(r"[\w.+-]{1,100}/[\w.+-]{1,100}", self.mime, re.ASCII):
            raise ValueError(f"{self.mime[:100]!r} is not a media type, such as image/png.")

    def to_json(self) -> JsonObject:
        return {"mime": self.mime, "data": b2a_base64(self.data, newline=False).decode()}

    @classmethod
    def from_json(cls, form: JsonObject) -> Media:
        return cls(a2b_base64(form["data"], strict_mode=True), form["mime"])


@dataclass(frozen=True, slots=True)
class MatchedRule:
    verdict: Verdict
    condition: str
    line: int


@dataclass(slots=True)
class Charge:
    """What a call takes from one budget. The store reserves it as the call starts."""

    account: Final[str]  # charges to the same account add up
    amount: Final[float]
    maximum: Final[float]
    refusal: Final[str]  # for the model, when the budget is spent
    per_run: Final[bool] = True  # False: the account is shared by all runs
    window: Final[float | None] = None  # seconds; None counts for ever
    asks: Final[bool] = False  # past the maximum, a person is asked and the call is not denied


@dataclass(frozen=True, slots=True)
class Quorum:
    """Who must approve a call: so many different people, from a group if one is named."""

    count: int = 1
    group: str | None = None
    excluded: tuple[str, ...] = ()


@dataclass(slots=True)
class Decision:
    verdict: Final[Verdict]
    reason: Final[str] = ""  # for the model: never holds rule text
    why: Final[tuple[str, ...]] = ()  # for the approver and the log
    rules: Final[tuple[MatchedRule, ...]] = ()
    always_ask: Final[bool] = False  # "allow such calls for this run" does not cover this call
    charges: Final[tuple[Charge, ...]] = ()
    labels: Final[JsonObject] = field(default_factory=dict)  # comes back in this call's `Event`
    quorums: Final[tuple[Quorum, ...]] = ()  # an approval must meet all of them
    # Why it asks, with no line or source. This is the scope of an allowance.
    grounds: Final[tuple[str, ...]] = ()
    vouched: Final[tuple[str, ...]] = ()  # what spoke for its destinations after untrusted text


@dataclass(frozen=True, slots=True)
class Usage:
    seconds: float = 0.0
    cpu_seconds: float | None = None
    peak_memory: int | None = None  # bytes


@dataclass(slots=True)
class Outcome:
    """What came of running a tool."""

    status: Final[Status]
    value: Final[Json] = None
    content: Final[str] = ""  # the text for the model
    limit: Final[str | None] = None  # the name of the limit that was hit
    usage: Final[Usage] = Usage()
    printed: Final[str] = ""
    connections: Final[tuple[JsonObject, ...]] = ()  # docs/network.md lists the fields
    media: Final[tuple[Media, ...]] = ()


@dataclass(frozen=True, slots=True)
class Result:
    id: str
    status: Status
    value: Json = None
    content: str = ""  # the text for the model
    tool: str = ""
    limit: str | None = None  # the name of the limit that was hit
    media: tuple[Media, ...] = ()  # `value` and `content` name each one where it stood


@dataclass(frozen=True, slots=True)
class Event:
    """Something that entered a run: the user's words, outside text, or a call that ended."""

    position: int  # grows within a run
    kind: Literal["user", "untrusted", "call"]
    text: str  # for a call, its `content`
    call: Call | None = None
    status: Status | None = None
    value: Json = None
    labels: JsonObject = field(default_factory=dict)  # from the call's `Decision`
