"""The HTTP API for callers. Handlers send finished JSON: `response_model` only documents it."""

import asyncio
import threading
import time
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Request, Response

from sandbox.errors import RunError
from sandbox.executor import Executor
from sandbox.models import JsonObject, Result, Status
from sandbox.store.tokens import Role, Token
from sandbox.tools.wire import read_tool_calls, responses_schemas, tool_message
from sandbox.web import bodies
from sandbox.web.problems import Problem, RequestLimit, json_response
from sandbox.web.runs import OpenRuns

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 1.0  # seconds between looks at a run that waits for approval

_KEY = "New for each turn of the model, and the same when you repeat a request."

Key = Annotated[
    str, Header(alias="Idempotency-Key", min_length=1, max_length=200, description=_KEY)
]


def routes(executor: Executor, most_waiting: int, stopping: threading.Event) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["callers"], responses=bodies.ERRORS)
    runs = OpenRuns(executor)
    waiting = RequestLimit(most_waiting, "requests that wait for approval")

    @router.post("/runs/{run_id}/tool-calls", response_model=bodies.Replies)
    async def execute(request: Request, run_id: str, batch: bodies.ToolCalls, key: Key) -> Response:
        """Put a model's tool calls through the gate. The same key never runs a tool twice."""
        run = await runs.get(_caller(request), run_id)
        sent = read_tool_calls(batch.tool_calls)
        deadline, pause = time.monotonic() + batch.wait, FIRST_PAUSE
        results = await run.aresults(sent, key=key)
        while _is_pending(results) and (left := deadline - time.monotonic()) > 0:
            with waiting:
                await asyncio.sleep(min(pause, left))
                pause = min(2 * pause, LONGEST_PAUSE)
                if stopping.is_set() or await request.is_disconnected():
                    break
                answered = await asyncio.to_thread(_is_answered, executor, run.id, results)
            if answered:
                results = await run.aresults(sent, key=key)
        return json_response(
            {
                "messages": list(map(tool_message, sent, results)),
                "results": list(map(_as_json, results)),
                "pending": _is_pending(results),
            }
        )

    @router.get("/tools", response_model=bodies.Tools)
    async def list_tools(request: Request, api: Literal["chat", "responses"] = "chat") -> Response:
        """The tools that the policy offers, as a model's `tools`."""
        _caller(request)
        schemas = executor.schemas()
        return json_response({"tools": schemas if api == "chat" else responses_schemas(schemas)})

    @router.post("/runs", response_model=bodies.RunInfo, status_code=201)
    async def start_run(request: Request, new: bodies.NewRun) -> Response:
        """Begin a conversation."""
        run = await runs.start(_caller(request), new.prompt, new.context)
        return json_response({"id": run.id, "context": run.context, "pending": []}, 201)

    @router.get("/runs/{run_id}", response_model=bodies.RunInfo)
    async def get_run(request: Request, run_id: str) -> Response:
        """A run's context, and its calls that wait."""
        run = await runs.get(_caller(request), run_id)
        pending = await asyncio.to_thread(lambda: list(map(_as_json, run.pending)))
        return json_response({"id": run.id, "context": run.context, "pending": pending})

    @router.post("/runs/{run_id}/texts", status_code=204)
    async def add_text(request: Request, run_id: str, new: bodies.NewText) -> None:
        """Tell the gate what else the model is shown."""
        run = await runs.get(_caller(request), run_id)
        add = run.add_user_message if new.source == "user" else run.add_untrusted
        await asyncio.to_thread(add, new.text)

    @router.post("/runs/{run_id}/calls/{call_id}/proceed", response_model=Result)
    async def proceed(request: Request, run_id: str, call_id: str) -> Response:
        """Run one waiting call if it has been approved. Otherwise, say how it stands."""
        run = await runs.get(_caller(request), run_id)
        try:
            return json_response(_as_json(await run.aproceed(call_id)))
        except RunError as error:
            raise Problem(404, str(error)) from None

    return router


def _caller(request: Request) -> Token:
    token: Token = request.scope["token"]
    if token.role is not Role.CALLER:
        raise Problem(403, "An approver's token cannot make calls.")
    return token


def _is_answered(executor: Executor, run_id: str, results: list[Result]) -> bool:
    """Requests of the run's other batches do not hold this one up."""
    unanswered = {request.id for request in executor.approvals.list(run_id)}
    return not any(result.id in unanswered for result in results)


def _is_pending(results: list[Result]) -> bool:
    return any(result.status is Status.PENDING for result in results)


def _as_json(result: Result) -> JsonObject:
    return {name: getattr(result, name) for name in Result.__slots__}
