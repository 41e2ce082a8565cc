"""The six steps of a call: parse, validate, decide, approve, run and record."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial

from sandbox.approvals import Approver, Stops
from sandbox.errors import InvalidArguments, OverBudget, Refusal, RunError, StoreError
from sandbox.forks import PerProcess
from sandbox.gate import access
from sandbox.gate.consent import CHANGED, Consent, Void, uncapped
from sandbox.gate.recorder import Recorder, new_id
from sandbox.gate.states import Judged, Parsed, Received, Waiting
from sandbox.gate.waiting import Follower
from sandbox.gate.watcher import Watcher
from sandbox.models import Call, Outcome, Result, Status, Verdict
from sandbox.registry import Offer, Registry
from sandbox.store import Store, calls, runs, stops
from sandbox.store.records import HELD, Record
from sandbox.text import did_you_mean
from sandbox.tools.arguments import parse
from sandbox.tools.builtin.catalog import facts_of

_BROKEN = "This call failed inside the sandbox, through no fault of its own. Tell the user."
_CANCELLED = "This call did not run, because it was cancelled."
_OTHER_CALL = "This call did not run: its key has been used for a different call."
_FORGOTTEN = (
    "This call was not started now: its key has been used, and the log no longer holds that call."
    " It may have run then. Check that before you repeat it."
)
_OUT_OF_REACH = (
    "The log cannot be reached, so this call was not started now, and any earlier result of it"
    " cannot be read. Tell the user."
)
_STOPPED = "This call did not run: an operator has stopped such calls. Do not retry. Tell the user."
_INTERRUPTED = Outcome(Status.ERROR, content="The call was interrupted while it ran.")

log = logging.getLogger("sandbox.gate")


class Pipeline:
    """Belongs to one registry, so a call sees one policy and one set of tools from end to end."""

    def __init__(
        self,
        store: Store,
        registry: Registry,
        approver: Approver | None,
        watcher: PerProcess[Watcher],
    ) -> None:
        self._store = store
        self._watcher = watcher
        self.registry = registry
        self.recorder = Recorder(store, registry)
        self.consent = Consent(store, registry, self.recorder)
        self._follower = Follower(store, registry, self.recorder, approver)
        self._with_hosts = access.tools_with_hosts(registry)
        self.successor: Pipeline | None = None  # after a reload
        self._lasting = {name for name in registry.offers if _may_outlive_calls(registry, name)}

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
            call = self._validate(state, offer)
            # 3. Decide.
            state = self._decide(state, offer, call)
            if state.decision.verdict is Verdict.DENY:
                raise Refusal(state.decision.reason)
            self._prepare(state)
            # 4. Approve, and record the decision.
            if isinstance(admitted := self._admit(state), Waiting):
                return admitted
        except Refusal as refusal:
            status = Status.INVALID if isinstance(refusal, InvalidArguments) else Status.DENIED
            waiting = self.consent.send_back(state, refusal)
            return waiting or self.recorder.end(state, status, str(refusal))
        except StoreError, calls.Overtaken, stops.MayBeStopped:
            raise
        except Exception:  # doubt means no, and the log says so
            log.exception("%s failed in the gate.", state.id)
            return self.recorder.end(state, Status.ERROR, _BROKEN)

        (call, started), outcome = admitted, _INTERRUPTED
        try:
            yield  # The decision is on record. A batch may do the rest in another thread.
            # 5. Run.
            if offer.name in self._lasting:
                self._watcher.get().keep_watching(state)
            outcome = offer.run(call, run.context, scope)
        finally:
            # 6. Record.
            result = self.recorder.finish(state, started, outcome)
        return result

    def take(self, first: Received | Waiting) -> Iterator[Result | None]:
        """Take a call as far as it can go now. Yields None if it starts, and then its result."""
        state: Received | Waiting | Result = first
        under_way = self._watcher.get().calls
        try:
            if first.scope.cancelled:
                state = self._error(first, _CANCELLED)
            while not isinstance(state, Result):
                if isinstance(state, Waiting):
                    state = self._follower.follow(state)
                    continue
                # In this order, so that a reload either sees the call or is seen by it.
                under_way[id(first)] = self, (received := state)
                if self.successor is not None:
                    break
                try:
                    state = yield from self._steps(received)
                except calls.Overtaken:
                    state = self._look_up(received)
                except stops.MayBeStopped:
                    state = self._look_for_stop(received)
                del under_way[id(first)]
        except RunError:
            raise
        except Exception as error:
            state = self._failed(first, error)
        finally:
            under_way.pop(id(first), None)
        if isinstance(state, Result):
            log.info("%s %s: %s", state.id, state.tool, state.status)
            yield state
        elif self.successor is not None:
            yield from self.successor.take(state)

    def judged(self, state: Received) -> Judged:
        """Steps 1 to 3 alone, with nothing recorded. Raises Refusal."""
        offer = self._offer(state)
        state = Parsed(**vars(state), parsed=parse(state.sent.arguments))
        return self._decide(state, offer, self._validate(state, offer))

    def request_ahead(self, state: Received, behind: Sequence[str]) -> bool:
        """Ask about a call before its turn. In any doubt, it is left for its turn."""
        try:
            judged = self.judged(replace(state, scope=state.scope.part()))
            if state.refused or judged.decision.verdict is not Verdict.ASK:
                return False
            self._prepare(judged)
            return self.consent.request_ahead(judged, behind)
        except Exception as error:
            log.debug("%s is left for its turn: %s", state.id, type(error).__name__)
            return False

    def close(self) -> None:
        self.consent.close()
        self.registry.close()

    def _offer(self, state: Received) -> Offer:
        if state.approval is not None and not self.consent.describer.still_fits(state.approval):
            raise Void(CHANGED)
        if offer := self.registry.offers.get(name := state.sent.name):
            return offer
        hint = did_you_mean(name, self.registry.offers) or " Use one of the tools on offer."
        raise Refusal(f"There is no tool {self.recorder.scrub(name)[:100]!r}.{hint}")

    def _validate(self, state: Parsed, offer: Offer) -> Call:
        secret_in = self.registry.secrets.named_in
        # Before, as a schema's complaint may quote part of a value; and after, for the defaults.
        if name := secret_in(state.parsed) or secret_in(arguments := offer.validate(state.parsed)):
            raise Refusal(f"The arguments hold the secret {name}. Leave it out.")
        if offer.builtin == access.TOOL:
            access.wanted(arguments["host"])
        workdir = offer.in_copy(state.run.id).workdir if offer.in_copy else None
        return Call(state.id, state.run.id, offer.name, arguments, workdir=workdir)

    def _decide(self, state: Parsed, offer: Offer, call: Call) -> Judged:
        run, judge = state.run, self.registry.judge
        if (memory := run.memory) is None or memory[0] is not judge:
            events = partial(runs.events, self._store.read, run.id)
            memory = run.memory = judge, judge.memory(run.context, events)
        decision = judge.decide(call, run.context, memory[1])
        return Judged(**vars(state), call=call, offer=offer, decision=decision)

    def _prepare(self, state: Judged) -> None:
        """Give the call what belongs to its run. Raises Refusal if the tool could not run."""
        run, scope, offer = state.run, state.scope, state.offer
        scope.secrets = run.secrets
        if offer.builtin:
            scope.record_late = partial(self.recorder.late_connections, run, state.call)
        if offer.name in self._with_hosts:
            scope.opened_hosts = access.opened(self.consent.allowances, run.id)
        offer.check_ready(run.id, scope)

    def _admit(self, state: Judged) -> tuple[Call, Record] | Waiting:
        """The call with the record of its start, or else the request that it waits for."""
        approval, consent = state.approval, self.consent
        try:
            if approval is not None:
                if isinstance(call := consent.confirm(state, approval), Waiting):
                    return call
                state = uncapped(state, approval.over_budget)
                return call, self.recorder.start(state, None)
            asks = state.decision.verdict is Verdict.ASK
            allowance = consent.allowance(state) if asks else None
            if asks and allowance is None:
                return consent.request(state)
            return state.call, self.recorder.start(state, allowance)
        except OverBudget as spent:
            return consent.ask_past_budget(state, spent)

    def _look_up(self, state: Received) -> Received | Waiting | Result:
        """The log was not as the steps assumed: the call is a repeat, or lost a race."""
        if state.approval is not None:
            return Waiting(state.id, state.run, state.scope)
        if not (records := calls.history(self._store.read, state.id)):
            return state
        if not self.recorder.is_repeat(state, records[0]):
            stranger = replace(state, id=new_id(), after=None)
            told = _FORGOTTEN if records[0].erased else _OTHER_CALL
            return self.recorder.end(stranger, Status.INVALID, told)
        if (last := records[-1]).status == HELD:
            return replace(state, after=last.seq)
        call_id = last.body["request"] if last.kind == "join" else state.id
        return Waiting(call_id, state.run, state.scope, state.held, state.ask, state.ask_for_rest)

    def _look_for_stop(self, state: Received) -> Received:
        run, tool = state.run, state.sent.name
        found = list(Stops(self._store).on(run.id, tool))
        for stop in found:
            if stop.concerns(run.id, tool, run.context):
                state.scope.stopped_by = stop.by
                return replace(state, refused=(Status.DENIED, _STOPPED))
        run.not_stopped[tool] = stops.none_but(run.id, tool, (stop.id for stop in found))
        return state

    def _failed(self, state: Received | Waiting, error: Exception) -> Result:
        if not isinstance(error, StoreError):
            log.error("%s failed in the gate.", state.id, exc_info=error)
            return self._error(state, _BROKEN)
        log.error("%s is stopped: %s", state.id, error)
        # The call may be pending, so none of its batch may overtake it.
        (state.scope.batch or state.scope).cancel()
        if isinstance(error, calls.RunIsGone):
            return self._error(state, f"{error} Tell the user.")
        is_new = isinstance(state, Received) and state.after is None
        return self._error(state, calls.NOT_STARTED if is_new else _OUT_OF_REACH)

    def _error(self, state: Received | Waiting, content: str) -> Result:
        tool = self.recorder.tool_name(state) if isinstance(state, Received) else ""
        return Result(state.id, Status.ERROR, None, content, tool)


def _may_outlive_calls(registry: Registry, name: str) -> bool:
    """Whether the tool may have a session, a server or a background command."""
    builtin = facts_of(registry.offers[name].builtin)
    return bool(builtin.runs_code or builtin.follows_up or registry.policy.tools[name].server)
