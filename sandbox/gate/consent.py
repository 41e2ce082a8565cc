"""Step 4 of the gate: a call that the policy asks about waits for a person's approval."""

import logging
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, replace
from functools import cached_property

from sandbox.approvals import Approvals, Approver, EditRefused, binding, people
from sandbox.approvals.allowances import Allowances, covers
from sandbox.approvals.binding import StoredRequest
from sandbox.approvals.callback import put_to
from sandbox.approvals.preview import Preview, SeenFile, preview_of
from sandbox.approvals.webhook import webhook_of
from sandbox.errors import ApprovalError, Refusal, RunError
from sandbox.gate import access, scopes, terms
from sandbox.gate.recorder import HELD_BACK, Recorder
from sandbox.gate.states import Judged, Received, Waiting
from sandbox.grants import Destination
from sandbox.models import Call, JsonObject, Result, Status, ToolCall, Verdict
from sandbox.policy.judge import READ_PRIVATE, READ_UNTRUSTED
from sandbox.registry import Registry
from sandbox.store import Store, calls, requests
from sandbox.store.records import APPROVED, ENDED, HELD, RUNNING, Record, canonical, digest, now
from sandbox.tools.builtin.catalog import facts_of

GRACE = 15.0  # seconds past its timeout that a call running elsewhere is waited for
MOST_REVISIONS = 20  # after which a callback's faulty edit ends its call

_STANDING = {
    Status.PENDING: "This call has not run: it waits for a person's approval.",
    APPROVED: "This call has not run yet: it is approved, and waits for its turn.",
    RUNNING: "This call is still running. Do not repeat it.",
    HELD: HELD_BACK,
}
CHANGED = "The tool has changed since this call was made, so it did not run. Ask again."
_LAPSED = "Its approver may no longer approve calls, so this call did not run. Ask again."
_FILE_CHANGED = (
    "The file changed after the approver was shown it, so this call did not run. Read the file"
    " again, and then ask again."
)
_DROPPED = "This call did not run: the user interrupted."
_UNSURE = "The user interrupted. This call may or may not have taken effect."

log = logging.getLogger("sandbox.approvals")


class Void(Refusal):
    """An approval no longer holds, whatever the arguments."""


