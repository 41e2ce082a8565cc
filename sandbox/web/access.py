"""All that one approver can see and do, for the API and the console alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

from fastapi import Depends, Request

from sandbox.approvals import (
    Allowance,
    Answer,
    ApprovalRequest,
    Approvals,
    EditRefused,
    NotCounted,
    Stop,
    Stops,
)
from sandbox.audit import AuditLog, CallView, RunView, Verification
from sandbox.errors import ApprovalError, RunError, SandboxError, StoreError
from sandbox.executor import Executor
from sandbox.models import JsonObject
from sandbox.store import Store
from sandbox.store.tokens import Role, Token
from sandbox.web.bodies import NewStop
from sandbox.web.problems import Problem
from sandbox.workspace import Changes


def require(request: Request, *roles: Role) -> Token:
    token: Token = request.scope["token"]
    if token.role not in roles:
        raise Problem(403, f"This takes a token whose role is {' or '.join(roles)}.")
    return token


def is_broken(state: Verification) -> bool:
    return bool(state.problem or (state.last and not state.last.ok))


class ApproverAccess:
    def __init__(self, request: Request, token: Token) -> None:
        store: Store = request.app.state.store
        executor: Executor | None = request.app.state.executor
        self._request = request
        self.token = token
        self.store = store
        self.log = AuditLog(store, token.context)
        self.approvals = (executor.approvals if executor else Approvals(store)).within(
            token.context
        )
        self.stops = Stops(store, token.context)
        self.judges_edits = executor is not None

    def on_behalf_of(self, name: str | None, call_id: str) -> ApproverAccess:
        """The person whose answer a relay passes on. Both must be able to see the call."""
        if (name is not None) != (self.token.role is Role.RELAY):
            raise Problem(422, "A relay, and only a relay, names a person in `on_behalf_of`.")
        if name is None:
            return self
        context = self.run(self.call(call_id).run_id).context
        people = self._request.app.state.tokens.approvers(name)
        for person in people if name in self.token.relays_for else ():
            if person.admits(context):
                return ApproverAccess(self._request, person.through(self.token))
        raise Problem(403, f"This relay cannot answer this request for {name[:80]!r}.")

    def call(self, call_id: str) -> CallView:
        try:
            if (call := self.log.call(call_id)).status:
                return call
        except RunError:
            pass
        raise Problem(404, f"There is no call {call_id[:80]!r}.")

    def run(self, run_id: str) -> RunView:
        try:
            return self.log.run(run_id)
        except RunError:
            raise Problem(404, f"There is no run {run_id[:80]!r}.") from None

    def request(self, call_id: str) -> ApprovalRequest:
        try:
            return self.approvals.get(call_id)
        except ApprovalError as error:
            self.call(call_id)
            raise Problem(409, str(error)) from None

    def answer(self, call_id: str, answer: Answer) -> ApprovalRequest:
        request = self.request(call_id)
        if request.void and answer.action != "reject":
            raise Problem(409, f"This request is out of date. {request.void}")
        with self._refusals(call_id):
            return self.approvals.answer(call_id, replace(answer, token=self.token))

    def preview_edit(self, call_id: str, arguments: JsonObject) -> ApprovalRequest:
        with self._refusals(call_id):
            return self.approvals.preview_edit(call_id, arguments)

    def withdraw(self, call_id: str) -> ApprovalRequest:
        with self._refusals(call_id):
            return self.approvals.withdraw(call_id, token=self.token)

    def open_request(self, call: CallView) -> ApprovalRequest | None:
        """The call's request, until its run has acted on the answer."""
        return next(iter(self.approvals.list(ids=[call.id])), None)

    def allowances(self, call: CallView) -> list[Allowance]:
        """Those that this person has given for the call's tool, in its run."""
        found = self.approvals.allowances(call.run_id)
        return [each for each in found if (each.tool, each.by) == (call.tool, self.token.name)]

    def is_intact(self, call: CallView) -> bool:
        kept = (record for record in call.records if not record.erased)
        return not call.damaged and all(map(self.store.is_intact, kept))

    def changes(self, run_id: str) -> Changes:
        return Changes(self.store, self.run(run_id).id)

    def stop(self, new: NewStop) -> Stop:
        chosen = new.model_dump(include={"run_id", "tool", "context"}, exclude_none=True)
        if new.all == bool(chosen):
            raise Problem(422, "Either name a run, a tool or a context, or stop everything.")
        if new.run_id:
            self.run(new.run_id)
        try:
            return self.stops.stop(**chosen, reason=new.reason, token=self.token)
        except StoreError:
            raise
        except SandboxError as error:
            raise Problem(422, str(error)) from None

    def lift(self, stop_id: str) -> None:
        if stop_id not in (stop.id for stop in self.stops.list()):
            raise Problem(404, f"No stop {stop_id[:80]!r} is in force.")
        self.stops.lift(stop_id, token=self.token)

    @contextmanager
    def _refusals(self, call_id: str) -> Iterator[None]:
        try:
            yield
        except EditRefused as error:
            raise Problem(422, str(error), error.field) from None
        except NotCounted as error:
            raise Problem(403, str(error)) from None
        except ApprovalError as error:
            still_open = self.request(call_id).status == "pending"
            raise Problem(422 if still_open else 409, str(error)) from None


async def _approver(request: Request) -> ApproverAccess:
    return ApproverAccess(request, require(request, Role.APPROVER))


async def _approver_or_relay(request: Request) -> ApproverAccess:
    return ApproverAccess(request, require(request, Role.APPROVER, Role.RELAY))


Access = Annotated[ApproverAccess, Depends(_approver)]
AccessOrRelay = Annotated[ApproverAccess, Depends(_approver_or_relay)]
