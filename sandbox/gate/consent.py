"""Step 4 of the gate: a call that the policy asks about needs a person's approval."""

import inspect
import json
import logging
import os
from collections.abc import Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from sandbox.approvals import Answer, ApprovalRequest, Approvals, Approver, binding
from sandbox.approvals.preview import preview, seen_file
from sandbox.approvals.terminal import ask_in_terminal
from sandbox.approvals.webhook import Webhook
from sandbox.errors import ApprovalError, Refusal
from sandbox.gate.attempt import Attempt
from sandbox.gate.recorder import Recorder
from sandbox.models import Call, Decision, JsonObject, ToolCall
from sandbox.scope import Scope
from sandbox.store import Store, budgets, calls
from sandbox.store.database import Sql
from sandbox.store.records import as_datetime, canonical, digest, now

if TYPE_CHECKING:
    from sandbox.policy import Policy
    from sandbox.registry import Offer, Registry

_CHANGED = "The tool has changed since this call was approved, so it did not run. Ask again."
_LAPSED = "Its approver may no longer approve calls, so this call did not run. Ask again."
_FILE_CHANGED = (
    "The file changed after the approver was shown it, so this call did not run. Read the file"
    " again, and then ask again."
)

log = logging.getLogger("sandbox.approvals")


class Consent:
    def __init__(
        self,
        store: Store,
        policy: "Policy",
        registry: "Registry",
        recorder: Recorder,
        approver: Approver | None,
    ) -> None:
        self.approvals = Approvals(store, scrub=recorder.scrub)
        self.approver = approver
        self._store = store
        self._policy = policy
        self._recorder = recorder
        self._secret = _webhook_secret(policy, registry.secrets.variables)
        self._webhooks: dict[int, Webhook] = {}  # by process: a fork keeps no threads

    def is_given(self, attempt: Attempt, call: Call, offer: "Offer", decision: Decision) -> bool:
        if attempt.approval is not None:
            if self.approvals.has_lapsed(attempt.approval.record):
                raise Refusal(_LAPSED)
            return True
        if not (decision.always_ask or _same(self._store.database.read, call, offer)):
            covering = self.approvals.covering
            attempt.allowance = covering(call.run_id, call.tool, offer.digest, decision.why)
        return attempt.allowance is not None

    def request(self, attempt: Attempt, call: Call, offer: "Offer", decision: Decision) -> str:
        """Store a request, or join the one for the same call. Gives the request's id."""
        expires = now() + int(self._policy.approval_expiry * 1e6)
        private = binding.pack(call, expires, self._shown(attempt, call, offer, decision))
        with self._store.write(durable=True) as writer:
            if attempt.after is not None:
                calls.expect(writer.sql, call.id, attempt.after)
            for row in _same(writer.sql, call, offer):
                self._recorder.join(writer, attempt, row.call_id)
                return row.call_id
            budgets.check(writer.sql, call.run_id, decision.charges)  # or asking is in vain
            details = {
                "binding": binding.binding(private),
                "expires": as_datetime(expires).isoformat(),
            }
            record = self._recorder.request(writer, attempt, details)
            row = calls.add_request(writer.sql, record, expires, _fingerprint(call, offer), private)
        if (hook := self._policy.webhook) is not None:
            webhook = self._webhooks.setdefault(os.getpid(), Webhook(hook.url, self._secret))
            webhook.announce(binding.unpack(self._store, row).request)
        return call.id

    def ask(self, call_id: str, scope: Scope) -> None:
        """Put a stored request to the approver, and store the answer."""
        # The request may expire, or be answered elsewhere, at any moment. Then that counts.
        with suppress(ApprovalError, CancelledError):
            request = self.approvals.get(call_id)
            if request.status != "pending":
                return
            with scope.interruptible():
                answer = self._answer(request, scope)
            try:
                self.approvals.answer(call_id, answer)
            except ApprovalError as error:
                log.warning("The answer to %s does not count: %s", call_id, error)
                self.approvals.reject(call_id, "The answer could not be used.", by=answer.by)

    def approved(self, attempt: Attempt, row: calls.RequestRow) -> Attempt:
        """The call as it was approved, to go through the whole gate once more."""
        stored = binding.unpack(self._store, row)
        request, note = stored.request, ""
        arguments = request.arguments
        attempt = Attempt(request.id, attempt.run, ToolCall(request.tool, arguments), attempt.scope)
        attempt.after, attempt.approval = row.seq, stored
        if row.edited is not None:
            shown = self._recorder.redaction(attempt).arguments(arguments)
            note = (
                f"The approver changed the arguments to {json.dumps(shown, ensure_ascii=False)}\n"
            )
        attempt.note = self._recorder.scrub(note)
        return attempt

    def file_state(self, attempt: Attempt, offer: "Offer", arguments: JsonObject) -> str | None:
        """Refuses an approved call whose file has changed. Its worker checks once more."""
        stored = attempt.approval
        if stored is None or not (file := seen_file(offer.builtin, arguments, offer.grants)):
            return None
        if stored.file is None:  # a request of format 1 has only its diff to go by
            diff = self._recorder.scrubbed(preview(offer.builtin, arguments, offer.grants))
            changed = stored.request.diff not in (None, diff)
        elif stored.row.edited is not None and file.resolved() != stored.file.resolved():
            return None  # the approver chose another file
        else:
            changed = file.state != stored.file.state
        if changed:
            raise Refusal(_FILE_CHANGED)
        return file.state or None

    def close(self) -> None:
        if webhook := self._webhooks.pop(os.getpid(), None):
            webhook.close()

    def _shown(
        self, attempt: Attempt, call: Call, offer: "Offer", decision: Decision
    ) -> dict[str, object]:
        why = self._recorder.scrubbed(decision.why)
        # An allowance's reasons go in the log, and must stand there exactly.
        exact = self._recorder.redaction(attempt).value(why) == list(decision.why)
        return {
            "file": seen_file(offer.builtin, call.arguments, offer.grants),
            "why": why,
            "reach": self._recorder.scrubbed(offer.reach()),
            "diff": self._recorder.scrubbed(preview(offer.builtin, call.arguments, offer.grants)),
            "definition": offer.digest,
            "sensitive": self._recorder.sensitive(attempt),
            "allowable": exact and not decision.always_ask,
        }

    def _answer(self, request: ApprovalRequest, scope: Scope) -> Answer:
        if self.approver is None or scope.cancelled:
            return Answer.later()
        name = getattr(self.approver, "__name__", type(self.approver).__name__)
        by = None if self.approver is ask_in_terminal else f"callback {name}"
        try:
            given: object = self.approver(request)
            if inspect.isawaitable(given):
                given = scope.wait_for(given)
        except Exception:
            if scope.cancelled:
                return Answer.later()
            log.exception("The approver failed on %s, which is rejected.", request.id)
            given = Answer.reject("The approver failed.")
        if isinstance(given, Answer):
            return replace(given, by=given.by or by)
        return Answer.approve(by=by) if given is True else Answer.reject(by=by)


def check_unchanged(attempt: Attempt, offer: "Offer") -> None:
    if attempt.approval is not None and attempt.approval.request.definition != offer.digest:
        raise Refusal(_CHANGED)


def _fingerprint(call: Call, offer: "Offer") -> str:
    return digest(canonical([call.tool, offer.digest, call.arguments]))


def _same(sql: Sql, call: Call, offer: "Offer") -> list[calls.RequestRow]:
    condition = "run_id = ? AND fingerprint = ? AND expires > ?"
    return calls.requests(sql, condition, call.run_id, _fingerprint(call, offer), now())


def _webhook_secret(policy: "Policy", variables: Mapping[str, str]) -> str:
    if policy.webhook is None:
        return ""
    name = policy.webhook.secret
    secret = variables.get(name)
    try:
        if not secret:
            raise ValueError("it is not set")
        Webhook(policy.webhook.url, secret)
    except ValueError as error:
        problem = f"The webhook's secret {name} cannot be used: {error}. Set it, or put it in .env."
        raise policy.error(("approvals", "webhook", "secret"), problem) from None
    return secret
