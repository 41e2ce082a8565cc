"""Stopping calls over HTTP, and letting them go on."""

from fastapi import APIRouter, Response

from sandbox.approvals import Stop
from sandbox.web import bodies
from sandbox.web.access import Access
from sandbox.web.problems import json_response

router = APIRouter(prefix="/v1/stops", tags=["stops"], responses=bodies.ERRORS)


@router.get("", response_model=bodies.StopList)
def list_stops(access: Access) -> Response:
    """The stops in force."""
    return json_response({"stops": [each.as_json() for each in access.stops.list()]})


@router.post("", response_model=Stop, status_code=201)
def stop(access: Access, new: bodies.NewStop) -> Response:
    """End the running calls that match, on every replica, and let no further one start."""
    return json_response(access.stop(new).as_json(), 201)


@router.delete("/{stop_id}", status_code=204)
def lift(access: Access, stop_id: str) -> None:
    """Let calls start again."""
    access.lift(stop_id)
