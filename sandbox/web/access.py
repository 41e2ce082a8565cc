"""All that one approver can see and do, for the API and the console alike."""

from dataclasses import replace
from typing import Annotated

from fastapi import Depends, Request

from sandbox.approvals import Answer, ApprovalRequest, Approvals
from sandbox.audit import AuditLog, CallView
from sandbox.errors import ApprovalError, InvalidArguments, RunError
from sandbox.executor import Executor
from sandbox.store import Store
from sandbox.store.tokens import Role, Token
from sandbox.tools.arguments import parse
from sandbox.web.problems import Problem


class ApproverAccess:
    def __init__(self, request: Request) -> None:
        token: Token = request.scope["token"]
        store: Store = request.app.state.store
        executor: Executor | None = request.app.state.executor
        if token.role is not Role.APPROVER:
            raise Problem(403, "A caller's token can neither see nor answer requests.")
        self.token = token
        self.store = store
        self.log = AuditLog(store, token.context)
        scrub = executor.registry.secrets.scrub if executor else str
        self.approvals = Approvals(store, token.context, scrub)
        self._offers = executor.registry.offers if executor else {}

    def call(self, call_id: str) -> CallView:
        try:
            if (call := self.log.call(call_id)).status:
                return call
        except RunError:
            pass
        raise Problem(404, f"There is no call {call_id[:80]!r}.")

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
        try:
            if answer.action == "edit":
                self._check_edit(request, answer.arguments)
            return self.approvals.answer(call_id, replace(answer, token=self.token))
        except (ApprovalError, InvalidArguments) as error:
            still_open = self.request(call_id).status == "pending"
            raise Problem(422 if still_open else 409, str(error)) from None

    def is_intact(self, call: CallView) -> bool:
        return all(map(self.store.is_intact, call.records))

    def _check_edit(self, request: ApprovalRequest, arguments: object) -> None:
        """The gate checks it again. Checking now keeps a typo from using up the request."""
        offer = self._offers.get(request.tool)
        if offer is not None and offer.digest == request.definition:
            offer.validate(parse(arguments))


Access = Annotated[ApproverAccess, Depends()]
