"""The pages that read the log: runs, their timelines, search and single calls."""

import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from fastapi import Query as Parameter

from sandbox.audit import Query
from sandbox.errors import ApprovalError, AuditError, RunError
from sandbox.store.records import STATUSES
from sandbox.web.console.rendering import page
from sandbox.web.console.session import see
from sandbox.web.desk import Desk
from sandbox.web.problems import Problem

PAGE = 50
RUNS = 25
TIMELINE = 200
PERIODS = {"hour": 1, "day": 24, "week": 24 * 7, "month": 24 * 30}  # in hours

_ID = re.compile(r"(run|call)_[0-9a-f]{20,24}")

Before = Annotated[int | None, Parameter(ge=0, le=2**62)]
Text = Annotated[str, Parameter(max_length=500)]


def routes(desk_for: Callable[[Request], Desk]) -> APIRouter:
    router = APIRouter()

    @router.get("/runs")
    def runs(request: Request, before: Before = None) -> Response:
        desk = desk_for(request)
        return page(desk, "runs.html", runs=desk.log.runs(limit=RUNS, before=before))

    @router.get("/runs/{run_id}")
    def timeline(request: Request, run_id: str, before: Before = None) -> Response:
        desk = desk_for(request)
        try:
            run, entries = desk.log.run(run_id), desk.log.timeline(run_id)[:before]
        except RunError as error:
            raise Problem(404, str(error)) from None
        return page(
            desk,
            "run.html",
            run=run,
            entries=entries[-TIMELINE:],
            earlier=max(0, len(entries) - TIMELINE),
            allowances=desk.approvals.allowances(run_id),
        )

    @router.post("/allowances/{allowance_id}/revoke")
    def revoke(request: Request, allowance_id: str) -> Response:
        desk = desk_for(request)
        try:
            return see(f"/runs/{desk.approvals.revoke(allowance_id, by=desk.token.name).run_id}")
        except ApprovalError as error:
            raise Problem(409, str(error)) from None

    @router.get("/log")
    def search(
        request: Request,
        text: Text = "",
        tool: Text = "",
        status: Text = "",
        run: Text = "",
        period: Literal["", "hour", "day", "week", "month"] = "",
        before: Before = None,
    ) -> Response:
        if named := _ID.fullmatch(text.strip()):
            return see(f"/{named[1]}s/{named[0]}")
        desk = desk_for(request)
        since = datetime.now(UTC) - timedelta(hours=PERIODS[period]) if period else None
        try:
            query = Query(run.strip(), tool.strip(), status, since, None, text.strip())
        except AuditError as error:
            raise Problem(422, str(error)) from None
        return page(
            desk,
            "log.html",
            calls=desk.log.search(query, limit=PAGE, before=before),
            filters={"text": text, "tool": tool, "status": status, "run": run, "period": period},
            statuses=STATUSES,
            periods=PERIODS,
            page_size=PAGE,
        )

    @router.get("/calls/{call_id}")
    def call(request: Request, call_id: str) -> Response:
        desk = desk_for(request)
        return page(desk, "call.html", call=desk.call(call_id))

    return router
