"""The overview pages: charts of recent calls, and whether the log verifies."""

import logging
import threading
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from sandbox.audit import AuditLog
from sandbox.errors import SandboxError
from sandbox.store import open_store
from sandbox.web.access import Access
from sandbox.web.console.charts import chart
from sandbox.web.console.rendering import page, see
from sandbox.web.problems import Problem

WINDOWS = (250, 1_000, 5_000)  # how many of the latest calls a chart covers

log = logging.getLogger("sandbox.web")


class Verifier:
    """Verifies the whole log in the background, once at a time."""

    def __init__(self, location: str | None) -> None:
        self.progress: float | None = None  # None while it is idle
        self.failed = False
        self._location = location
        self._lock = threading.Lock()

    def start(self) -> None:
        with self._lock:
            if self.progress is None:
                self.progress, self.failed = 0.0, False
                threading.Thread(target=self._verify, name="sandbox-verify", daemon=True).start()

    def _verify(self) -> None:
        try:
            # Connections of its own, so that no page waits for it.
            with open_store(self._location, create=False) as store:
                AuditLog(store).verify(progress=self._report)
        except SandboxError as error:
            log.error("The log could not be verified: %s", error)
            self.failed = True
        finally:
            self.progress = None

    def _report(self, done: int, total: int) -> None:
        self.progress = done / max(total, 1)


router = APIRouter()


@router.get("/activity")
def activity(
    access: Access, calls: Annotated[int, Query(ge=1, le=WINDOWS[-1])] = WINDOWS[0]
) -> Response:
    drawn = chart(islice(access.log.newest(page=min(calls, WINDOWS[0])), calls))
    return page(access, "activity.html", chart=drawn, window=calls, windows=WINDOWS)


@router.get("/integrity")
def integrity(access: Access, request: Request) -> Response:
    verifier: Verifier = request.app.state.verifier
    progress = verifier.progress  # Read first: once it is None, the report has been written.
    state = access.log.verification()
    return page(access, "integrity.html", state=state, progress=progress, failed=verifier.failed)


@router.post("/integrity")
def verify(access: Access, request: Request) -> Response:
    if access.token.context:
        raise Problem(403, "Only an approver who sees every run can verify the whole log.")
    request.app.state.verifier.start()
    return see("/integrity")
