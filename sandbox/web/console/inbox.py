"""The requests that wait. Each has its own address, and a form answers only that one."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from sandbox.approvals import Answer
from sandbox.web.console import editing
from sandbox.web.console.rendering import page, read_form
from sandbox.web.console.session import see
from sandbox.web.desk import Desk
from sandbox.web.problems import Problem, json_response

LISTED = 50

Form = Annotated[dict[str, str], Depends(read_form)]


def routes(desk_for: Callable[[Request], Desk]) -> APIRouter:
    router = APIRouter()

    @router.get("/")
    def first(request: Request, done: str = "") -> Response:
        desk = desk_for(request)
        for oldest in desk.approvals.list(limit=LISTED):
            return see(f"/inbox/{oldest.id}", **({"done": done} if done else {}))
        return _page(desk, None, done)

    @router.get("/inbox/{call_id}")
    def one(request: Request, call_id: str, done: str = "") -> Response:
        return _page(desk_for(request), call_id, done)

    @router.post("/inbox/{call_id}")
    def answer(request: Request, call_id: str, form: Form) -> Response:
        desk = desk_for(request)
        try:
            desk.answer(call_id, _answer(desk, call_id, form))
        except Problem as problem:
            return _page(desk, call_id, "", form, problem)
        return see("/", done=call_id)

    @router.get("/pulse")
    def pulse(request: Request) -> Response:
        """Changes whenever a page may have."""
        desk = desk_for(request)
        return json_response([desk.log.position(), desk.approvals.count()])

    return router


def _answer(desk: Desk, call_id: str, form: Mapping[str, str]) -> Answer:
    match form.get("answer"):
        case "approve":
            return Answer.approve()
        case "allow":
            return Answer.approve(for_run=True)
        case "reject":
            return Answer.reject(form.get("reason", "").strip())
        case "edit":
            return Answer.edit(editing.edited(desk.request(call_id).arguments, form))
    raise Problem(422, "The form holds no answer.")


def _page(
    desk: Desk,
    call_id: str | None,
    done: str,
    form: Mapping[str, str] | None = None,
    problem: Problem | None = None,
) -> Response:
    call = desk.call(call_id) if call_id else None
    shown = answered = closed = None
    if call and call.status == "pending":
        try:
            shown = desk.request(call.id)
        except Problem as error:
            closed = str(error)
    with suppress(Problem):
        answered = desk.call(done) if done else None
    return page(
        desk,
        "inbox.html",
        problem.status if problem else 200,
        requests=desk.approvals.list(limit=LISTED),
        call=call,
        run=call and desk.log.run(call.run_id),
        request=shown if shown and shown.status == "pending" else None,
        fields=editing.fields(shown.arguments, form or {}) if shown else (),
        form=form or {},
        answered=answered,
        problem=problem or closed,
    )
