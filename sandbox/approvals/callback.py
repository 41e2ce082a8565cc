"""Puts a stored request to the executor's `approver`, and stores the answer."""

import inspect
import logging
from contextlib import suppress
from dataclasses import replace

from sandbox.approvals.inbox import Approvals
from sandbox.approvals.terminal import ask_in_terminal
from sandbox.approvals.values import Answer, ApprovalRequest, Approver, NotCounted
from sandbox.errors import ApprovalError
from sandbox.scope import Scope

log = logging.getLogger("sandbox.approvals")


def put_to(approver: Approver, approvals: Approvals, call_id: str, scope: Scope) -> None:
    # The request may expire, or be answered elsewhere, at any moment. Then that counts.
    with suppress(ApprovalError):
        batch = approvals.batch(call_id)
        if call_id not in (ids := [each.id for each in batch]) or scope.cancelled:
            return
        request, *following = batch[ids.index(call_id) :]
        with scope.interruptible():
            answer = _ask(approver, replace(request, following=tuple(following)), scope)
        try:
            approvals.answer(call_id, replace(answer, revision=request.revision))
        except ApprovalError as error:
            log.warning("The answer to %s does not count: %s", call_id, error)
            has_changed = approvals.get(call_id).revision != request.revision
            if not (isinstance(error, NotCounted) or has_changed):
                approvals.reject(call_id, "The answer could not be used.", by=answer.by)


def _ask(approver: Approver, request: ApprovalRequest, scope: Scope) -> Answer:
    name = getattr(approver, "__name__", type(approver).__name__)
    by = None if approver is ask_in_terminal else f"callback {name}"
    try:
        given: object = approver(request)
        if inspect.isawaitable(given):
            given = scope.wait_for(given)
    except Exception:
        if scope.cancelled:
            return Answer.later()
        log.exception("The approver failed on %s, which is rejected.", request.id)
        given = Answer.reject("The approver failed.")
    if not isinstance(given, Answer):
        given = Answer.approve() if given is True else Answer.reject()
    return given if given.by else replace(given, by=by, typed=True)
