"""A request that is refused, and the JSON that says so."""

import logging

from starlette.responses import Response

from sandbox.errors import ChangesError, StoreError
from sandbox.store.records import to_json

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

log = logging.getLogger("sandbox.web")


class Problem(Exception):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.field = field  # the argument at fault, in an edit

    def response(self) -> Response:
        field = {"field": self.field} if self.field else {}
        response = json_response({"error": str(self), **field}, self.status)
        response.headers.update(_HEADERS.get(self.status, {}))
        return response


class RequestLimit:
    """Bounds the requests under way, and refuses the rest. For the event loop's thread only."""

    def __init__(self, most: int, what: str) -> None:
        self._most = most
        self._what = what
        self._taken = 0

    def __enter__(self) -> None:
        if self._taken >= self._most:
            raise Problem(
                503,
                f"The server is at its limit of {self._most} {self._what}."
                " Repeat this request in a moment.",
            )
        self._taken += 1

    def __exit__(self, *exception: object) -> None:
        self._taken -= 1


def as_problem(error: Exception) -> Problem:
    if isinstance(error, StoreError):  # its message says where the store is
        log.error("%s", error)
        return Problem(503, "The store cannot be used. The server's output says why.")
    if isinstance(error, ChangesError):
        return Problem(409, str(error))
    return error if isinstance(error, Problem) else Problem(500, str(error))


def json_response(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")
