"""Step 4 of the gate: a call that the policy asks about waits for a person's approval."""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from sandbox.approvals import Approvals, Approver, binding
from sandbox.approvals.callback import put_to
from sandbox.approvals.preview import preview, seen_file
from sandbox.approvals.webhook import webhook_of
from sandbox.errors import ApprovalError, Refusal, RunError
from sandbox.gate.recorder import HELD_BACK, Recorder
from sandbox.gate.states import Judged, Received, Waiting
from sandbox.models import Call, Result, Status, ToolCall
from sandbox.registry import Registry
from sandbox.store import Store, calls, requests
from sandbox.store.records import APPROVED, ENDED, HELD, RUNNING, Record, canonical, digest, now

GRACE = 15.0  # seconds past its timeout that a call running elsewhere is waited for

_STANDING = {
    Status.PENDING: "This call has not run: it waits for a person's approval.",
    APPROVED: "This call has not run yet: it is approved, and waits for its turn.",
    RUNNING: "This call is still running. Do not repeat it.",
    HELD: HELD_BACK,
}
_LAPSED = "Its approver may no longer approve calls, so this call did not run. Ask again."
_FILE_CHANGED = (
    "The file changed after the approver was shown it, so this call did not run. Read the file"
    " again, and then ask again."
)
_DROPPED = "This call did not run: the user interrupted."
_UNSURE = "The user interrupted. This call may or may not have taken effect."

log = logging.getLogger("sandbox.approvals")


class Consent:
    def __init__(
        self, store: Store, registry: Registry, recorder: Recorder, approver: Approver | None
    ) -> None:
        self.approvals = Approvals(store, scrub=recorder.scrub)
        self._approver = approver
        self._store = store
        self._registry = registry
        self._recorder = recorder
        self._webhook = webhook_of(registry.judge.policy, registry.secrets.variables)

    def allowance(self, state: Judged) -> Record | None:
        """An allowance covers no call that has a request of its own, which may be rejected."""
        if state.decision.always_ask or self._same(state):
            return None
        why = state.decision.why
        return self.approvals.covering(state.run.id, state.call.tool, state.offer.digest, why)

    def request(self, state: Judged) -> Waiting:
        """Store a request, or join the one for the same call."""
        if same := self._same(state):
            self._recorder.join(state, same.call_id)
            return Waiting(same.call_id, state.run, state.scope, ask=True)
        expires = now() + int(self._registry.judge.policy.approval_expiry * 1e6)
        row, details = binding.pack(state.call, expires, _fingerprint(state), self._shown(state))
        entry = self._recorder.decision(state, Status.PENDING, details)
        requests.add(self._store, entry, state.after, state.decision.charges, row)
        if self._webhook is not None:
            with suppress(ApprovalError):  # it has been answered and used already
                self._webhook.get().announce(self.approvals.get(state.id))
        return Waiting(state.id, state.run, state.scope, ask=True)

    def follow(self, state: Waiting) -> Received | Waiting | Result:
        """The call to take through the steps again if it is approved, or else how it stands."""
        if state.ask and self._approver is not None:
            put_to(self._approver, self.approvals, state.id, state.scope)
        last = self._latest(state)
        if last.status in (Status.PENDING, APPROVED):
            try:
                return self._act_on_request(state, last)
            except calls.Overtaken:
                return replace(state, ask=False)
        if last.status == RUNNING:
            last = self._wait_for_end(state, last)
        elif last.kind == "answer":
            requests.collect(self._store, last)
        return standing(last)

    def confirm(self, state: Judged, approval: binding.StoredRequest) -> Call:
        """Refuses a call whose approval no longer holds. Its worker checks the file once more."""
        call, offer = state.call, state.offer
        if self.approvals.has_lapsed(approval.record):
            raise Refusal(_LAPSED)
        if not (file := seen_file(offer.builtin, call.arguments, offer.grants)):
            return call
        if approval.file is None:  # a request of format 1 has only its diff to go by
            diff = self._recorder.scrubbed(preview(offer.builtin, call.arguments, offer.grants))
            changed = approval.request.diff not in (None, diff)
        elif approval.row.edited is not None and file.resolved() != approval.file.resolved():
            return call  # the approver chose another file
        else:
            changed = file.state != approval.file.state
        if changed:
            raise Refusal(_FILE_CHANGED)
        return replace(call, file_state=file.state or None)

    def drop(self, call_id: str) -> Result:
        """Say how a call stands, and end its request, or the model could still use an approval."""
        while (last := calls.standing(self._store.read, call_id)) and last.status != HELD:
            if last.status == RUNNING:
                return Result(last.call_id, Status.UNKNOWN, content=_UNSURE)
            if last.status in ENDED:
                requests.collect(self._store, last)
                return last.result()
            with suppress(calls.Overtaken):
                requests.end(self._store, last, _DROPPED)
        return Result(call_id, Status.REJECTED, content=_DROPPED)

    def close(self) -> None:
        if self._webhook is not None and (webhook := self._webhook.pop()):
            webhook.close()

    def _same(self, state: Judged) -> requests.RequestRow | None:
        return requests.for_same_call(self._store.read, state.run.id, _fingerprint(state))

    def _shown(self, state: Judged) -> dict[str, object]:
        recorder, offer, arguments = self._recorder, state.offer, state.call.arguments
        why = recorder.scrubbed(state.decision.why)
        # An allowance's reasons go in the log, and must stand there exactly.
        exact = recorder.redaction(state).value(why) == list(state.decision.why)
        return {
            "file": seen_file(offer.builtin, arguments, offer.grants),
            "why": why,
            "reach": recorder.scrubbed(offer.reach()),
            "diff": recorder.scrubbed(preview(offer.builtin, arguments, offer.grants)),
            "definition": offer.digest,
            "sensitive": recorder.sensitive(state),
            "allowable": exact and not state.decision.always_ask,
        }

    def _latest(self, state: Waiting) -> Record:
        last = calls.standing(self._store.read, state.id)
        if last is None or not last.call_id or last.run_id != state.run.id:
            raise RunError(f"The run {state.run.id} has no call {state.id!r}.")
        return last

    def _act_on_request(self, state: Waiting, last: Record) -> Received | Result:
        row = requests.find(self._store.read, last.call_id)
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
        sent = ToolCall(last.tool, approval.request.arguments)
        return Received(last.call_id, state.run, sent, state.scope, last.seq, approval=approval)

    def _wait_for_end(self, state: Waiting, last: Record) -> Record:
        offer = self._registry.offers.get(last.tool)
        for _ in pauses((offer.grants.limits.timeout if offer else 0) + GRACE):
            calls.settle(self._store)
            last = self._latest(state)
            if last.status != RUNNING or state.scope.cancelled:
                break
        return last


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


def _fingerprint(state: Judged) -> str:
    return digest(canonical([state.call.tool, state.offer.digest, state.call.arguments]))
