"""The pages that read the log: runs, their timelines, search and single calls."""

import mimetypes
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Response

from sandbox.audit import CallView, Note, matches
from sandbox.errors import ApprovalError, RunError
from sandbox.models import Media
from sandbox.web.access import Access
from sandbox.web.console.filters import Filters, Text
from sandbox.web.console.rendering import Form, as_text, page, see
from sandbox.web.problems import Problem

PAGE = 50
RUNS = 25
NOTES = 5
TIMELINE = 200
PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # none can hold a script

Search = Annotated[Filters, Query()]

router = APIRouter()


@router.get("/runs")
def runs(access: Access, filters: Search) -> Response:
    if filters.address:
        return see(filters.address)
    query = filters.query()
    found = access.log.runs(query, limit=RUNS, before=filters.before)
    return page(access, "runs.html", runs=found, total=access.log.run_count(query), filters=filters)


@router.get("/log")
def search(access: Access, filters: Search) -> Response:
    if filters.address:
        return see(filters.address)
    query = filters.query()
    return page(
        access,
        "log.html",
        calls=access.log.search(query, limit=PAGE, before=filters.before),
        total=access.log.count(query),
        notes=access.log.notes(query, limit=NOTES) if filters.finds_notes else None,
        filters=filters,
    )


@router.get("/runs/{run_id}")
def timeline(
    access: Access,
    run_id: str,
    start: Annotated[int | None, Query(ge=0)] = None,
    at: str = "",
    text: Text = "",
) -> Response:
    """Opens at `start`, or at the call `at`, or at the first match of `text`, or at the end."""
    entries = _entries(access, run_id)
    latest = max(0, len(entries) - TIMELINE)
    here = next((n for n, entry in enumerate(entries) if _is_sought(entry, at, text)), None)
    if start is None:
        start = latest if here is None else max(0, here - TIMELINE // 2)
    start = min(start, latest)
    return page(
        access,
        "run.html",
        run=access.log.run(run_id),
        entries=entries[start : start + TIMELINE],
        earlier=start,
        later=latest - start,
        step=TIMELINE,
        here=here,
        sought=text,
        allowances=access.approvals.allowances(run_id),
    )


@router.get("/runs/{run_id}/texts/{seq}")
def whole_text(access: Access, run_id: str, seq: int, text: Text = "") -> Response:
    for entry in _entries(access, run_id):
        if isinstance(entry, Note) and entry.seq == seq:
            return page(access, "text.html", run_id=run_id, note=entry, sought=text)
    raise Problem(404, "This run has no such text.")


@router.post("/runs/{run_id}/revoke")
def revoke(access: Access, run_id: str, form: Form) -> Response:
    """An allowance that is already gone, as after a double click, is no error."""
    _entries(access, run_id)
    allowance_id = form.get("allowance", "")
    try:
        access.approvals.revoke(allowance_id, token=access.token)
    except ApprovalError as error:
        if any(each.id == allowance_id for each in access.approvals.allowances(run_id)):
            raise Problem(409, str(error)) from None
    return see(f"/runs/{run_id}")


@router.get("/calls/{call_id}")
def call(access: Access, call_id: str, text: Text = "") -> Response:
    return page(access, "call.html", call=access.call(call_id), sought=text, pictures=PICTURES)


@router.get("/calls/{call_id}/media/{position}")
def media(access: Access, call_id: str, position: int) -> Response:
    """A tool chose the bytes and their type, so all but plain pictures are only downloaded."""
    stored = dict(enumerate(access.call(call_id).media)).get(position, {})
    if "data" not in stored:
        raise Problem(404, "The log holds no such picture or file.")
    found = Media.from_json(stored)
    if found.mime in PICTURES:
        return Response(found.data, media_type=found.mime)
    name = f"{call_id}-{position}{mimetypes.guess_extension(found.mime) or ''}"
    download = {"Content-Disposition": f'attachment; filename="{quote(name)}"'}
    return Response(found.data, headers=download, media_type="application/octet-stream")


def _is_sought(entry: CallView | Note, call_id: str, text: str) -> bool:
    if isinstance(entry, Note):
        return bool(text and matches(entry.text, text))
    shown = (entry.tool, as_text(entry.arguments), entry.content or "", entry.printed)
    return entry.id == call_id or bool(text and any(matches(each, text) for each in shown))


def _entries(access: Access, run_id: str) -> list[CallView | Note]:
    try:
        return access.log.timeline(run_id)
    except RunError as error:
        raise Problem(404, str(error)) from None
