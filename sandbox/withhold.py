"""For a caller with its own reason not to run a call, which is logged all the same."""

from sandbox.calls import Result, ToolCall
from sandbox.errors import Refusal
from sandbox.gate.attempt import Attempt, new_id
from sandbox.run import Run
from sandbox.scope import Scope


def deny(run: Run, call: ToolCall, reason: str) -> Result:
    return run._services.recorder.refuse(_attempt(run, call), Refusal(reason))


def hold(run: Run, call: ToolCall) -> Result:
    """An earlier call of the same turn waits for approval."""
    return run._services.recorder.hold(_attempt(run, call))


def _attempt(run: Run, call: ToolCall) -> Attempt:
    return Attempt(new_id(), run._state, call, Scope())
