"""The requests that wait. Each has its own address, where it is shown with its reply's others."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Response

from sandbox.approvals import ApprovalRequest
from sandbox.web.access import Access
from sandbox.web.console import answering, editing
from sandbox.web.console.rendering import Form, page, see
from sandbox.web.problems import Problem, json_response

LISTED = 50
TOGETHER = 20  # A reply with more requests than this has a page for each.

router = APIRouter()


@dataclass(frozen=True, slots=True)
class Queue:
    """The waiting requests, oldest first, as seen from those that a page shows."""

    ids: list[str]
    shown: Collection[str]

    @property
    def position(self) -> int:
        """-1 if none of those that are shown still waits."""
        return next((n for n, each in enumerate(self.ids) if each in self.shown), -1)

    @property
    def listed(self) -> range:
        start = max(self.position, 0) // LISTED * LISTED
        return range(start, min(start + LISTED, len(self.ids)))

    @property
    def following(self) -> str:
        return next((each for each in self.ids[self.position + 1 :] if each not in self.shown), "")

    def at(self, position: int) -> str:
        return self.ids[position] if 0 <= position < len(self.ids) else ""


@router.get("/")
def first(access: Access, done: str = "", then: str = "") -> Response:
    """Leads to the first request from `then` on that this person has not approved."""
    ids = access.approvals.ids()
    start = ids.index(then) if then in ids else 0
    for call_id in ids[start:] + ids[:start]:
        for request in access.approvals.list(ids=[call_id]):
            if access.token.name not in request.approvals:
                return see(f"/inbox/{call_id}", done=done)
    return _page(access, None, done=done)


@router.get("/inbox/{call_id}")
def one(access: Access, call_id: str, done: str = "", alone: bool = False) -> Response:
    return _page(access, call_id, done=done, alone=alone)


@router.post("/inbox/{call_id}")
def answer(access: Access, call_id: str, form: Form, then: str = "") -> Response:
    shown = answering.shown(call_id, form)
    if preview := answering.unseen_edit(access, call_id, form):
        return _page(access, call_id, form=form, preview=preview)
    if (queue := Queue(access.approvals.ids(), shown)).position >= 0:
        then = queue.following
    done, problems = [], {}
    for each, revision in shown.items():
        try:
            answering.give(access, each, revision, form)
            done.append(each)
        except Problem as problem:
            problems[each] = problem
    if failed := next(iter(problems), None):
        return _page(access, failed, done=" ".join(done), form=form, problem=problems[failed])
    return see("/", done=" ".join(done), then=then)


@router.post("/inbox/{call_id}/withdraw")
def withdraw(access: Access, call_id: str, form: Form) -> Response:
    """After the first press the revision differs, so a second takes back nobody else's approval."""
    if access.request(call_id).revision == answering.shown(call_id, form).get(call_id):
        access.withdraw(call_id)
    return see(f"/inbox/{call_id}", alone="1")


@router.get("/pulse")
def pulse(access: Access, shown: Annotated[str, Query(max_length=1000)] = "") -> Response:
    """Changes whenever a page may have. A request can go out of date with no new record."""
    ids = list(answering.shown("", {"shown": shown})) if shown else []
    voids = [request.void for request in access.approvals.list(ids=ids)]
    stops = [stop.id for stop in access.stops.list()]
    return json_response([access.log.position(), access.approvals.count(), voids, stops])


def _page(
    access: Access,
    call_id: str | None,
    *,
    done: str = "",
    alone: bool = False,
    form: answering.Fields | None = None,
    problem: Problem | None = None,
    preview: ApprovalRequest | None = None,
) -> Response:
    call = access.call(call_id) if call_id else None
    shown: list[ApprovalRequest] = []
    try:
        if call and call.status == "pending":
            shown = _with_its_reply(access, access.request(call.id), alone or bool(form))
    except Problem as closed:
        problem = problem or Problem(200, str(closed))
    answered = []
    for each in done.split()[:TOGETHER]:
        with suppress(Problem):
            answered.append(access.call(each))
    queue = Queue(access.approvals.ids(), [request.id for request in shown])
    return page(
        access,
        "inbox.html",
        problem.status if problem else 200,
        queue=queue,
        listed=access.approvals.list(ids=[queue.ids[n] for n in queue.listed]),
        call=call,
        run=call and access.run(call.run_id),
        shown=shown,
        fields=editing.fields(shown[0], form or {}) if len(shown) == 1 else (),
        form=form or {},
        preview=preview,
        previewed=preview and answering.fingerprint(preview),
        answered=answered,
        problem=problem,
    )


def _with_its_reply(access: Access, request: ApprovalRequest, alone: bool) -> list[ApprovalRequest]:
    """Requests are shown together only while one answer can suit them all."""
    if request.status != "pending":
        return []
    batch = [] if alone else access.approvals.batch(request.id)
    apart = any(each.void or each.returned or access.token.name in each.approvals for each in batch)
    return batch if 1 < len(batch) <= TOGETHER and not apart else [request]
