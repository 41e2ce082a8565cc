"""Gets one result for each call of a step, and holds the model to its `tool_choice`."""

from collections.abc import Iterator
from functools import partial

from sandbox.agent.waiting import Waiting
from sandbox.gate.attempt import keyed_id
from sandbox.models import JsonObject, Result, Status, ToolCall
from sandbox.run import Run
from sandbox.store import Store
from sandbox.store.calls import drop_request, standing, withdraw
from sandbox.store.records import ENDED, HELD, RUNNING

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
    store: Store, run: Run, calls: list[ToolCall], step: JsonObject
) -> list[tuple[ToolCall, Result]]:
    """Say how each call stands, and start none."""
    ids = (keyed_id(run.id, step["key"], position) for position in range(len(calls)))
    return _with_the_rest(run, calls, step, (_give_up(store, call_id) for call_id in ids))


def _give_up(store: Store, call_id: str) -> Result:
    """An approval goes too, or the model could still use it by asking again."""
    with store.write(durable=True) as writer:
        last = standing(writer.sql, call_id)
        if last is not None and last.status in ENDED:
            drop_request(writer.sql, last.call_id)  # a rejection, which has now reached its run
            return last.result()
        if last is not None and last.status == RUNNING:
            return Result(last.call_id, Status.UNKNOWN, content=_UNSURE)
        if last is not None and last.status != HELD:
            withdraw(writer, last, {"content": _DROPPED})
    return Result(call_id, Status.REJECTED, content=_DROPPED)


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
