"""Step 4 of the gate: whether a call has the approval that it needs, and asking for it if not."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from sandbox.approvals import Approvals, EditRefused, binding, people
from sandbox.approvals.allowances import Allowances, covers
from sandbox.approvals.binding import StoredRequest
from sandbox.approvals.preview import Preview
from sandbox.approvals.webhook import webhook_of
from sandbox.errors import OverBudget, Refusal
from sandbox.gate.describing import Describer
from sandbox.gate.recorder import Recorder
from sandbox.gate.scopes import is_allowable
from sandbox.gate.states import Judged, Received, Waiting
from sandbox.models import Call, JsonObject, Status, Verdict
from sandbox.policy.judge import READ_PRIVATE, READ_UNTRUSTED
from sandbox.registry import Registry
from sandbox.store import Store, requests
from sandbox.store.records import Record, canonical, now

MOST_REVISIONS = 20  # of a request, after which a callback is not asked again

CHANGED = "The tool has changed since this call was made, so it did not run. Ask again."
_LAPSED = "Its approver may no longer approve calls, so this call did not run. Ask again."
_FILE_CHANGED = (
    "The file changed after the approver was shown it, so this call did not run. Read the file"
    " again, and then ask again."
)


class Void(Refusal):
    """An approval no longer holds, whatever the arguments."""


class Consent:
    def __init__(self, store: Store, registry: Registry, recorder: Recorder) -> None:
        self.describer = Describer(registry, recorder)
        self.allowances = Allowances(store)
        self._approvals = Approvals(store)
        self._store = store
        self._policy = registry.judge.policy
        self._recorder = recorder
        self._webhook = webhook_of(self._policy, registry.secrets.variables)

    def allowance(self, state: Judged) -> Record | None:
        """An allowance covers no call that has a request of its own, which may be rejected."""
        if not is_allowable(state, self._policy.tools[state.call.tool]):
            return None
        records = self.allowances.of_tool(state.run.id, state.offer.digest)
        if not records or self._same(state):
            return None
        offered, this_call = self.describer.scopes(state), self._fingerprint(state)
        # Nothing that the run has read since can have shaped the very call that was approved.
        grounds = set(self._recorder.scrubbed(state.decision.grounds))
        grounds -= {READ_UNTRUSTED, READ_PRIVATE}
        for record in records:
            is_repeat = record.body["call"] == this_call and grounds <= set(record.body["why"])
            if is_repeat or covers(record.body["only"], record.body, offered):
                return record
        return None

    def request(self, state: Judged) -> Waiting:
        """Store a request, or join the one for the same call."""
        if same := self._same(state):
            self._recorder.join(state, same.call_id)
        else:
            self._add(state)
        call_id = same.call_id if same else state.id
        return Waiting(call_id, state.run, state.scope, False, state.ask, state.ask_for_rest)

    def request_ahead(self, state: Judged, behind: Sequence[str]) -> bool:
        """Store the request of a call whose turn has not come, unless it needs none now."""
        if self._same(state) or self.allowance(state):
            return False
        if file := self.describer.preview(state).file:
            earlier = (each.file for each in self._approvals.stored(behind))
            if any(each and each.resolved() == file.resolved() for each in earlier):
                return False  # its diff must wait for the earlier change of that file
        self._add(state, behind)
        return True

    def confirm(self, state: Judged, stored: StoredRequest) -> Call | Waiting:
        """The call, if its approvals hold and are enough. Its worker checks the file once more."""
        valid = [each for each in stored.approvals if not self.allowances.has_lapsed(each)]
        if not valid:
            raise Void(_LAPSED)
        if any(each.get("covered") for each in valid) and not self._is_still_covered(stored):
            return self.ask_again(state, stored)
        preview = self.describer.preview(state)
        if _is_other_file(preview, stored):
            if not stored.content.behind:
                raise Void(_FILE_CHANGED)
            return self.ask_again(state, stored)  # an earlier call of its reply may have changed it
        if people.unmet(state.decision.quorums, valid):
            return self.ask_again(state, stored, people.counting(state.decision.quorums, valid))
        return replace(state.call, file_state=(preview.file and preview.file.state) or None)

    def ask_again(
        self, state: Judged, stored: StoredRequest, kept: Sequence[people.Person] = ()
    ) -> Waiting:
        """Open an approved request again, as the call now stands."""
        fields, edited = self.describer.call(state), stored.row.edited
        reopened = stored.reopened(edited, approvals=kept, **{"edit": fields} if edited else fields)
        body = self._recorder.decision(state, Status.PENDING, {}).body
        # If an approval is kept, the callback has had its say.
        return self._reopen(replace(state, ask=state.ask and not kept), reopened, "decision", body)

    def ask_past_budget(self, state: Judged, spent: OverBudget) -> Waiting:
        """Raises `spent`, or the refusal of another budget, unless it says `over: ask`."""
        state, stored = _over_budget(state, spent), state.approval
        try:
            return self.ask_again(state, stored) if stored else self.request(state)
        except OverBudget as another:
            return self.ask_past_budget(state, another)

    def send_back(self, state: Received, refusal: Refusal) -> Waiting | None:
        """Return a faulty edit to its approver. None if the refusal is to end the call."""
        stored = state.approval
        if stored is None or stored.row.edited is None or isinstance(refusal, Void):
            return None
        edit, content = stored.request.arguments, stored.content
        is_repeat = content.returned is not None and content.returned["arguments"] == edit
        if state.ask and (is_repeat or content.revision > MOST_REVISIONS):
            return None  # a callback that does not correct its edit
        error = edit_refused(stored, edit, refusal, state)
        text = self._recorder.scrub(str(error))
        returned = {"error": text, "arguments": edit, "field": error.field}
        body = {"error": self._recorder.redaction(state).text(text)}
        return self._reopen(state, stored.reopened(None, returned=returned), "return", body)

    def close(self) -> None:
        if self._webhook is not None and (webhook := self._webhook.pop()):
            webhook.close()

    def _add(self, state: Judged, behind: Sequence[str] = ()) -> None:
        fields = self.describer.request(state) | {"behind": behind}
        expires = now() + int(self._policy.approval_expiry * 1e6)
        row, details = binding.pack(state.call, expires, self._fingerprint(state), fields)
        entry = self._recorder.decision(state, Status.PENDING, details)
        not_stopped = self._recorder.not_stopped(state)
        requests.add(self._store, entry, state.after, state.decision.charges, row, not_stopped)
        self._announce(state)

    def _reopen(
        self, state: Received, stored: StoredRequest, kind: str, body: JsonObject
    ) -> Waiting:
        stored.save(self._store, kind, body)
        self._announce(state)
        ask = state.ask and stored.content.revision <= MOST_REVISIONS + 1
        return Waiting(state.id, state.run, state.scope, ask=ask)

    def _announce(self, state: Received) -> None:
        if self._webhook is not None:
            for stored in self._approvals.stored([state.id]):
                why = map(self._recorder.redaction(state).text, stored.request.why)
                self._webhook.get().announce(replace(stored.request, why=tuple(why)))

    def _is_still_covered(self, stored: StoredRequest) -> bool:
        """For a request that nobody approved by itself, but an allowance for its reply did."""
        records = self.allowances.of_tool(stored.row.run_id, stored.content.definition)
        return any(covers(r.body["only"], r.body, stored.content.scopes) for r in records)

    def _fingerprint(self, state: Judged) -> str:
        """Keyed, so that a reader of the store cannot try out guesses at a sensitive value."""
        return self._store.keyed_hash(canonical([state.call.tool, state.call.arguments]))

    def _same(self, state: Judged) -> requests.RequestRow | None:
        """The request for the same call. One that is void is ended, to make way for a new one."""
        row = requests.for_same_call(self._store, state.run.id, self._fingerprint(state))
        row = row or self._same_of_format_1(state.call)
        for stored in self._approvals.stored([row.call_id] if row else []):
            if stored.row.status != Status.REJECTED and not self.describer.still_fits(stored):
                requests.end(self._store, stored.record, CHANGED)
                return None
        return row

    def _same_of_format_1(self, call: Call) -> requests.RequestRow | None:
        for stored in self._approvals.stored(requests.of_format_1(self._store.read, call.run_id)):
            theirs = [stored.request.tool, stored.content.arguments]
            if canonical(theirs) == canonical([call.tool, call.arguments]):
                return stored.row
        return None


def uncapped(state: Judged, told: tuple[str, ...]) -> Judged:
    """A budget that asks counts but does not refuse, if the approver is told of its refusal."""
    charges = tuple(
        replace(c, maximum=math.inf) if c.asks and c.refusal in told else c
        for c in state.decision.charges
    )
    return replace(state, decision=replace(state.decision, charges=charges), over_budget=told)


def _over_budget(state: Judged, spent: OverBudget) -> Judged:
    """The call as one that asks. Raises `spent` if its budget does not say `over: ask`."""
    decision = state.decision
    asking = [c.refusal for c in decision.charges if c.asks and c.maximum < math.inf]
    if str(spent) not in asking:
        raise spent
    told = (*state.over_budget, str(spent))
    why = dict.fromkeys([*(decision.why if decision.verdict is Verdict.ASK else ()), *told])
    decision = replace(decision, verdict=Verdict.ASK, why=tuple(why))
    return uncapped(replace(state, decision=decision), told)


def edit_refused(
    stored: StoredRequest, edit: JsonObject, refusal: Refusal, state: Received | None = None
) -> EditRefused:
    """Points at the changed argument that the message names, or else at the first."""
    before, text = stored.content.arguments, str(refusal)
    if isinstance(state, Judged) and state.decision.verdict is Verdict.DENY:
        text = " ".join([text, *state.decision.why])
    changed = [name for name in {**edit, **before} if edit.get(name) != before.get(name)]
    named = [name for name in changed if re.search(rf"\b{re.escape(name)}\b", text)]
    return EditRefused(f"The edited call cannot run. {text}", next(iter(named + changed), None))


def _is_other_file(preview: Preview, stored: StoredRequest) -> bool:
    if (file := preview.file) is None:
        return False
    if stored.file is None:  # a request of format 1 has only its diff to go by
        return stored.request.diff not in (None, preview.diff)
    is_unseen = stored.row.edited is not None and "file" not in stored.content.edit
    if is_unseen and file.resolved() != stored.file.resolved():
        return False  # the approver chose another file, with no diff to see
    return file.state != stored.file.state
