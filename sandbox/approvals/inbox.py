"""Listing and answering requests. Needs a store, and no policy."""

import getpass
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

from sandbox.approvals.binding import StoredRequest, binding, unpack
from sandbox.approvals.values import Allowance, Answer, ApprovalRequest
from sandbox.errors import ApprovalError, InvalidArguments
from sandbox.models import Json, JsonObject, Status
from sandbox.redaction import Redaction
from sandbox.store import Change, Entry, Store, allowances, calls, requests, runs
from sandbox.store.records import APPROVED, Record, to_json
from sandbox.store.tokens import Tokens
from sandbox.text import one_line

MAX_REASON = 10_000  # characters

log = logging.getLogger("sandbox.approvals")


class Approvals:
    """With `context`, only runs whose context has all of its entries exist for this object."""

    def __init__(
        self,
        store: Store,
        context: Mapping[str, Json] | None = None,
        scrub: Callable[[str], str] = str,
    ) -> None:
        self._store = store
        self._sql = store.read
        self._context = dict(context or {})
        self._scrub = scrub
        self._tokens = Tokens(store)

    def get(self, call_id: str) -> ApprovalRequest:
        """A request that waits for its answer, or for its run to act on the answer."""
        return self._find(call_id).request

    def answer(self, call_id: str, answer: Answer) -> ApprovalRequest:
        """The first answer counts. Nothing runs until the call's run proceeds."""
        stored = self._find(call_id)
        request, row = stored.request, stored.row
        if request.status != Status.PENDING:
            raise self._closed(call_id)
        if answer.action == "later":
            return request
        status, edited, body = self._read(answer, request)
        row = replace(row, status=status, edited=edited)
        body["binding"] = binding(row)
        entries = [Entry("answer", row.run_id, body, row.call_id, request.tool, status)]
        if answer.for_run and not self.covering(
            row.run_id, request.tool, request.definition, request.why
        ):
            allowance = {
                "id": request.id.replace("call_", "allow_"),
                "definition": request.definition,
                "why": request.why,
                **self._identity(answer),
            }
            entries.append(Entry("allowance", row.run_id, allowance, tool=request.tool))
        try:
            record = requests.update(self._store, row, *entries)
        except calls.Overtaken:
            calls.settle(self._store)
            raise self._closed(call_id) from None
        log.info("%s %s: %s by %s", request.id, request.tool, status, one_line(body["approver"]))
        return unpack(self._store, replace(row, seq=record.seq)).request

    def approve(
        self, call_id: str, *, by: str | None = None, for_run: bool = False
    ) -> ApprovalRequest:
        return self.answer(call_id, Answer.approve(for_run=for_run, by=by))

    def reject(self, call_id: str, reason: str = "", *, by: str | None = None) -> ApprovalRequest:
        return self.answer(call_id, Answer.reject(reason, by=by))

    def edit(
        self, call_id: str, arguments: Mapping[str, Json] | str, *, by: str | None = None
    ) -> ApprovalRequest:
        return self.answer(call_id, Answer.edit(arguments, by=by))

    def allowances(self, run_id: str | None = None) -> list[Allowance]:
        return list(map(Allowance.from_record, self._in_force(run_id and one_line(run_id))))

    def covering(
        self, run_id: str, tool: str, definition: str, why: Iterable[str]
    ) -> Record | None:
        """The allowance, if any, that stands in for the approval of such a call."""
        for record in self._in_force(run_id):
            same_tool = (record.tool, record.body["definition"]) == (tool, definition)
            if same_tool and set(why) <= set(record.body["why"]) and self._store.is_intact(record):
                return record
        return None

    def has_lapsed(self, answer: Record) -> bool:
        """Whether the approver's token has been revoked since this answer or allowance."""
        body = answer.body
        return self._tokens.is_revoked(body["approver"], body.get("token"), answer.when)

    def revoke(self, allowance_id: str, *, by: str | None = None) -> Allowance:
        """Also ends the run's other allowances for the same calls, so that those ask again."""
        for record in self._in_force(None):
            if record.body["id"] == allowance_id:
                entries = [
                    allowances.revocation(other, self._name(by))
                    for other in allowances.unrevoked(self._sql, record.run_id).values()
                    if other.tool == record.tool
                    and set(other.body["why"]) & set(record.body["why"])
                ]
                self._store.commit(Change(entries, durable=True))
                return Allowance.from_record(record)
        raise ApprovalError(f"No allowance {allowance_id[:80]!r} is in force.")

    def _in_force(self, run_id: str | None) -> Iterable[Record]:
        records = allowances.unrevoked(self._sql, run_id).values()
        return (each for each in records if self._sees(each.run_id) and not self.has_lapsed(each))

    def count(self) -> int:
        return len(self.ids())

    def ids(self, run_id: str | None = None, *, limit: int | None = None) -> list[str]:
        """The requests that wait for an answer, oldest first."""
        return requests.unanswered(self._sql, self._context, run_id and one_line(run_id), limit)

    def list(self, run_id: str | None = None, *, limit: int | None = None) -> list[ApprovalRequest]:
        calls.settle(self._store)
        found = []
        for call_id in self.ids(run_id, limit=limit):
            try:
                if (row := requests.find(self._sql, call_id)) and self._sees(row.run_id):
                    found.append(unpack(self._store, row).request)
            except ApprovalError as error:
                log.error("%s", error)
        return found

    def _read(self, answer: Answer, request: ApprovalRequest) -> tuple[str, str | None, JsonObject]:
        """The call's new status, its new arguments if any, and the answer's record."""
        body = {**self._identity(answer), "action": answer.action}
        if answer.for_run and (answer.action != "approve" or request.scope is None):
            raise ApprovalError(f"Calls such as {request.id} can only be approved one by one.")
        if answer.action == "approve":
            return APPROVED, None, body
        if answer.action == "edit":
            edited = to_json(_parse(answer.arguments))
            if self._scrub(edited) != edited:
                raise ApprovalError("The edited arguments hold a secret. Leave it out.")
            return APPROVED, edited, body
        if not isinstance(answer.reason, str) or len(answer.reason) > MAX_REASON:
            raise ApprovalError(f"A reason is text of at most {MAX_REASON:,} characters.")
        reason = Redaction(request.sensitive, request.arguments).text(self._scrub(answer.reason))
        content = "The approver rejected this call, so it did not run."
        body["content"] = f"{content} Reason: {reason}" if reason else content
        return Status.REJECTED.value, None, {**body, "reason": reason}

    def _identity(self, answer: Answer) -> JsonObject:
        if answer.token is None:
            return {"approver": self._name(answer.by)}
        return {"approver": answer.token.name, "token": answer.token.id}

    def _name(self, by: str | None) -> str:
        if by:
            return self._scrub(str(by))[:200]
        with suppress(KeyError, OSError):  # a container's user may have no name
            return getpass.getuser()
        return "unnamed user"

    def _find(self, call_id: str) -> StoredRequest:
        calls.settle(self._store)
        if (row := requests.find(self._sql, one_line(call_id))) and self._sees(row.run_id):
            return unpack(self._store, row)
        raise self._closed(call_id)

    def _closed(self, call_id: str) -> ApprovalError:
        records = calls.history(self._sql, one_line(call_id))
        for record in records if records and self._sees(records[0].run_id) else ():
            if record.kind == "answer":
                by = record.body["approver"]
                return ApprovalError(f"The request {call_id} was already {record.status} by {by}.")
            if record.body.get("expired"):
                return ApprovalError(f"The request {call_id} has expired.")
        return ApprovalError(f"There is no request {call_id[:80]!r}. See `sandbox approvals list`.")

    def _sees(self, run_id: str) -> bool:
        return runs.has(self._sql, run_id, self._context)


def _parse(arguments: object) -> JsonObject:
    from sandbox.tools.arguments import parse

    try:
        if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
            raise InvalidArguments("There are none.")
        return parse(arguments)
    except InvalidArguments as error:
        raise ApprovalError(f"The edited arguments cannot be used. {error}") from None
