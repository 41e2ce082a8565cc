"""The pages that read the log: runs, their timelines, search and single calls."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Response
from fastapi import Query as Parameter

from sandbox.audit import Query
from sandbox.errors import ApprovalError, AuditError, RunError
from sandbox.store.records import STATUSES
from sandbox.web.access import Access
from sandbox.web.console.rendering import page, see
from sandbox.web.problems import Problem

PAGE = 50
RUNS = 25
TIMELINE = 200
PERIODS = {"hour": 1, "day": 24, "week": 24 * 7, "month": 24 * 30}  # in hours

_ID = re.compile(r"(run|call)_[0-9a-f]{20,24}")

Before = Annotated[int | None, Parameter(ge=0, le=2**62)]
Text = Annotated[str, Parameter(max_length=500)]


router = APIRouter()


@router.get("/runs")
def runs(access: Access, before: Before = None) -> Response:
    return page(access, "runs.html", runs=access.log.runs(limit=RUNS, before=before))


@router.get("/runs/{run_id}")
def timeline(access: Access, run_id: str, before: Before = None) -> Response:
    try:
        run, entries = access.log.run(run_id), access.log.timeline(run_id)[:before]
    except RunError as error:
        raise Problem(404, str(error)) from None
    return page(
        access,
        "run.html",
        run=run,
        entries=entries[-TIMELINE:],
        earlier=max(0, len(entries) - TIMELINE),
        allowances=access.approvals.allowances(run_id),
    )


@router.post("/allowances/{allowance_id}/revoke")
def revoke(access: Access, allowance_id: str) -> Response:
    try:
        return see(f"/runs/{access.approvals.revoke(allowance_id, by=access.token.name).run_id}")
    except ApprovalError as error:
        raise Problem(409, str(error)) from None


@router.get("/log")
def search(
    access: Access,
    text: Text = "",
    tool: Text = "",
    status: Text = "",
    run: Text = "",
    period: Literal["", "hour", "day", "week", "month"] = "",
    before: Before = None,
) -> Response:
    if named := _ID.fullmatch(text.strip()):
        return see(f"/{named[1]}s/{named[0]}")
    since = datetime.now(UTC) - timedelta(hours=PERIODS[period]) if period else None
    try:
        query = Query(run.strip(), tool.strip(), status, since, None, text.strip())
    except AuditError as error:
        raise Problem(422, str(error)) from None
    return page(
        access,
        "log.html",
        calls=access.log.search(query, limit=PAGE, before=before),
        filters={"text": text, "tool": tool, "status": status, "run": run, "period": period},
        statuses=STATUSES,
        periods=PERIODS,
        page_size=PAGE,
    )


@router.get("/calls/{call_id}")
def call(access: Access, call_id: str) -> Response:
    return page(access, "call.html", call=access.call(call_id))
