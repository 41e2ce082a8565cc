"""The six steps of a call: parse, validate, decide, approve, run and record."""

import logging
from collections.abc import Generator, Iterator
from dataclasses import replace

from sandbox.approvals import Approver
from sandbox.errors import InvalidArguments, Refusal, RunError, StoreError
from sandbox.gate.consent import Consent
from sandbox.gate.recorder import Recorder, new_id
from sandbox.gate.states import Judged, Parsed, Received, Waiting
from sandbox.models import Call, JsonObject, Outcome, Result, Status, Verdict
from sandbox.registry import Offer, Registry
from sandbox.store import Store, calls
from sandbox.store.records import HELD
from sandbox.text import did_you_mean
from sandbox.tools.arguments import parse

_BROKEN = "This call failed inside the sandbox, through no fault of its own. Tell the user."
_CANCELLED = "This call did not run, because it was cancelled."
_CHANGED = "The tool has changed since this call was approved, so it did not run. Ask again."
_OTHER_CALL = "This call did not run: its key has been used for a different call."
_OUT_OF_REACH = (
    "The log cannot be reached, so this call was not started now, and any earlier result of it"
    " cannot be read. Tell the user."
)
_INTERRUPTED = Outcome(Status.ERROR, content="The call was interrupted while it ran.")

log = logging.getLogger("sandbox.gate")


class Pipeline:
    """Belongs to one registry, so a call sees one policy and one set of tools from end to end."""

    def __init__(self, store: Store, registry: Registry, approver: Approver | None) -> None:
        self._store = store
        self.registry = registry
        self.recorder = Recorder(store, registry)
        self.consent = Consent(store, registry, self.recorder, approver)

    def _steps(self, state: Received) -> Generator[None, None, Result | Waiting]:
        """An approved call comes this way again, so that the present policy has its say."""
        run, scope = state.run, state.scope
        if state.refused:
            return self.recorder.end(state, *state.refused)
        if state.held:
            return self.recorder.hold(state)
        try:
            offer = self._offer(state)
            # 1. Parse.
            state = Parsed(**vars(state), parsed=parse(state.sent.arguments))
            # 2. Validate.
            call = Call(state.id, run.id, offer.name, self._validate(offer, state.parsed))
            # 3. Decide.
            decision = self.registry.judge.decide(call, run.context, run.memory)
            state = Judged(**vars(state), call=call, offer=offer, decision=decision)
            if decision.verdict is Verdict.DENY:
                raise Refusal(decision.reason)
            offer.check_ready(run.id, scope)
            # 4. Approve.
            allowance = None
            if state.approval is not None:
                call = self.consent.confirm(state, state.approval)
            elif decision.verdict is Verdict.ASK:
                allowance = self.consent.allowance(state)
                if allowance is None:
                    return self.consent.request(state)
            started = self.recorder.start(state, allowance)
        except Refusal as refusal:
            status = Status.INVALID if isinstance(refusal, InvalidArguments) else Status.DENIED
            return self.recorder.end(state, status, str(refusal))
        except (StoreError, calls.Overtaken):
            raise
        except Exception:  # doubt means no, and the log says so
            log.exception("%s failed in the gate.", state.id)
            return self.recorder.end(state, Status.ERROR, _BROKEN)

        outcome = _INTERRUPTED
        try:
            yield  # The decision is on record. A batch may do the rest in another thread.
            # 5. Run.
            outcome = offer.run(call, run.context, scope)
        finally:
            # 6. Record.
            result = self.recorder.finish(state, started, outcome)
        return result

    def take(self, first: Received | Waiting) -> Iterator[Result | None]:
        """Take a call as far as it can go now. Yields None if it starts, and then its result."""
        state: Received | Waiting | Result = first
        try:
            if first.scope.cancelled:
                state = self._error(first, _CANCELLED)
            while not isinstance(state, Result):
                if isinstance(state, Waiting):
                    state = self.consent.follow(state)
                    continue
                try:
                    state = yield from self._steps(state)
                except calls.Overtaken:
                    state = self._look_up(state)
        except RunError:
            raise
        except Exception as error:
            state = self._failed(first, error)
        log.info("%s %s: %s", state.id, state.tool, state.status)
        yield state

    def _failed(self, state: Received | Waiting, error: Exception) -> Result:
        if not isinstance(error, StoreError):
            log.error("%s failed in the gate.", state.id, exc_info=error)
            return self._error(state, _BROKEN)
        log.error("%s is stopped: %s", state.id, error)
        state.scope.cancel()  # the call may be pending, so none of its batch may overtake it
        is_new = isinstance(state, Received) and state.after is None
        return self._error(state, calls.NOT_STARTED if is_new else _OUT_OF_REACH)

    def _look_up(self, state: Received) -> Received | Waiting | Result:
        """The log was not as the steps assumed: the call is a repeat, or lost a race."""
        if state.approval is not None:
            return Waiting(state.id, state.run, state.scope)
        if not (records := calls.history(self._store.read, state.id)):
            return state
        if not self.recorder.is_repeat(state, records[0]):
            stranger = replace(state, id=new_id(), after=None)
            return self.recorder.end(stranger, Status.INVALID, _OTHER_CALL)
        if (last := records[-1]).status == HELD:
            return replace(state, after=last.seq)
        call_id = last.body["request"] if last.kind == "join" else state.id
        return Waiting(call_id, state.run, state.scope, state.held, ask=not state.held)

    def _offer(self, state: Received) -> Offer:
        name = state.sent.name
        if offer := self.registry.offers.get(name):
            if state.approval is not None and state.approval.request.definition != offer.digest:
                raise Refusal(_CHANGED)
            return offer
        hint = did_you_mean(name, self.registry.offers) or " Use one of the tools on offer."
        raise Refusal(f"There is no tool {self.recorder.scrub(name)[:100]!r}.{hint}")

    def _validate(self, offer: Offer, parsed: JsonObject) -> JsonObject:
        secret_in = self.registry.secrets.named_in
        # Before, as a schema's complaint may quote part of a value; and after, for the defaults.
        if name := secret_in(parsed) or secret_in(arguments := offer.validate(parsed)):
            raise Refusal(f"The arguments hold the secret {name}. Leave it out.")
        return arguments

    def _error(self, state: Received | Waiting, content: str) -> Result:
        tool = self.recorder.tool_name(state) if isinstance(state, Received) else ""
        return Result(state.id, Status.ERROR, None, content, tool)
