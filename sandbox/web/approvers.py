"""The HTTP API for approvers. Handlers send finished JSON: `response_model` only documents it."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from sandbox.approvals import Answer, ApprovalRequest
from sandbox.web import bodies
from sandbox.web.access import AccessOrRelay
from sandbox.web.problems import json_response

router = APIRouter(prefix="/v1/approvals", tags=["approvers"], responses=bodies.ERRORS)


@router.get("", response_model=bodies.Inbox)
def list_requests(
    access: AccessOrRelay, run: str | None = None, limit: Annotated[int, Query(ge=1, le=500)] = 100
) -> Response:
    """The calls that wait for an answer."""
    found = access.approvals.list(run, limit=limit)
    return json_response({"requests": [each.as_json() for each in found]})


@router.get("/{call_id}", response_model=ApprovalRequest)
def get_request(access: AccessOrRelay, call_id: str) -> Response:
    """One request, until its run has acted on the answer."""
    return json_response(access.request(call_id).as_json())


@router.post("/{call_id}", response_model=ApprovalRequest)
def answer_request(access: AccessOrRelay, call_id: str, new: bodies.NewAnswer) -> Response:
    """Answer in the token's name. The request stays `pending` while it needs more approvers."""
    answer = Answer(**new.model_dump(exclude={"on_behalf_of"}))
    person = access.on_behalf_of(new.on_behalf_of, call_id)
    return json_response(person.answer(call_id, answer).as_json())


@router.post("/{call_id}/withdraw", response_model=ApprovalRequest)
def withdraw_approval(
    access: AccessOrRelay, call_id: str, who: bodies.Relayed | None = None
) -> Response:
    """Take back an approval that has not been used. The request then waits again."""
    person = access.on_behalf_of(who.on_behalf_of if who else None, call_id)
    return json_response(person.withdraw(call_id).as_json())
