"""The page on which a person stops calls, and lets them go on."""

from contextlib import suppress

from fastapi import APIRouter, Response

from sandbox.errors import InvalidArguments
from sandbox.tools.arguments import parse
from sandbox.web.access import Access
from sandbox.web.bodies import NewStop
from sandbox.web.console.rendering import Form, page, see
from sandbox.web.problems import Problem

router = APIRouter()


@router.get("/stops")
def stops(access: Access, run: str = "") -> Response:
    return page(access, "stops.html", form={"run_id": run}, problem=None)


@router.post("/stops")
def stop(access: Access, form: Form) -> Response:
    try:
        access.stop(_wanted(form))
    except Problem as problem:
        return page(access, "stops.html", problem.status, form=form, problem=problem)
    return see("/stops")


@router.post("/stops/{stop_id}/lift")
def lift(access: Access, stop_id: str) -> Response:
    with suppress(Problem):  # It is gone already, as after a double click.
        access.lift(stop_id)
    return see("/stops")


def _wanted(form: Form) -> NewStop:
    reason = form.get("reason", "").strip()
    if "all" in form:
        return NewStop(all=True, reason=reason)
    run_id, tool, context = (form.get(name, "").strip() for name in ("run_id", "tool", "context"))
    try:
        entries = parse(context) if context else None
    except InvalidArguments:
        raise Problem(422, 'Write the context as JSON, such as {"tenant": "north"}.') from None
    return NewStop(run_id=run_id or None, tool=tool or None, context=entries, reason=reason)
