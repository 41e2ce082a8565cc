"""Puts the server together."""

import threading
from collections.abc import Collection
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from sandbox.errors import SandboxError
from sandbox.executor import Executor
from sandbox.store import Store
from sandbox.store.tokens import Tokens
from sandbox.tools.arguments import field_name
from sandbox.web import approvers, callers, changes, metrics, stops
from sandbox.web.console import changes as changes_page
from sandbox.web.console import health, history, inbox, session
from sandbox.web.console import stops as stops_page
from sandbox.web.guard import Guard, is_api
from sandbox.web.problems import Problem, RequestLimit, as_problem, json_response
from sandbox.web.runs import OpenRuns


def create_app(
    store: Store,
    executor: Executor | None,
    *,
    location: str | None,
    hosts: Collection[str],
    most_calls: int,
    stopping: threading.Event,
) -> ASGIApp:
    """`location` is where `store` was opened. Without an executor, nothing can be called."""
    app = FastAPI(
        title="toolcall-sandbox",
        version=version("toolcall-sandbox"),
        summary="Validate, approve, confine and audit the tool calls of LLM agents.",
        docs_url=None,  # both load scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(
            (Problem, HTTPException, RequestValidationError, SandboxError), _refuse
        ),
    )
    app.state.store, app.state.executor = store, executor
    app.state.tokens, app.state.verifier = Tokens(store), health.Verifier(location)
    if executor is not None:
        # Half of the places at most, so that waiting never stops the calls that need no approval.
        app.state.waiting = RequestLimit(max(1, most_calls // 2), "requests that wait for approval")
        app.state.runs, app.state.stopping = OpenRuns(executor), stopping
        app.include_router(callers.router)
    for router in (approvers.router, stops.router, changes.router, metrics.routes(store)):
        app.include_router(router)
    for pages in (session, inbox, history, changes_page, stops_page, health):
        app.include_router(pages.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "console" / "static"))

    @app.get("/healthz", include_in_schema=False)
    async def alive() -> Response:
        return json_response({"ok": True})

    document = app.openapi()  # made once, and kept
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    return Guard(app, app.state.tokens, hosts, most_calls, _response)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Problem(error.status_code, f"{error.detail}.")
    elif isinstance(error, RequestValidationError):
        error = _invalid(error)
    return _response(request, as_problem(error))


def _invalid(error: RequestValidationError) -> Problem:
    if isinstance(error.body, bytes):
        return Problem(415, "Send the body as `Content-Type: application/json`.")
    # Never the input itself, which may be huge or secret.
    faults = (f"{field_name(each['loc'])}: {each['msg']}." for each in error.errors()[:5])
    return Problem(422, " ".join(faults))


def _response(request: Request, problem: Problem) -> Response:
    # A request for a host name that is not ours gets no page.
    plain = is_api(request) or problem.status == 421
    return problem.response() if plain else session.refusal(request, problem)
