"""The requests that wait. Each has its own address, and a form answers only that one."""

from collections.abc import Mapping
from contextlib import suppress

from fastapi import APIRouter, Response

from sandbox.approvals import Answer
from sandbox.web.access import Access
from sandbox.web.console import editing
from sandbox.web.console.rendering import Form, page, see
from sandbox.web.problems import Problem, json_response

LISTED = 50


router = APIRouter()


@router.get("/")
def first(access: Access, done: str = "") -> Response:
    for oldest in access.approvals.list(limit=LISTED):
        return see(f"/inbox/{oldest.id}", **({"done": done} if done else {}))
    return _page(access, None, done)


@router.get("/inbox/{call_id}")
def one(access: Access, call_id: str, done: str = "") -> Response:
    return _page(access, call_id, done)


@router.post("/inbox/{call_id}")
def answer(access: Access, call_id: str, form: Form) -> Response:
    try:
        access.answer(call_id, _answer(access, call_id, form))
    except Problem as problem:
        return _page(access, call_id, "", form, problem)
    return see("/", done=call_id)


@router.get("/pulse")
def pulse(access: Access, request: str = "") -> Response:
    """Changes whenever a page may have. A request can go out of date with no new record."""
    state: list[object] = [access.log.position(), access.approvals.count()]
    with suppress(Problem):
        state.append(request and access.request(request).void)
    return json_response(state)


def _answer(access: Access, call_id: str, form: Mapping[str, str]) -> Answer:
    match form.get("answer"):
        case "approve":
            return Answer.approve()
        case "allow":
            return Answer.approve(for_run=True)
        case "reject":
            return Answer.reject(form.get("reason", "").strip())
        case "edit":
            return Answer.edit(editing.edited(access.request(call_id).arguments, form))
    raise Problem(422, "The form holds no answer.")


def _page(
    access: Access,
    call_id: str | None,
    done: str,
    form: Mapping[str, str] | None = None,
    problem: Problem | None = None,
) -> Response:
    call = access.call(call_id) if call_id else None
    shown = answered = closed = None
    if call and call.status == "pending":
        try:
            shown = access.request(call.id)
        except Problem as error:
            closed = str(error)
    with suppress(Problem):
        answered = access.call(done) if done else None
    return page(
        access,
        "inbox.html",
        problem.status if problem else 200,
        requests=access.approvals.list(limit=LISTED),
        call=call,
        run=call and access.log.run(call.run_id),
        request=shown if shown and shown.status == "pending" else None,
        fields=editing.fields(shown.arguments, form or {}) if shown else (),
        form=form or {},
        answered=answered,
        problem=problem or closed,
    )
