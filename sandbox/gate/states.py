"""A call on its way through the gate. Each type holds what is known of it by then.

Received -> Parsed -> Judged -> Result
                        '-> Waiting -> Received again, with its approval
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Final

from sandbox.models import Call, Decision, JsonObject, Status, ToolCall
from sandbox.scope import Scope

if TYPE_CHECKING:
    from sandbox.approvals.binding import StoredRequest
    from sandbox.policy import Judge, Memory
    from sandbox.redaction import Scrubber
    from sandbox.registry import Offer
    from sandbox.store import Check


@dataclass(slots=True)
class RunState:
    id: str
    context: JsonObject
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)  # never stored
    scrubber: Scrubber | None = None  # of those secrets
    memory: tuple[Judge, Memory] | None = None  # what it has read, as that judge counts it
    not_stopped: dict[str, Check] = field(default_factory=dict)  # by tool


@dataclass
class Received:
    id: Final[str]
    run: Final[RunState]
    sent: Final[ToolCall]
    scope: Final[Scope]
    # The number of the call's latest record, or 0 for a keyed call that seems new. None stands
    # for a fresh random id, for which no other process can race.
    after: Final[int | None] = None
    held: Final[bool] = False  # an earlier call of its batch is pending, so this one must not start
    refused: Final[tuple[Status, str] | None] = None  # already, so the gate only records it
    approval: Final[StoredRequest | None] = None
    ask: Final[bool] = True  # whether to put its request to the executor's approver
    # Makes the requests of the rest of its batch, once this call has one. It gets this call's id.
    ask_for_rest: Final[Callable[[str], None] | None] = None


@dataclass(kw_only=True)
class Parsed(Received):
    parsed: Final[JsonObject]


@dataclass(kw_only=True)
class Judged(Parsed):
    call: Final[Call]
    offer: Final[Offer]
    decision: Final[Decision]
    # The refusals of the `over: ask` budgets that it may pass.
    over_budget: Final[tuple[str, ...]] = ()


@dataclass(frozen=True, slots=True)
class Waiting:
    """A call that is already in the log, where its request or its result will be found."""

    id: str
    run: RunState
    scope: Scope
    held: bool = False
    ask: bool = False
    ask_for_rest: Callable[[str], None] | None = None
    alone: bool = False  # it comes without its batch, whose earlier calls must still go first
