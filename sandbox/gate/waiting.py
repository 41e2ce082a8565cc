"""Following a call that is already in the log: it waits, runs elsewhere, or has ended."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from sandbox.approvals import Approvals, Approver, binding
from sandbox.approvals.callback import put_to
from sandbox.errors import ApprovalError, RunError
from sandbox.gate.recorder import HELD_BACK, Recorder
from sandbox.gate.states import Received, Waiting
from sandbox.models import Result, Status, ToolCall
from sandbox.registry import Registry
from sandbox.store import Store, calls, requests
from sandbox.store.records import APPROVED, ENDED, HELD, RUNNING, Record, now

GRACE = 15.0  # seconds past its timeout that a call running elsewhere is waited for

_STANDING = {
    Status.PENDING: "This call has not run: it waits for a person's approval.",
    APPROVED: "This call has not run yet: it is approved, and waits for its turn.",
    RUNNING: "This call is still running. Do not repeat it.",
    HELD: HELD_BACK,
}
_DROPPED = "This call did not run: the user interrupted."
_UNSURE = "The user interrupted. This call may or may not have taken effect."

log = logging.getLogger("sandbox.approvals")


class Follower:
    def __init__(
        self, store: Store, registry: Registry, recorder: Recorder, approver: Approver | None
    ) -> None:
        self._store = store
        self._registry = registry
        self._approvals = Approvals(store, scrub=recorder.scrub)
        self._approver = approver

    def follow(self, state: Waiting) -> Received | Waiting | Result:
        """The call to take through the steps again if it is approved, or else how it stands."""
        if state.ask_for_rest and not state.held and self._latest(state).status == Status.PENDING:
            state.ask_for_rest(state.id)
        if state.ask and not state.held and self._approver is not None:
            put_to(self._approver, self._approvals, state.id, state.scope)
        last = self._latest(state)
        if last.status in (Status.PENDING, APPROVED):
            try:
                return self._act_on_request(state, last)
            except calls.Overtaken:
                return replace(state, ask=False, ask_for_rest=None)
        if last.status == RUNNING:
            last = self._wait_for_end(state, last)
        elif last.kind == "answer":
            requests.collect(self._store, last)
        return standing(last)

    def _latest(self, state: Waiting) -> Record:
        last = calls.standing(self._store.read, state.id)
        if last is None or not last.call_id or last.run_id != state.run.id:
            raise RunError(f"The run {state.run.id} has no call {state.id!r}.")
        return last

    def _act_on_request(self, state: Waiting, last: Record) -> Received | Result:
        row = requests.find(self._store, last.call_id)
        try:
            if row is None or row.seq != last.seq:
                raise ApprovalError(f"The request {last.call_id} is missing from the store.")
            if row.expires <= now():
                calls.settle(self._store)
                raise calls.Overtaken
            if last.status != APPROVED or state.held or state.scope.cancelled:
                return standing(last)
            approval = binding.unpack(self._store, row)
        except ApprovalError as error:
            # This raises Overtaken first if another process has only moved the call on.
            requests.end(self._store, last, f"The call did not run. {error}")
            log.error("%s", error)
            raise calls.Overtaken from None
        if any(self._goes_first(each, state) for each in approval.content.behind):
            return standing(last)
        sent = ToolCall(last.tool, approval.request.arguments)
        ask = state.ask and self._approver is not None
        return Received(
            last.call_id, state.run, sent, state.scope, last.seq, approval=approval, ask=ask
        )

    def _goes_first(self, earlier_id: str, state: Waiting) -> bool:
        """Whether a call must still wait for this earlier one of its reply."""
        last = calls.standing(self._store.read, earlier_id)
        if state.alone:
            return last is None or last.status not in ENDED
        # A new reply sets its own order, and need never repeat the earlier call.
        return last is not None and last.status in (Status.PENDING, RUNNING)

    def _wait_for_end(self, state: Waiting, last: Record) -> Record:
        offer = self._registry.offers.get(last.tool)
        for _ in pauses((offer.grants.limits.timeout if offer else 0) + GRACE):
            calls.settle(self._store)
            last = self._latest(state)
            if last.status != RUNNING or state.scope.cancelled:
                break
        return last


def drop(store: Store, call_id: str) -> Result:
    """Say how a call stands, and end its request, or the model could still use an approval."""
    while (last := calls.standing(store.read, call_id)) and last.status != HELD:
        if last.status == RUNNING:
            return Result(last.call_id, Status.UNKNOWN, content=_UNSURE)
        if last.status in ENDED:
            requests.collect(store, last)
            return last.result()
        with suppress(calls.Overtaken):
            requests.end(store, last, _DROPPED)
    return Result(call_id, Status.REJECTED, content=_DROPPED)


def standing(last: Record) -> Result:
    """How a call stands, by its latest record."""
    if last.status in ENDED:
        return last.result()
    return Result(last.call_id, Status.PENDING, None, _STANDING[last.status], last.tool)


def pauses(timeout: float | None) -> Iterator[None]:
    """Yields at once, and then at growing intervals until the time is up."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    pause = 0.002
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 2, 0.1)
        yield