class Consent:
    def __init__(
        self, store: Store, registry: Registry, recorder: Recorder, approver: Approver | None
    ) -> None:
        self._approvals = Approvals(store, scrub=recorder.scrub)
        self._allowances = Allowances(store)
        self._approver = approver
        self._store = store
        self._registry = registry
        self._policy = registry.judge.policy
        self._recorder = recorder
        self._webhook = webhook_of(self._policy, registry.secrets.variables)
        facts = {name: facts_of(offer.builtin) for name, offer in registry.offers.items()}
        can_open = any(offer.builtin == access.TOOL for offer in registry.offers.values())
        # The tools to which `request_access` opens hosts.
        self.get_hosts = [
            n for n, f in facts.items() if can_open and (f.runs_code or f.checks_hosts)
        ]

    @cached_property
    def policy_id(self) -> str:
        """Executors with other policies may share the store."""
        return digest(ascii(str(self._policy.path)))

    @cached_property
    def version(self) -> str:
        tools = [offer.digest for offer in self._registry.offers.values()]
        return digest(canonical([self._policy.digest, tools]))

    def opened_hosts(self, run_id: str) -> tuple[Destination, ...]:
        return access.opened(self._allowances, run_id)

    def allowance(self, state: Judged) -> Record | None:
        """An allowance covers no call that has a request of its own, which may be rejected."""
        if not scopes.is_allowable(state, self._policy.tools[state.call.tool]):
            return None
        records = self._allowances.of_tool(state.run.id, state.offer.digest)
        if not records or self._same(state):
            return None
        offered, this_call = self._scopes(state), self._fingerprint(state)
        # Nothing that the run has read since can have shaped the very call that was approved.
        ruled = set(self._recorder.scrubbed(state.decision.grounds)) - {
            READ_UNTRUSTED,
            READ_PRIVATE,
        }
        for record in records:
            is_repeat = record.body["call"] == this_call and ruled <= set(record.body["why"])
            if is_repeat or covers(record.body["only"], record.body, offered):
                return record
        return None

    def request(self, state: Judged, over_budget: str = "") -> Waiting:
        """Store a request, or join the one for the same call."""
        if same := self._same(state):
            self._recorder.join(state, same.call_id)
        else:
            self._add(state, over_budget)
        call_id = same.call_id if same else state.id
        return Waiting(call_id, state.run, state.scope, False, state.ask, state.ask_for_rest)

    def request_ahead(self, state: Judged, behind: Sequence[str]) -> bool:
        """Store the request of a call whose turn has not come, if it is sure to need one."""
        if state.decision.verdict is not Verdict.ASK or self._same(state) or self.allowance(state):
            return False
        if file := self._file(state):  # its diff must wait for an earlier change of that file
            earlier = (each.file for each in self._approvals.stored(behind))
            if any(each and each.resolved() == file.resolved() for each in earlier):
                return False
        state.offer.check_ready(state.run.id, state.scope)
        self._add(state, behind=behind)
        return True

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

    def holds(self, stored: StoredRequest) -> bool:
        """Whether the tool is still the one that the request is about."""
        if (offer := self._registry.offers.get(stored.request.tool)) is None:
            return False
        if stored.content.definition == offer.digest:
            return True
        if stored.content.terms is None:  # a request of format 1 has only its reach to go by
            return stored.content.reach == self._recorder.scrubbed(offer.reach())
        return terms.within(self._recorder.scrubbed(terms.terms_of(offer)), stored.content.terms)

    def confirm(self, state: Judged, stored: StoredRequest) -> Call | Waiting:
        """The call, if its approvals hold and are enough. Its worker checks the file once more."""
        valid = [each for each in stored.approvals if not self._allowances.has_lapsed(each)]
        if not valid:
            raise Void(_LAPSED)
        file = self._file(state)
        if file and self._is_other_file(state, stored, file):
            if not stored.content.behind:
                raise Void(_FILE_CHANGED)
            return self._ask_again(state, stored, [])  # an earlier call of its reply changed it
        if people.unmet(state.decision.quorums, valid):
            return self._ask_again(state, stored, people.counting(state.decision.quorums, valid))
        return replace(state.call, file_state=file.state or None) if file else state.call

    def send_back(self, state: Received, refusal: Refusal) -> Waiting | None:
        """Return a faulty edit to its approver. None if the refusal is to end the call."""
        stored = state.approval
        if stored is None or stored.row.edited is None or isinstance(refusal, Void):
            return None
        request, last = stored.request, stored.request.returned
        is_stuck = (
            last and last.arguments == request.arguments
        ) or request.revision > MOST_REVISIONS
        if is_stuck and state.ask and self._approver is not None:
            return None
        denied = isinstance(state, Judged) and state.decision.verdict is Verdict.DENY
        why = state.decision.why if isinstance(state, Judged) and denied else ()
        error = edit_refused(stored, request.arguments, refusal, why)
        text = self._recorder.scrub(str(error))
        returned = {"error": text, "arguments": request.arguments, "field": error.field}
        body = {"error": self._recorder.redaction(state).text(text)}
        return self._reopen(state, stored.reopened(None, returned=returned), "return", body)

    def shown_for_edit(self, state: Judged, stored: StoredRequest) -> JsonObject:
        shown = self._shown(state)
        if state.decision.verdict is Verdict.ALLOW:
            del shown["why"]
        # On the same file, the edit stays bound to the state that the approver was first shown.
        if (
            (file := self._file(state))
            and stored.file
            and file.resolved() == stored.file.resolved()
        ):
            shown["file"] = stored.file
        return shown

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

    def _add(self, state: Judged, over_budget: str = "", behind: Sequence[str] = ()) -> None:
        recorder, offer, decision = self._recorder, state.offer, state.decision
        if over_budget:
            why = (
                (*decision.why, over_budget) if decision.verdict is Verdict.ASK else (over_budget,)
            )
            state = replace(state, decision=replace(decision, verdict=Verdict.ASK, why=why))
        allowable = not over_budget and scopes.is_allowable(state, self._policy.tools[offer.name])
        shown = self._shown(state) | {
            "reach": recorder.scrubbed(self._reach(state)),
            "definition": offer.digest,
            "terms": recorder.scrubbed(terms.terms_of(offer)),
            "policy": self.policy_id,
            "version": self.version,
            "sensitive": recorder.sensitive(state),
            "allowable": allowable,
            "scopes": self._scopes(state) if allowable else {},
            "behind": behind,
        }
        expires = now() + int(self._policy.approval_expiry * 1e6)
        row, details = binding.pack(state.call, expires, self._fingerprint(state), shown)
        entry = recorder.decision(state, Status.PENDING, details)
        charges = (uncapped(state) if over_budget else state).decision.charges
        requests.add(self._store, entry, state.after, charges, row, recorder.not_stopped(state))
        self._announce(state)

    def _reach(self, state: Judged) -> list[str]:
        if state.offer.builtin == access.TOOL:
            host, tools = state.call.arguments["host"], ", ".join(self.get_hosts) or "no tool"
            return [f"opens {host} to {tools}, which can then send it anything that they can read"]
        hosts = self.opened_hosts(state.run.id) if state.offer.name in self.get_hosts else ()
        return [
            *(f"connects to {host}, opened for this run" for host in hosts),
            *state.offer.reach(),
        ]

    def _announce(self, state: Received) -> None:
        if self._webhook is not None:
            for stored in self._approvals.stored([state.id]):
                why = map(self._recorder.redaction(state).text, stored.request.why)
                self._webhook.get().announce(replace(stored.request, why=tuple(why)))

    def _fingerprint(self, state: Judged) -> str:
        """Keyed, so that a reader of the store cannot try out guesses at a sensitive value."""
        return self._store.keyed_hash(canonical([state.call.tool, state.call.arguments]))

    def _same(self, state: Judged) -> requests.RequestRow | None:
        row = requests.for_same_call(self._store, state.run.id, self._fingerprint(state))
        for stored in self._approvals.stored([row.call_id] if row else []):
            if stored.row.status != Status.REJECTED and not self.holds(stored):
                requests.end(self._store, stored.record, CHANGED)
                return None
        return row

    def _file(self, state: Judged) -> SeenFile | None:
        return self._preview(state).file

    def _preview(self, state: Judged) -> Preview:
        grants = state.offer.grants_in(state.run.id)
        file, diff = preview_of(state.offer.builtin, state.call, grants)
        return Preview(file, diff and self._recorder.scrub(diff))

    def _shown(self, state: Judged) -> JsonObject:
        """What depends on the arguments."""
        return {
            **self._preview(state)._asdict(),
            "why": self._recorder.scrubbed(state.decision.why),
            "quorums": self._recorder.scrubbed(list(map(astuple, state.decision.quorums))),
        }

    def _scopes(self, state: Judged) -> dict[str, JsonObject]:
        tool, recorder = self._policy.tools[state.call.tool], self._recorder
        offered = recorder.scrubbed(scopes.scopes(state, tool, state.offer.grants_in(state.run.id)))
        # An allowance goes in the log, which must not learn a sensitive value from it.
        hidden = recorder.redaction(state).text
        return {key: scope for key, scope in offered.items() if hidden(key) == key}

    def _is_other_file(self, state: Judged, stored: StoredRequest, file: SeenFile) -> bool:
        if stored.file is None:  # a request of format 1 has only its diff to go by
            return stored.request.diff not in (None, self._preview(state).diff)
        is_unseen = stored.row.edited is not None and "file" not in stored.content.edit
        if is_unseen and file.resolved() != stored.file.resolved():
            return False  # the approver chose another file, with no diff to see
        return file.state != stored.file.state

    def _ask_again(self, state: Judged, stored: StoredRequest, kept: list[JsonObject]) -> Waiting:
        shown, edited = self._shown(state), stored.row.edited
        changes = {"edit": shown} if edited else shown
        if state.decision.quorums:
            changes |= {"scopes": {}}
        body = self._recorder.decision(state, Status.PENDING, {}).body
        reopened = stored.reopened(edited, approvals=kept, **changes)
        # The callback has had its say, unless there is something new to show it.
        return self._reopen(replace(state, ask=state.ask and not kept), reopened, "decision", body)

    def _reopen(
        self, state: Received, stored: StoredRequest, kind: str, body: JsonObject
    ) -> Waiting:
        stored.save(self._store, kind, body)
        self._announce(state)
        ask = state.ask and stored.request.revision <= 2 * MOST_REVISIONS
        return Waiting(state.id, state.run, state.scope, ask=ask)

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
        if state.alone and not all(map(self._has_ended, approval.content.behind)):
            return standing(last)
        sent = ToolCall(last.tool, approval.request.arguments)
        return Received(
            last.call_id, state.run, sent, state.scope, last.seq, approval=approval, ask=state.ask
        )

    def _has_ended(self, call_id: str) -> bool:
        last = calls.standing(self._store.read, call_id)
        return last is not None and last.status in ENDED

    def _wait_for_end(self, state: Waiting, last: Record) -> Record:
        offer = self._registry.offers.get(last.tool)
        for _ in pauses((offer.grants.limits.timeout if offer else 0) + GRACE):
            calls.settle(self._store)
            last = self._latest(state)
            if last.status != RUNNING or state.scope.cancelled:
                break
        return last


def uncapped(state: Judged) -> Judged:
    """With a person's yes, a budget that asks counts the call but does not refuse it."""
    charges = (replace(c, maximum=math.inf) if c.asks else c for c in state.decision.charges)
    return replace(state, decision=replace(state.decision, charges=tuple(charges)))


def edit_refused(
    stored: StoredRequest, arguments: JsonObject, refusal: Refusal, why: Sequence[str]
) -> EditRefused:
    """Points at the changed argument that the message names, or else at the first."""
    before, text = stored.content.arguments, " ".join([str(refusal), *why])
    changed = [name for name in {**arguments, **before} if arguments.get(name) != before.get(name)]
    named = [name for name in changed if re.search(rf"\b{re.escape(name)}\b", text)]
    return EditRefused(f"The edited call cannot run. {text}", next(iter(named + changed), None))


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
