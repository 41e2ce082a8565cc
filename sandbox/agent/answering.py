"""Gets one result for each call of a step, and holds the model to its `tool_choice`."""

from collections.abc import Iterator
from functools import partial

from sandbox.agent.waiting import Waiting
from sandbox.models import JsonObject, Result, Status, ToolCall
from sandbox.run import Run


async def answer(
    run: Run, calls: list[ToolCall], step: JsonObject, waiting: Waiting
) -> list[tuple[ToolCall, Result]]:
    """The step's key makes this safe to repeat, after an approval or a crash."""
    chosen = [call for call in calls if _is_chosen(call, step)]
    results = await waiting.results(run, chosen, step["key"])
    if any(result.status == Status.PENDING for result in results):
        return list(zip(chosen, results, strict=True))
    return await waiting.call(partial(_with_the_rest, run, calls, step, iter(results)))


def drop(run: Run, calls: list[ToolCall], step: JsonObject) -> list[tuple[ToolCall, Result]]:
    """Say how each call stands, and start none."""
    return _with_the_rest(run, calls, step, map(partial(run.drop, step["key"]), range(len(calls))))


def _with_the_rest(
    run: Run, calls: list[ToolCall], step: JsonObject, of_chosen: Iterator[Result]
) -> list[tuple[ToolCall, Result]]:
    reason = f"This call did not run. Call {step['choice']} first."
    if step["choice"] == "none":
        reason = "This call did not run: no tools may be used now. Answer in words."
    return [
        (call, next(of_chosen) if _is_chosen(call, step) else run.deny(call, reason))
        for call in calls
    ]


def _is_chosen(call: ToolCall, step: JsonObject) -> bool:
    return step["choice"] != "none" and step["choice"] in ("auto", "required", call.name)
