"""Gets one result for each call of a step, and holds the model to its `tool_choice`."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from sandbox import withhold
from sandbox.agent.waiting import Waiting
from sandbox.calls import JsonObject, Result, Status, ToolCall
from sandbox.errors import ApprovalError
from sandbox.executor import Executor
from sandbox.gate.attempt import keyed_id
from sandbox.run import Run
from sandbox.store.calls import latest
from sandbox.store.records import ENDED, HELD

_DROPPED = "This call did not run: the user interrupted."
_UNSURE = "The user interrupted. This call may or may not have taken effect."


async def answer(
    run: Run, calls: list[ToolCall], step: JsonObject, waiting: Waiting
) -> list[tuple[ToolCall, Result]]:
    """The step's key makes this safe to repeat, after an approval or a crash."""
    chosen = [call for call in calls if _is_chosen(call, step)]
    results = await waiting.results(run, chosen, step["key"])
    if any(result.status == Status.PENDING for result in results):
        return list(zip(chosen, results, strict=True))
    return await waiting.call(partial(_with_the_rest, run, calls, step, iter(results)))


def drop(
    executor: Executor, run: Run, calls: list[ToolCall], step: JsonObject
) -> list[tuple[ToolCall, Result]]:
    """Say how each call stands, and start none."""
    for request in run.pending:
        with suppress(ApprovalError):  # it has just been answered
            executor.approvals.reject(request.id, "The user interrupted.")
            run.proceed(request.id)

    def standing(position: int) -> Result:
        call_id = keyed_id(run.id, step["key"], position)
        last = latest(executor.store.database.read, call_id)
        if last is None or last.status == HELD:
            return Result(call_id, Status.REJECTED, content=_DROPPED)
        if last.status in ENDED:
            return last.result()
        return Result(call_id, Status.UNKNOWN, content=_UNSURE)

    return _with_the_rest(run, calls, step, map(standing, range(len(calls))))


def _with_the_rest(
    run: Run, calls: list[ToolCall], step: JsonObject, of_chosen: Iterator[Result]
) -> list[tuple[ToolCall, Result]]:
    reason = f"This call did not run. Call {step['choice']} first."
    if step["choice"] == "none":
        reason = "This call did not run: no tools may be used now. Answer in words."
    return [
        (call, next(of_chosen) if _is_chosen(call, step) else withhold.deny(run, call, reason))
        for call in calls
    ]


def _is_chosen(call: ToolCall, step: JsonObject) -> bool:
    return step["choice"] != "none" and step["choice"] in ("auto", "required", call.name)
