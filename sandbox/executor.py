"""The gate: the one path from what a model asks for to anything that happens."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from sandbox.approvals import Approver
from sandbox.errors import InvalidArguments, Refusal, RunError
from sandbox.gate.attempt import Admitted, Attempt
from sandbox.gate.batch import Batches
from sandbox.gate.consent import Consent, check_unchanged
from sandbox.gate.recorder import Recorder
from sandbox.gate.threads import Threads
from sandbox.gate.turns import Turns
from sandbox.models import Call, Json, JsonObject, Outcome, Result, Status, Verdict
from sandbox.policy import load_policy
from sandbox.registry import Offer, Registry
from sandbox.run import Run, Services
from sandbox.store import calls, open_store, runs
from sandbox.text import did_you_mean
from sandbox.tools.arguments import parse

if TYPE_CHECKING:
    from sandbox.tools.tool import Tool

_INTERRUPTED = Outcome(Status.ERROR, content="The call was interrupted while it ran.")


class Executor:
    """Thread-safe, and usable on both sides of a fork."""

    def _admit(self, attempt: Attempt) -> Admitted | Result | str:
        """Gives a call to run, a refusal, or the id of the request that the call waits on."""
        run = attempt.run
        try:
            offer = self._offer(attempt.sent.name)
            check_unchanged(attempt, offer)
            # 1. Parse.
            if attempt.parsed is None:
                attempt.parsed = parse(attempt.sent.arguments)
            # 2. Validate.
            attempt.arguments = self._validate(offer, attempt.parsed)
            file_state = self._consent.file_state(attempt, offer, attempt.arguments)
            call = Call(attempt.id, run.id, offer.name, attempt.arguments, file_state)
            # 3. Decide. An approved call comes this way again, so the present policy has its say.
            attempt.decision = decision = self.registry.judge.decide(call, run.context, run.memory)
            if decision.verdict is Verdict.DENY:
                raise Refusal(decision.reason)
            # 4. Approve.
            asks = decision.verdict is not Verdict.ALLOW
            if asks and not self._consent.is_given(attempt, call, offer, decision):
                return self._consent.request(attempt, call, offer, decision)
            return self._recorder.start(attempt, call, offer, decision)
        except Refusal as refusal:
            return self._recorder.refuse(attempt, refusal)

    def _run(self, admitted: Admitted) -> Result:
        attempt, outcome = admitted.attempt, _INTERRUPTED
        try:
            # 5. Run. The decision is already on record.
            outcome = admitted.offer.run(admitted.call, attempt.run.context, attempt.scope)
        finally:
            # 6. Record.
            result = self._recorder.finish(admitted, outcome)
        return result

    def __init__(
        self,
        policy: str | os.PathLike[str],
        tools: Iterable["Tool[..., Any]"] = (),
        approver: Approver | None = None,
        store: str | os.PathLike[str] | None = None,
        *,
        isolation: str | None = None,
    ) -> None:
        if approver is not None and not callable(approver):
            raise TypeError("approver must be a function from an ApprovalRequest to an Answer.")
        self.policy = load_policy(policy)
        with ExitStack() as opened:
            self.store = opened.enter_context(open_store(store))
            self.store.prepare_to_write()
            calls.settle(self.store)
            protected = self.store.protected
            self.registry = Registry(
                self.policy, tuple(tools), protected=protected, isolation=isolation
            )
            opened.callback(self.registry.close)
            self._recorder = recorder = Recorder(self.store, self.policy, self.registry)
            self._consent = Consent(self.store, self.policy, self.registry, recorder, approver)
            opened.callback(self._consent.close)
            self.approvals = self._consent.approvals
            turns = Turns(self.store, self.registry, recorder, self._consent, self._admit)
            batches = Batches(turns, recorder, self.registry.judge.keeps_order, self._run)
            self._services = Services(self.store, self.registry.judge, recorder, batches, Threads())
            opened.callback(self._services.threads.close)
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End all workers, and sign the log."""
        self._opened.close()

    def schemas(self) -> list[JsonObject]:
        """The tools that the policy offers, for a chat completion's `tools`."""
        return self.registry.schemas()

    def start(self, prompt: str = "", context: Mapping[str, Json] | None = None) -> Run:
        """Begin a conversation. `context` is what the application knows, such as the user."""
        if not isinstance(prompt, str):
            raise TypeError(f"The prompt must be text, not {type(prompt).__name__}.")
        known = _checked(context)
        body = {
            "context": self._recorder.scrubbed(known),
            "policy": self.policy.digest,
            "policy_path": str(self.policy.path),
        }
        run_id = runs.begin(self.store, body, self._recorder.scrub(prompt))
        return Run(self._services, run_id, known)

    def resume(self, run_id: str, context: Mapping[str, Json] | None = None) -> Run:
        """Carry on with a run, from any process. A `context`, if given, must be the run's own."""
        stored = runs.opening(self.store.database.read, run_id).body["context"]
        known = stored if context is None else _checked(context)
        if runs.pairs(self._recorder.scrubbed(known)) != runs.pairs(stored):
            raise RunError(f"The run {run_id} was started with a different context.")
        calls.settle(self.store)
        return Run(self._services, run_id, known)

    def _offer(self, name: str) -> Offer:
        if offer := self.registry.offers.get(name):
            return offer
        hint = did_you_mean(name, self.registry.offers) or " Use one of the tools on offer."
        raise Refusal(f"There is no tool {self._recorder.scrub(name)[:100]!r}.{hint}")

    def _validate(self, offer: Offer, parsed: JsonObject) -> JsonObject:
        secret_in = self.registry.secrets.named_in
        # Before, as a schema's complaint may quote part of a value; and after, for the defaults.
        if name := secret_in(parsed) or secret_in(arguments := offer.validate(parsed)):
            raise Refusal(f"The arguments hold the secret {name}. Leave it out.")
        return arguments


def _checked(context: Mapping[str, Json] | None) -> JsonObject:
    try:
        return parse(context)
    except InvalidArguments as error:
        raise RunError(f"A run's context must be a JSON object. {error}") from None
