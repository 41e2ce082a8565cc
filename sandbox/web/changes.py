"""A run's changes to its private copy, over HTTP. Only an approver changes the real files."""

from fastapi import APIRouter, Request, Response

from sandbox.store.tokens import Role
from sandbox.web import bodies
from sandbox.web.access import Access, ApproverAccess, require
from sandbox.web.problems import json_response

router = APIRouter(prefix="/v1/runs/{run_id}/changes", tags=["changes"], responses=bodies.ERRORS)


@router.get("", response_model=bodies.ChangeList)
def show_changes(request: Request, run_id: str) -> Response:
    """What the run has changed in its copy."""
    access = ApproverAccess(request, require(request, Role.APPROVER, Role.CALLER))
    review = access.changes(run_id).review()
    return json_response(
        bodies.ChangeList.model_validate(review, from_attributes=True).model_dump()
    )


@router.post("/apply", response_model=bodies.Paths)
def apply_changes(access: Access, run_id: str, seen: bodies.Reviewed) -> Response:
    """Write the changes to the real files, if they are still the ones that were shown."""
    paths = access.changes(run_id).apply(seen.digest, by=access.token.name, paths=seen.paths)
    return json_response({"paths": paths})


@router.post("/undo", response_model=bodies.Paths)
def undo_changes(access: Access, run_id: str) -> Response:
    """Take back the last apply."""
    return json_response({"paths": access.changes(run_id).undo(by=access.token.name)})


@router.post("/discard", status_code=204)
def discard_changes(request: Request, run_id: str) -> None:
    """Delete the copy, with all that has not been applied."""
    access = ApproverAccess(request, require(request, Role.APPROVER, Role.CALLER))
    access.changes(run_id).discard(by=access.token.name)
