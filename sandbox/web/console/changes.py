"""The page on which a person reviews what a run has changed in its private copy."""

from typing import Literal

from fastapi import APIRouter, Response

from sandbox.errors import ChangesError
from sandbox.web.access import Access
from sandbox.web.console.rendering import Form, page, see
from sandbox.web.problems import Problem

router = APIRouter()


@router.get("/runs/{run_id}/changes")
def review(
    access: Access, run_id: str, done: Literal["", "apply", "undo", "discard"] = ""
) -> Response:
    return _page(access, run_id, done)


@router.post("/runs/{run_id}/changes")
def act(access: Access, run_id: str, form: Form) -> Response:
    changes, by = access.changes(run_id), access.token.name
    try:
        match action := form.get("action"):
            case "apply":
                # The digest proves that these are the changes that the page showed.
                free = [each.path for each in changes.review().changes if not each.conflict]
                changes.apply(form.get("digest") or "none", by=by, paths=free)
            case "undo":
                changes.undo(by=by)
            case "discard":
                changes.discard(by=by)
            case _:
                raise Problem(422, "The form holds no action.")
    except ChangesError as error:
        return _page(access, run_id, "", str(error))
    return see(f"/runs/{run_id}/changes", done=action)


def _page(access: Access, run_id: str, done: str, problem: str = "") -> Response:
    changes = access.changes(run_id)
    return page(
        access,
        "changes.html",
        409 if problem else 200,
        run=access.run(run_id),
        review=changes.review() if changes.exists() else None,
        done=done,
        problem=problem,
    )
