"""A call on its way through the gate."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandbox.models import Call, Decision, JsonObject, ToolCall
from sandbox.scope import Scope
from sandbox.store.records import Record, digest, now, to_json

if TYPE_CHECKING:
    from sandbox.approvals import Allowance
    from sandbox.approvals.binding import Stored
    from sandbox.policy import Memory
    from sandbox.registry import Offer


@dataclass(frozen=True, slots=True)
class RunState:
    id: str
    context: JsonObject
    memory: "Memory"


@dataclass(slots=True)
class Attempt:
    """The gate's steps fill it in, and a refusal records as much as is known by then."""

    id: str
    run: RunState
    sent: ToolCall
    scope: Scope
    after: int | None = None  # the call's latest record, or 0; None: nobody else knows the id
    approval: "Stored | None" = None
    allowance: "Allowance | None" = None
    parsed: JsonObject | None = None
    arguments: JsonObject | None = None  # validated, with defaults filled in
    decision: Decision | None = None
    note: str = ""  # goes before the result: what the approver changed


@dataclass(frozen=True, slots=True)
class Admitted:
    """A call that is on record as running."""

    attempt: Attempt
    call: Call
    offer: "Offer"
    started: Record


def new_id() -> str:
    # Starts with the time, so that the index of calls grows at its end.
    return f"call_{now() // 1_000_000:08x}{os.urandom(6).hex()}"


def keyed_id(run_id: str, key: str, position: int) -> str:
    """Whoever repeats a batch arrives at the same ids, and finds the calls in the log."""
    return f"call_{run_id[4:12]}{digest(to_json([run_id, key, position]))[:16]}"
