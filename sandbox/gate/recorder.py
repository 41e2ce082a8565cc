"""Everything the gate writes about a call. No secret or sensitive argument gets past it."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import replace

from sandbox import output
from sandbox.errors import InvalidArguments, StoreError
from sandbox.gate import access
from sandbox.gate.states import Judged, Parsed, Received, RunState
from sandbox.models import Call, Charge, Json, JsonObject, Outcome, Result, Status
from sandbox.redaction import REDACTED, Redaction, map_text
from sandbox.registry import Registry
from sandbox.store import Change, Check, Entry, Store, allowances, calls, requests, stops
from sandbox.store.records import HELD, RUNNING, Record, canonical, digest, now, to_json
from sandbox.text import one_line
from sandbox.tools.arguments import parse

MAX_UNPARSED = 10_000  # characters that the log keeps of arguments that are not JSON
HELD_BACK = (
    "This call has not run, because an earlier call in the same turn waits for approval."
    " Ask for it again once that one has been answered."
)
_UNRECORDED = (
    "The tool ran, but its outcome could not be recorded, so it is withheld. Do not repeat the"
    " call. Tell the user."
)
_STOPPED = (
    "An operator stopped this call while it ran, so it may have done part of its work. Do not"
    " retry. Tell the user."
)
_NOTHING = Redaction((), {})

log = logging.getLogger("sandbox.gate")


def new_id() -> str:
    # Starts with the time, so that the index of calls grows at its end.
    return f"call_{now() // 1_000_000:08x}{os.urandom(6).hex()}"


def keyed_id(run_id: str, key: str, position: int) -> str:
    """Whoever repeats a batch arrives at the same ids, and finds the calls in the log."""
    return f"call_{run_id[4:12]}{digest(to_json([run_id, key, position]))[:16]}"


class Recorder:
    def __init__(self, store: Store, registry: Registry) -> None:
        self._store = store
        self._policy = policy = registry.judge.policy
        self._registry = registry
        self._any_sensitive = tuple({n for tool in policy.tools.values() for n in tool.sensitive})
        self.scrub = registry.secrets.scrub

    def scrubbed(self, value: Json) -> Json:
        return map_text(value, self.scrub)

    def sensitive(self, state: Received) -> tuple[str, ...]:
        tool = self._policy.tools.get(state.sent.name)
        names = tool.sensitive if tool else self._any_sensitive  # its name may be misspelled
        # What was sensitive when the approver was asked stays so under a changed policy.
        return names + state.approval.request.sensitive if state.approval else names

    def redaction(self, state: Received) -> Redaction:
        if not (names := self.sensitive(state)):
            return _NOTHING
        if isinstance(state, Judged):
            return Redaction(names, state.call.arguments, state.offer.validator.names)
        return Redaction(names, state.parsed if isinstance(state, Parsed) else {})

    def tool_name(self, state: Received) -> str:
        name = state.sent.name
        return name if name in self._registry.offers else one_line(self.scrub(name)[:100])

    def is_repeat(self, state: Received, first: Record) -> bool:
        """Whether this is the call that first used its key."""
        state = _parsed(state)
        if "sent_hash" in first.body:
            return bool(first.body["sent_hash"] == self._sent_hash(state))
        # A record of format 1 has a plain hash of what the log may show.
        shown = self.redaction(state).arguments(state.parsed if isinstance(state, Parsed) else {})
        plain = digest(self.scrub(canonical([state.sent.name, shown])))
        return first.body.get("sent") == plain[:16]

    def as_logged(self, state: Received) -> Json:
        """A call's arguments, before the gate has read them."""
        state = _parsed(state)
        return self._arguments(state, self.redaction(state)).get("arguments")

    def decision(self, state: Received, status: str, details: JsonObject) -> Entry:
        redaction = self.redaction(state)
        body = self._arguments(state, redaction) | {"policy": self._policy.digest}
        body |= self._origin(state)
        if offer := self._registry.offers.get(state.sent.name):
            body.update(definition=offer.digest, isolation=offer.isolation)
        if isinstance(state, Judged):
            decision = state.decision
            body["verdict"] = str(decision.verdict)
            body["why"] = [redaction.text(self.scrub(reason)) for reason in decision.why]
            body["labels"] = decision.labels
            if decision.vouched:
                body["vouched"] = [redaction.text(self.scrub(each)) for each in decision.vouched]
            body["rules"] = [
                {"verdict": str(r.verdict), "condition": self.scrub(r.condition), "line": r.line}
                for r in decision.rules
            ]
        if state.approval and status != Status.PENDING:
            body["approvals"] = given = state.approval.approvals
            body["approver"] = ", ".join(each["approver"] for each in given)
            body["action"] = "approve" if state.approval.row.edited is None else "edit"
        tool = self.tool_name(state)
        return Entry("decision", state.run.id, body | details, state.id, tool, status)

    def end(self, state: Received, status: Status, content: str) -> Result:
        """End a call that has not started."""
        state, content = _parsed(state), self.scrub(content)
        told = self._told(state, content, self.redaction(state))
        tool = self._move(state, self.decision(state, status, told)).tool
        return Result(state.id, status, None, told.get("note", "") + content, tool)

    def hold(self, state: Received) -> Result:
        if not state.after:
            self._move(state, self.decision(_parsed(state), HELD, {}))
        return Result(state.id, Status.PENDING, None, HELD_BACK, self.tool_name(state))

    def join(self, state: Judged, request_id: str) -> None:
        body = {"request": request_id, **self._origin(state)}
        self._move(state, Entry("join", state.run.id, body, state.id, state.call.tool))

    def start(self, state: Judged, allowance: Record | None) -> Record:
        """Use up the approval, reserve the budgets and record the decision, all or nothing."""
        details, checks = {}, [self.not_stopped(state)]
        if allowance is not None:
            details = {name: allowance.body[name] for name in ("approver", "proof")}
            details["allowance"] = allowance.body["id"]
            checks.append(allowances.still_in_force(allowance))
        has_effects = self._registry.judge.has_effects(state.call.tool)
        entry = self.decision(state, RUNNING, details)
        more = [access.opening(state)] if state.offer.builtin == access.TOOL else []
        return self._move(state, entry, state.decision.charges, checks, has_effects, more)

    def not_stopped(self, state: Received) -> Check:
        known, tool = state.run.not_stopped, state.sent.name
        return known.get(tool) or known.setdefault(tool, stops.none_but(state.run.id, tool))

    def finish(self, state: Judged, started: Record, outcome: Outcome) -> Result:
        if state.scope.stopped_by and outcome.status is not Status.OK:
            outcome = replace(outcome, content=_STOPPED)
        if (scrubber := state.run.scrubber) is not None:
            names = ("value", "content", "printed", "connections")
            outcome = replace(
                outcome, **{n: map_text(getattr(outcome, n), scrubber.text) for n in names}
            )
            texts = ((piece, piece.data.decode(errors="replace")) for piece in outcome.media)
            outcome = replace(outcome, media=tuple(m for m, t in texts if scrubber.text(t) == t))
        call, body = state.call, self._outcome(state, outcome)
        try:
            calls.finish(self._store, started, outcome.status, body)
        except StoreError as error:
            log.error("The outcome of %s is not recorded yet: %s", call.id, error)
            return Result(call.id, Status.ERROR, None, _UNRECORDED, call.tool)
        content = body.get("note", "") + outcome.content
        return Result(
            call.id, outcome.status, outcome.value, content, call.tool, outcome.limit, outcome.media
        )

    def late_connections(self, run: RunState, call: Call, made: Sequence[JsonObject]) -> None:
        """Those that a session or a background command made after its last call."""
        shown = self.scrubbed(list(made))
        shown = map_text(shown, run.scrubber.text) if run.scrubber else shown
        hosts = ", ".join(dict.fromkeys(each["host"] for each in shown))
        body = {"text": f"{call.tool} reached for {hosts} after {call.id}", "connections": shown}
        try:
            entry = Entry("connections", run.id, body)
            self._store.commit(Change([entry], [calls.goes_on(run.id)]))
        except StoreError as error:
            log.error("The connections after %s are not recorded: %s", call.id, error)

    def _move(
        self,
        state: Received,
        entry: Entry,
        charges: Sequence[Charge] = (),
        checks: Sequence[Check] = (),
        has_effects: bool = False,
        more: Sequence[Entry] = (),
    ) -> Record:
        approval = state.approval
        return calls.move(
            self._store,
            entry,
            *more,
            after=state.after,
            charges=charges,
            checks=[*checks, requests.unexpired(approval.row)] if approval else checks,
            statements=[requests.deletion(state.id)] if approval else (),
            # A power cut must lose neither the use of an approval nor the start of an effect.
            durable=has_effects or approval is not None,
        )

    def _origin(self, state: Received) -> JsonObject:
        origin: JsonObject = {}
        if state.sent.provider_id:
            origin["provider_id"] = self.scrub(state.sent.provider_id)[:200]
        if state.after == 0:
            origin["sent_hash"] = self._sent_hash(state)
        return origin

    def _sent_hash(self, state: Received) -> str:
        """Keyed, so that a reader of the log cannot try out guesses at a sensitive value."""
        sent = state.parsed if isinstance(state, Parsed) else _unparsed(state)
        return self._store.keyed_hash(canonical(["sent", state.id, state.sent.name, sent]))

    def _arguments(self, state: Received, redaction: Redaction) -> JsonObject:
        if isinstance(state, Judged):  # the gate has found no secret in these
            return {"arguments": redaction.arguments(state.call.arguments)}
        if isinstance(state, Parsed):
            # The model may have misspelled the name of a sensitive argument.
            offer = self._registry.offers.get(state.sent.name)
            shown = self.scrubbed(redaction.value(redaction.arguments(state.parsed)))
            if offer and self.sensitive(state):
                declared = offer.schema.get("properties", {})
                shown = {name: v if name in declared else REDACTED for name, v in shown.items()}
            return {"arguments": shown}
        if self.sensitive(state):
            return {"unparsed": REDACTED}
        return {"unparsed": self.scrub(_unparsed(state)[: 10 * MAX_UNPARSED])[:MAX_UNPARSED]}

    def _told(self, state: Received, content: str, redaction: Redaction) -> JsonObject:
        told = {"content": redaction.text(content)}
        if state.scope.stopped_by:
            told["stopped_by"] = state.scope.stopped_by
        if state.approval and state.approval.row.edited is not None:
            edited = redaction.arguments(state.approval.request.arguments)
            shown = self.scrub(json.dumps(edited, ensure_ascii=False))
            told["note"] = f"The approver changed the arguments to {shown}\n"
        return told

    def _outcome(self, state: Judged, outcome: Outcome) -> JsonObject:
        redaction, usage, made = self.redaction(state), outcome.usage, outcome.connections
        value, content = redaction.result(outcome.value, outcome.content)
        body = self._told(state, content, redaction)
        if outcome.value == outcome.content:
            body["value_is_content"] = True
        elif _is_only_json(outcome) and (
            (redaction is _NOTHING and state.run.scrubber is None)
            or output.to_json(value) == body["content"]
        ):
            body["value_is_json"] = True
        else:
            body["value"] = value
        # A picture cannot be redacted, so the log then has only its name, in the content.
        if outcome.media and not self.sensitive(state):
            body["media"] = [piece.to_json() for piece in outcome.media]
        details = {
            "seconds": round(usage.seconds, 6),
            "cpu_seconds": usage.cpu_seconds,
            "peak_memory": usage.peak_memory,
            "limit": outcome.limit,
            "printed": redaction.printed(outcome.printed) if outcome.printed else None,
            "connections": redaction.value(self.scrubbed(made)) if made else None,
            "cancelled": state.scope.cancelled or None,
        }
        return body | {name: value for name, value in details.items() if value is not None}


def _is_only_json(outcome: Outcome) -> bool:
    """Whether the content is the value's JSON. That is one line, and each remark adds another."""
    is_structured = outcome.status is Status.OK and isinstance(outcome.value, dict | list)
    return is_structured and "\n" not in outcome.content


def _parsed(state: Received) -> Received:
    """For the log, where the gate stopped before it read the arguments."""
    if isinstance(state, Parsed):
        return state
    try:
        return Parsed(**vars(state), parsed=parse(state.sent.arguments))
    except InvalidArguments:
        return state


def _unparsed(state: Received) -> str:
    sent = state.sent.arguments
    return sent if isinstance(sent, str) else f"[a {type(sent).__name__} that is not JSON]"
