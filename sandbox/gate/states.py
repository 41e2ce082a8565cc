"""A call on its way through the gate. Each type holds what is known of it by then.

Received -> Parsed -> Judged -> Result
                        '-> Waiting -> Received again, with its approval
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandbox.models import Call, Decision, JsonObject, Status, ToolCall
from sandbox.scope import Scope

if TYPE_CHECKING:
    from sandbox.approvals.binding import StoredRequest
    from sandbox.policy import Memory
    from sandbox.registry import Offer


@dataclass(frozen=True, slots=True)
class RunState:
    id: str
    context: JsonObject
    memory: "Memory"


@dataclass(frozen=True)
class Received:
    id: str
    run: RunState
    sent: ToolCall
    scope: Scope
    # The number of the call's latest record, or 0 for a keyed call that seems new. None stands
    # for a fresh random id, for which no other process can race.
    after: int | None = None
    held: bool = False  # an earlier call of its batch is pending, so this one must not start
    refused: tuple[Status, str] | None = None  # by the caller, so the gate only records it
    approval: "StoredRequest | None" = None


@dataclass(frozen=True, kw_only=True)
class Parsed(Received):
    parsed: JsonObject


@dataclass(frozen=True, kw_only=True)
class Judged(Parsed):
    call: Call
    offer: "Offer"
    decision: Decision


@dataclass(frozen=True, slots=True)
class Waiting:
    """A call that is already in the log, where its request or its result will be found."""

    id: str
    run: RunState
    scope: Scope
    held: bool = False
    ask: bool = False  # whether to put its request to the executor's approver
