"""Judging a waiting request again, without running it: after an edit, and after a deploy."""

from contextlib import suppress
from dataclasses import replace

from sandbox.approvals import Approvals
from sandbox.approvals.binding import StoredRequest
from sandbox.errors import Refusal
from sandbox.gate.consent import edit_refused
from sandbox.gate.pipeline import Pipeline
from sandbox.gate.states import Judged, Received, RunState
from sandbox.models import JsonObject, ToolCall, Verdict
from sandbox.scope import Scope
from sandbox.store import Store, calls, requests


def judge_edit(
    pipeline: Pipeline, stored: StoredRequest, arguments: JsonObject
) -> JsonObject | None:
    if stored.content.policy != pipeline.consent.policy_id or not pipeline.consent.holds(stored):
        return None
    try:
        state = _judged(pipeline, stored, arguments)
    except Refusal as refusal:
        raise edit_refused(stored, arguments, refusal, ()) from None
    if state.decision.verdict is Verdict.DENY:
        raise edit_refused(stored, arguments, Refusal(state.decision.reason), state.decision.why)
    return pipeline.consent.shown_for_edit(state, stored)


def review_waiting(store: Store, pipeline: Pipeline) -> None:
    """Mark the requests that this policy would not run, so that their approvers see it."""
    if not requests.unanswered(store.read, {}, limit=1):
        return
    version = pipeline.consent.version
    older = requests.of_other_versions(store, pipeline.consent.policy_id, version)
    for stored in Approvals(store).stored(older):
        try:
            state = _judged(pipeline, stored, stored.request.arguments, remembers=False)
            if state.decision.verdict is Verdict.DENY:
                raise Refusal(" ".join(state.decision.why))
            void = None
        except Refusal as refusal:
            void = pipeline.recorder.scrub(f"The policy in force would not run it. {refusal}")
        with suppress(calls.Overtaken):
            if void != stored.content.void:
                changed = stored.changed(
                    stored.row.status, stored.row.edited, void=void, version=version
                )
                changed.save(store, "review", {"void": void is not None})


def _judged(
    pipeline: Pipeline, stored: StoredRequest, arguments: JsonObject, remembers: bool = True
) -> Judged:
    request, judge = stored.request, pipeline.registry.judge
    run = RunState(request.run_id, request.context)
    if not remembers:  # reading every waiting run would slow the start
        run = replace(run, memory=(judge, judge.memory(run.context, lambda _: ())))
    sent = ToolCall(request.tool, arguments)
    return pipeline.judged(Received(request.id, run, sent, Scope(), approval=stored))
