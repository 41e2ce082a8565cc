"""Everything the gate writes about a call. No secret or sensitive argument gets past it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from sandbox.errors import InvalidArguments, Refusal, StoreError
from sandbox.gate.attempt import Admitted, Attempt
from sandbox.models import Call, Decision, Json, JsonObject, Outcome, Result, Status
from sandbox.store import Store, Writer, allowances, budgets, calls
from sandbox.store.records import HELD, RUNNING, Record, canonical, digest
from sandbox.store.redaction import REDACTED, Redaction, map_text
from sandbox.text import one_line
from sandbox.tools.arguments import parse

if TYPE_CHECKING:
    from sandbox.policy import Policy
    from sandbox.registry import Offer, Registry

MAX_UNPARSED = 10_000  # characters that the log keeps of arguments that are not JSON
HELD_BACK = (
    "This call has not run, because an earlier call in the same turn waits for approval."
    " Ask for it again once that one has been answered."
)
NOT_STARTED = "This call did not run, because it could not be recorded. Tell the user."
_UNRECORDED = (
    "The tool ran, but its outcome could not be recorded, so it is withheld. Do not repeat the"
    " call. Tell the user."
)
_NOTHING = Redaction((), {})

log = logging.getLogger("sandbox.gate")


class Recorder:
    def __init__(self, store: Store, policy: "Policy", registry: "Registry") -> None:
        self._store = store
        self._policy = policy
        self._registry = registry
        self._any_sensitive = tuple({n for tool in policy.tools.values() for n in tool.sensitive})
        self.scrub = registry.secrets.scrub

    def scrubbed(self, value: Json) -> Json:
        return map_text(value, self.scrub)

    def sensitive(self, attempt: Attempt) -> tuple[str, ...]:
        tool = self._policy.tools.get(attempt.sent.name)
        names = tool.sensitive if tool else self._any_sensitive  # its name may be misspelled
        # What was sensitive when the approver was asked stays so under a changed policy.
        return names + attempt.approval.request.sensitive if attempt.approval else names

    def redaction(self, attempt: Attempt) -> Redaction:
        names = self.sensitive(attempt)
        return Redaction(names, attempt.arguments or attempt.parsed or {}) if names else _NOTHING

    def tool_name(self, attempt: Attempt) -> str:
        name = attempt.sent.name
        return name if name in self._registry.offers else one_line(self.scrub(name)[:100])

    def is_repeat(self, attempt: Attempt, first: Record) -> bool:
        """Whether this is the call that first used its key."""
        if "sent_hash" in first.body:
            return bool(first.body["sent_hash"] == self._sent_hash(attempt))
        self._parse(attempt)  # a record of format 1 has a plain hash of what the log may show
        arguments = self.redaction(attempt).arguments(attempt.parsed or {})
        shown = self.scrub(canonical([attempt.sent.name, arguments]))
        return first.body.get("sent") == digest(shown)[:16]

    def _sent_hash(self, attempt: Attempt) -> str:
        """Keyed, so that a reader of the log cannot try out guesses at a sensitive value."""
        self._parse(attempt)
        sent = attempt.sent.arguments
        unparsed = sent if isinstance(sent, str) else type(sent).__name__
        arguments = unparsed if attempt.parsed is None else attempt.parsed
        return self._store.key.seal(canonical(["sent", attempt.id, attempt.sent.name, arguments]))

    def as_logged(self, attempt: Attempt) -> Json:
        """A call's arguments, before the gate has read them."""
        self._parse(attempt)
        return self._arguments(attempt, self.redaction(attempt)).get("arguments")

    def refuse(self, attempt: Attempt, refusal: Refusal) -> Result:
        status = Status.INVALID if isinstance(refusal, InvalidArguments) else Status.DENIED
        return self.end(attempt, status, str(refusal))

    def end(self, attempt: Attempt, status: Status, content: str) -> Result:
        """End a call that has not started."""
        content = self.scrub(content)
        self._parse(attempt)
        body = self._decision(attempt)
        body.update(self._told(attempt, self.redaction(attempt), content))
        with self._step(attempt) as writer:
            tool = self._append(writer, attempt, status, body).tool
        return Result(attempt.id, status, None, attempt.note + content, tool)

    def hold(self, attempt: Attempt) -> Result:
        if not attempt.after:
            self._parse(attempt)
            body = self._decision(attempt)
            with self._step(attempt) as writer:
                self._append(writer, attempt, HELD, body)
        return Result(attempt.id, Status.PENDING, None, HELD_BACK, self.tool_name(attempt))

    def request(self, writer: Writer, attempt: Attempt, details: JsonObject) -> Record:
        return self._append(writer, attempt, Status.PENDING, self._decision(attempt) | details)

    def join(self, writer: Writer, attempt: Attempt, request_id: str) -> None:
        body = {"request": request_id, **self._origin(attempt)}
        writer.append("join", attempt.run.id, body, attempt.id, self.tool_name(attempt))

    def start(self, attempt: Attempt, call: Call, offer: "Offer", decision: Decision) -> Admitted:
        """Use up the approval, reserve the budgets and record the decision, all or nothing."""
        body = self._decision(attempt)
        owner = self._store.database.presence()
        started = None
        try:
            with self._step(attempt, self._registry.judge.has_effects(call.tool)) as writer:
                allowance = attempt.allowance
                if allowance and allowance.id not in allowances.unrevoked(writer.sql, call.run_id):
                    raise calls.Overtaken
                budgets.reserve(writer.sql, call.run_id, decision.charges)
                started = self._append(writer, attempt, RUNNING, body)
                calls.mark_running(writer.sql, started, owner)
        except BaseException:
            if started is not None:  # the commit may have got through, though its answer did not
                calls.finish_later(self._store, started, Status.ERROR, {"content": NOT_STARTED})
            raise
        return Admitted(attempt, call, offer, started)

    def finish(self, admitted: Admitted, outcome: Outcome) -> Result:
        attempt, call = admitted.attempt, admitted.call
        body = self._outcome(attempt, outcome)
        try:
            with self._store.write() as writer:
                calls.finish(writer, admitted.started, outcome.status, body)
        except BaseException as error:
            calls.finish_later(self._store, admitted.started, outcome.status, body)
            if not isinstance(error, StoreError):
                raise
            log.error("The outcome of %s is not recorded yet: %s", call.id, error)
            return Result(call.id, Status.ERROR, None, _UNRECORDED, call.tool)
        content = attempt.note + outcome.content
        return Result(call.id, outcome.status, outcome.value, content, call.tool, outcome.limit)

    @contextmanager
    def _step(self, attempt: Attempt, has_effects: bool = False) -> Iterator[Writer]:
        """A power cut must lose neither the use of an approval nor the start of an effect."""
        with self._store.write(durable=has_effects or attempt.approval is not None) as writer:
            if attempt.after is not None:
                calls.expect(writer.sql, attempt.id, attempt.after)
            if attempt.approval is not None:
                calls.use_request(writer.sql, attempt.approval.row)
            yield writer

    def _append(self, writer: Writer, attempt: Attempt, status: str, body: JsonObject) -> Record:
        tool = self.tool_name(attempt)
        return writer.append("decision", attempt.run.id, body, attempt.id, tool, status)

    def _parse(self, attempt: Attempt) -> None:
        """For the log, where the gate stopped before it read the arguments."""
        if attempt.parsed is None:
            with suppress(InvalidArguments):
                attempt.parsed = parse(attempt.sent.arguments)

    def _origin(self, attempt: Attempt) -> JsonObject:
        origin: JsonObject = {}
        if attempt.sent.provider_id:
            origin["provider_id"] = self.scrub(attempt.sent.provider_id)[:200]
        if attempt.after == 0:
            origin["sent_hash"] = self._sent_hash(attempt)
        return origin

    def _decision(self, attempt: Attempt) -> JsonObject:
        redaction = self.redaction(attempt)
        body = {**self._arguments(attempt, redaction), "policy": self._policy.digest}
        body.update(self._origin(attempt))
        if offer := self._registry.offers.get(attempt.sent.name):
            body.update(definition=offer.digest, isolation=offer.isolation)
        if decision := attempt.decision:
            body["verdict"] = str(decision.verdict)
            body["why"] = [redaction.text(self.scrub(reason)) for reason in decision.why]
            body["labels"] = decision.labels
            body["rules"] = [
                {
                    "verdict": str(rule.verdict),
                    "condition": self.scrub(rule.condition),
                    "line": rule.line,
                }
                for rule in decision.rules
            ]
        if attempt.approval:
            body["approver"] = attempt.approval.record.body["approver"]
        if attempt.allowance:
            body.update(approver=attempt.allowance.by, allowance=attempt.allowance.id)
        return body

    def _arguments(self, attempt: Attempt, redaction: Redaction) -> JsonObject:
        if attempt.arguments is not None:  # the gate has found no secret in these
            return {"arguments": redaction.arguments(attempt.arguments)}
        if attempt.parsed is not None:
            # The model may have misspelled the name of a sensitive argument.
            offer = self._registry.offers.get(attempt.sent.name)
            shown = self.scrubbed(redaction.value(redaction.arguments(attempt.parsed)))
            if offer and self.sensitive(attempt):
                declared = offer.schema.get("properties", {})
                shown = {name: v if name in declared else REDACTED for name, v in shown.items()}
            return {"arguments": shown}
        sent = attempt.sent.arguments
        if self.sensitive(attempt):
            return {"unparsed": REDACTED}
        text = sent if isinstance(sent, str) else f"[a {type(sent).__name__} that is not JSON]"
        return {"unparsed": self.scrub(text[: 10 * MAX_UNPARSED])[:MAX_UNPARSED]}

    def _told(self, attempt: Attempt, redaction: Redaction, content: str) -> JsonObject:
        told = {"content": redaction.text(content)}
        return {**told, "note": attempt.note} if attempt.note else told

    def _outcome(self, attempt: Attempt, outcome: Outcome) -> JsonObject:
        redaction, usage = self.redaction(attempt), outcome.usage
        body = self._told(attempt, redaction, outcome.content)
        if outcome.value == outcome.content:
            body["value_is_content"] = True
        else:
            body["value"] = redaction.value(outcome.value)
        body["seconds"] = round(usage.seconds, 6)
        details = {
            "cpu_seconds": usage.cpu_seconds,
            "peak_memory": usage.peak_memory,
            "limit": outcome.limit,
            "printed": redaction.text(outcome.printed) or None,
            "connections": self.scrubbed(outcome.connections) or None,
            "cancelled": attempt.scope.cancelled or None,
        }
        body.update({name: value for name, value in details.items() if value is not None})
        return body
