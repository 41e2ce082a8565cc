"""Listing and answering requests. Needs a store, and no policy."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from sandbox.approvals import people
from sandbox.approvals.allowances import Allowances, covers, id_of
from sandbox.approvals.binding import StoredRequest, unpack
from sandbox.approvals.people import Person
from sandbox.approvals.values import Allowance, Answer, ApprovalRequest, EditRefused
from sandbox.errors import ApprovalError, InvalidArguments
from sandbox.models import Json, JsonObject, Status
from sandbox.redaction import Redaction
from sandbox.store import Change, Store, calls, requests, runs
from sandbox.store.records import APPROVED, now, to_json
from sandbox.store.tokens import Token
from sandbox.text import one_line

MAX_REASON = 10_000  # characters

# Gives the fields of the request that differ for these edited arguments, or raises EditRefused.
# None means that it does not know the request's policy, so the gate will judge the edit later.
EditJudge = Callable[[StoredRequest, JsonObject], JsonObject | None]
Requests = list[ApprovalRequest]

log = logging.getLogger("sandbox.approvals")


class Approvals:
    """With `context`, only runs whose context has all of its entries exist for this object."""

    def __init__(
        self,
        store: Store,
        context: Mapping[str, Json] | None = None,
        scrub: Callable[[str], str] = str,
        judge_edit: EditJudge = lambda *_: None,
    ) -> None:
        self._store = store
        self._sql = store.read
        self._context = dict(context or {})
        self._scrub = scrub
        self._judge_edit = judge_edit
        self._allowances = Allowances(store)

    def within(self, context: Mapping[str, Json]) -> Approvals:
        return Approvals(self._store, {**context, **self._context}, self._scrub, self._judge_edit)

    def get(self, call_id: str) -> ApprovalRequest:
        """A request that waits for its answer, or for its run to act on the answer."""
        return self._find(call_id).request

    def batch(self, call_id: str) -> Requests:
        """The unanswered requests of the same reply, in the model's order."""
        return [stored.request for stored in self._batch(self._find(call_id))]

    def answer(self, call_id: str, answer: Answer) -> ApprovalRequest:
        """Nothing runs until the call's run proceeds."""
        first = self._find(call_id)
        if answer.revision is None:
            answer = replace(answer, revision=first.request.revision)
        if answer.also and answer.action not in ("approve", "reject"):
            raise ApprovalError("Several requests can only be approved or rejected together.")
        request = self._change(first, partial(self._answer, answer))
        for other in self._batch(first) if answer.also or answer.for_run else ():
            if other.row.call_id != call_id and _extends_to(answer, first, other):
                alike = replace(answer, for_run=False, only="", revision=0)
                covered = other.row.call_id not in answer.also
                with suppress(ApprovalError):  # it goes on waiting for an answer of its own
                    self._change(other, partial(self._answer, alike, covered=covered))
        return request

    def approve(self, call_id: str, **how: Any) -> ApprovalRequest:
        return self.answer(call_id, Answer.approve(**how))

    def reject(self, call_id: str, reason: str = "", **how: Any) -> ApprovalRequest:
        return self.answer(call_id, Answer.reject(reason, **how))

    def edit(
        self, call_id: str, arguments: Mapping[str, Json] | str, **how: Any
    ) -> ApprovalRequest:
        return self.answer(call_id, Answer.edit(arguments, **how))

    def preview_edit(self, call_id: str, arguments: Mapping[str, Json] | str) -> ApprovalRequest:
        """The request as it would be with these arguments. Nothing is stored."""
        return self._edited(self._find(call_id), arguments).request

    def withdraw(
        self,
        call_id: str,
        *,
        by: str | None = None,
        token: Token | None = None,
        typed: bool = False,
    ) -> ApprovalRequest:
        """Take back your own approval, or else all of them. The request then waits again."""
        who = people.person(by, token, typed, self._scrub)
        return self._change(self._find(call_id), partial(self._withdraw, who))

    def allowances(self, run_id: str | None = None) -> list[Allowance]:
        records = self._allowances.in_force(run_id and one_line(run_id))
        return [Allowance.from_record(record) for record in records if self._sees(record.run_id)]

    def revoke(
        self,
        allowance_id: str,
        *,
        by: str | None = None,
        token: Token | None = None,
        typed: bool = False,
    ) -> Allowance:
        """Also ends the run's other allowances for the same calls, so that those ask again."""
        who = people.person(by, token, typed, self._scrub)
        for allowance in self.allowances():
            if allowance.id == allowance_id:
                entries = self._allowances.revocations(allowance.run_id, allowance_id, who)
                self._store.commit(Change(entries, durable=True))
                return allowance
        raise ApprovalError(f"No allowance {allowance_id[:80]!r} is in force.")

    def count(self) -> int:
        return len(self.ids())

    def ids(self, run_id: str | None = None, *, limit: int | None = None) -> list[str]:
        """The requests that wait for an answer, oldest first."""
        return requests.unanswered(self._sql, self._context, run_id and one_line(run_id), limit)

    def list(
        self,
        run_id: str | None = None,
        *,
        limit: int | None = None,
        ids: Sequence[str] | None = None,
    ) -> Requests:
        calls.settle(self._store)
        wanted = self.ids(run_id, limit=limit) if ids is None else map(one_line, ids)
        return [stored.request for stored in self.stored(wanted)]

    def stored(self, ids: Iterable[str]) -> Iterable[StoredRequest]:
        """Those of these requests that are still there, and whole."""
        for call_id in ids:
            try:
                if (row := requests.find(self._store, call_id)) and self._sees(row.run_id):
                    yield unpack(self._store, row)
            except ApprovalError as error:
                log.error("%s", error)

    def _change(
        self, stored: StoredRequest, step: Callable[[StoredRequest], ApprovalRequest]
    ) -> ApprovalRequest:
        """Tries again if somebody was quicker, since two approvers of one call must both count."""
        while True:
            try:
                return step(stored)
            except calls.Overtaken:
                tried, stored = stored, self._find(stored.row.call_id)
                if stored.row.seq == tried.row.seq:
                    raise self._closed(stored.row.call_id) from None

    def _answer(
        self, answer: Answer, stored: StoredRequest, covered: bool = False
    ) -> ApprovalRequest:
        """A `covered` approval comes from an allowance, and holds only as long as that does."""
        request, who = stored.request, people.author(answer, self._scrub)
        who |= {"covered": True} if covered else {}
        if request.status != Status.PENDING:
            raise self._closed(request.id)
        if answer.action == "later":
            return request
        if (answer.for_run or answer.only) and not (answer.for_run and answer.action == "approve"):
            raise ApprovalError("Only an approval for the run can allow later calls.")
        body, more = {**who, "action": answer.action}, []
        if answer.action not in ("approve", "edit"):
            body |= self._rejection(request, answer.reason)
            changed = stored.changed(Status.REJECTED, None)
        elif answer.revision != request.revision:
            raise ApprovalError(f"The request {request.id} has changed since. Look at it again.")
        else:
            if answer.action == "edit":
                stored = self._edited(stored, answer.arguments, who["approver"])
            else:
                people.check_counts(stored.quorums, stored.approvals, who)
            if answer.for_run:
                more = self._allowances.grant(stored, answer.only, who)
            given = people.counting(stored.quorums, [*stored.approvals, who | {"time": now()}])
            status = Status.PENDING if people.unmet(stored.quorums, given) else APPROVED
            changed = stored.changed(status, stored.row.edited, approvals=given)
        request = changed.save(self._store, "answer", body, *more)
        name = one_line(who["approver"])
        log.info("%s %s: %s by %s", request.id, request.tool, request.status, name)
        return request

    def _edited(self, stored: StoredRequest, arguments: object, by: str = "") -> StoredRequest:
        """An edit makes it a new call, for which no earlier approval counts."""
        edited = to_json(parsed := _parse(arguments))
        if self._scrub(edited) != edited:
            raise EditRefused("The edited arguments hold a secret. Leave it out.")
        differences = self._judge_edit(stored, parsed) or {"quorums": []}
        return stored.reopened(edited, edit=differences, edited_by=by)

    def _rejection(self, request: ApprovalRequest, reason: object) -> JsonObject:
        if not isinstance(reason, str) or len(reason) > MAX_REASON:
            raise ApprovalError(f"A reason is text of at most {MAX_REASON:,} characters.")
        reason = Redaction(request.sensitive, request.arguments).text(self._scrub(reason))
        content = "The approver rejected this call, so it did not run."
        return {"content": f"{content} Reason: {reason}" if reason else content, "reason": reason}

    def _withdraw(self, who: Person, stored: StoredRequest) -> ApprovalRequest:
        request, given = stored.request, stored.approvals
        if request.status == Status.REJECTED or not given:
            raise ApprovalError(f"The request {request.id} has no approval to withdraw.")
        others = [each for each in given if not people.same_name(each["approver"], who["approver"])]
        is_editor = people.same_name(request.edited_by or "", who["approver"])
        if is_editor or len(others) == len(given) or not people.unmet(stored.quorums, others):
            others = []
        changed = stored.reopened(stored.row.edited if others else None, approvals=others)
        revocations = self._allowances.revocations(request.run_id, id_of(stored), who)
        return changed.save(self._store, "withdrawal", who | {"action": "withdraw"}, *revocations)

    def _batch(self, stored: StoredRequest) -> Sequence[StoredRequest]:
        of_run = self.stored(self.ids(stored.row.run_id))
        found = (each for each in of_run if each.request.batch == stored.request.batch)
        return sorted(found, key=lambda each: len(each.content.behind))

    def _find(self, call_id: str) -> StoredRequest:
        calls.settle(self._store)
        if (row := requests.find(self._store, one_line(call_id))) and self._sees(row.run_id):
            return unpack(self._store, row)
        raise self._closed(call_id)

    def _closed(self, call_id: str) -> ApprovalError:
        records = calls.history(self._sql, one_line(call_id))
        for record in reversed(records) if records and self._sees(records[0].run_id) else ():
            if record.body.get("expired"):
                return ApprovalError(f"The request {call_id} has expired.")
            if record.kind == "answer" and record.status != Status.PENDING:
                by, used = record.body["approver"], requests.find(self._store, call_id) is None
                ending = ", and its run has acted on that." if used else "."
                return ApprovalError(
                    f"The request {call_id} was already {record.status} by {by}{ending}"
                )
        return ApprovalError(f"There is no request {call_id[:80]!r}. See `sandbox approvals list`.")

    def _sees(self, run_id: str) -> bool:
        return runs.has(self._sql, run_id, self._context)


def _extends_to(answer: Answer, answered: StoredRequest, other: StoredRequest) -> bool:
    """Whether an answer names another request of its reply, or allows such calls."""
    if other.row.call_id in answer.also:
        return True
    scope, theirs = answered.content.scopes.get(answer.only), other.content
    same_tool = theirs.definition == answered.content.definition
    return bool(
        answer.for_run and scope and same_tool and covers(answer.only, scope, theirs.scopes)
    )


def _parse(arguments: object) -> JsonObject:
    from sandbox.tools.arguments import parse

    try:
        if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
            raise InvalidArguments("There are none.")
        return parse(arguments)
    except InvalidArguments as error:
        raise EditRefused(f"The edited arguments cannot be used. {error}") from None
