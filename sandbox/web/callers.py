"""The HTTP API for callers. Handlers send finished JSON: `response_model` only documents it."""

import asyncio
import threading
import time
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, Request, Response

from sandbox.errors import RunError
from sandbox.executor import Executor
from sandbox.models import JsonObject, Result, Status
from sandbox.store.tokens import Role, Tokens
from sandbox.tools.wire import read_tool_calls, schemas_for, tool_messages
from sandbox.web import bodies
from sandbox.web.access import require
from sandbox.web.problems import Problem, RequestLimit, json_response
from sandbox.web.runs import OpenRuns

MAX_BATCH = 128
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 1.0  # seconds between looks at a run that waits for approval

_KEY = "New for each turn of the model, and the same when you repeat a request."

Key = Annotated[
    str, Header(alias="Idempotency-Key", min_length=1, max_length=200, description=_KEY)
]


router = APIRouter(prefix="/v1", tags=["callers"], responses=bodies.ERRORS)


class CallerAccess:
    """A caller's token, and what the server shares among all callers."""

    def __init__(self, request: Request) -> None:
        state = request.app.state
        self.request = request
        self.token = require(request, Role.CALLER)
        self.tokens: Tokens = state.tokens
        self.executor: Executor = state.executor
        self.runs: OpenRuns = state.runs
        self.waiting: RequestLimit = state.waiting
        self.stopping: threading.Event = state.stopping


async def _caller(request: Request) -> CallerAccess:  # async, so that it takes no thread
    return CallerAccess(request)


Caller = Annotated[CallerAccess, Depends(_caller)]


@router.post("/runs/{run_id}/tool-calls", response_model=bodies.Replies)
async def execute(caller: Caller, run_id: str, batch: bodies.ToolCalls, key: Key) -> Response:
    """Put a model's tool calls through the gate. The same key never runs a tool twice."""
    run = await caller.runs.get(caller.token, run_id, batch.secrets)
    in_force = partial(caller.tokens.is_in_force, caller.token)
    sent = read_tool_calls(batch.tool_calls)
    if len(sent) > MAX_BATCH:
        raise Problem(422, f"A request takes at most {MAX_BATCH} calls.")
    deadline, pause = time.monotonic() + batch.wait, FIRST_PAUSE
    # For a lone call, the guard has only just checked the token.
    results = await run.aresults(sent, key=key, permitted=in_force if len(sent) > 1 else None)
    while _is_pending(results) and (left := deadline - time.monotonic()) > 0:
        with caller.waiting:
            await asyncio.sleep(min(pause, left))
            pause = min(2 * pause, LONGEST_PAUSE)
            if caller.stopping.is_set() or await caller.request.is_disconnected():
                break
            answered = await asyncio.to_thread(_is_answered, caller.executor, run.id, results)
        if answered:
            results = await run.aresults(sent, key=key, permitted=in_force)
    return json_response(
        {
            "messages": tool_messages(sent, results),
            "results": list(map(_as_json, results)),
            "pending": _is_pending(results),
        }
    )


@router.get("/tools", response_model=bodies.Tools)
async def list_tools(
    caller: Caller, api: Literal["chat", "responses", "anthropic"] = "chat"
) -> Response:
    """The tools that the policy offers, as a model's `tools`."""
    return json_response({"tools": schemas_for(api, caller.executor.schemas())})


@router.post("/runs", response_model=bodies.RunInfo, status_code=201)
async def start_run(caller: Caller, new: bodies.NewRun) -> Response:
    """Begin a conversation."""
    run = await caller.runs.start(caller.token, new.prompt, new.context, new.secrets)
    return json_response({"id": run.id, "context": run.context, "pending": []}, 201)


@router.get("/runs/{run_id}", response_model=bodies.RunInfo)
async def get_run(caller: Caller, run_id: str) -> Response:
    """A run's context, and its calls that wait."""
    run = await caller.runs.get(caller.token, run_id)
    pending = await asyncio.to_thread(lambda: list(map(_as_json, run.pending)))
    return json_response({"id": run.id, "context": run.context, "pending": pending})


@router.post("/runs/{run_id}/texts", status_code=204)
async def add_text(caller: Caller, run_id: str, new: bodies.NewText) -> None:
    """Tell the gate what else the model is shown."""
    run = await caller.runs.get(caller.token, run_id, new.secrets)
    add = run.add_user_message if new.source == "user" else run.add_untrusted
    await asyncio.to_thread(add, new.text)


@router.post("/runs/{run_id}/calls/{call_id}/proceed", response_model=Result)
async def proceed(
    caller: Caller, run_id: str, call_id: str, sent: bodies.InRun | None = None
) -> Response:
    """Run one waiting call if it has been approved. Otherwise, say how it stands."""
    run = await caller.runs.get(caller.token, run_id, sent.secrets if sent else None)
    try:
        return json_response(_as_json(await run.aproceed(call_id)))
    except RunError as error:
        raise Problem(404, str(error)) from None


@router.post("/runs/{run_id}/close", status_code=204)
async def close_run(caller: Caller, run_id: str) -> None:
    """End the run's processes on this replica, and forget its secrets."""
    run = await caller.runs.get(caller.token, run_id)
    caller.runs.forget(caller.token, run_id)
    await asyncio.to_thread(run.close)


def _is_answered(executor: Executor, run_id: str, results: list[Result]) -> bool:
    """Requests of the run's other batches do not hold this one up."""
    unanswered = {request.id for request in executor.approvals.list(run_id)}
    return not any(result.id in unanswered for result in results)


def _is_pending(results: list[Result]) -> bool:
    return any(result.status is Status.PENDING for result in results)


def _as_json(result: Result) -> JsonObject:
    fields = {name: getattr(result, name) for name in Result.__slots__}
    return fields | {"media": [each.to_json() for each in result.media]}
