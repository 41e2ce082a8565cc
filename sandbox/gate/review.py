"""Judging a waiting request again, without running it: after an edit, and after a deploy."""

import logging
from contextlib import suppress

from sandbox.approvals import Approvals
from sandbox.approvals.binding import StoredRequest
from sandbox.errors import Refusal, SandboxError
from sandbox.gate.consent import edit_refused
from sandbox.gate.pipeline import Pipeline
from sandbox.gate.states import Judged, Received, RunState
from sandbox.models import JsonObject, ToolCall, Verdict
from sandbox.scope import Scope
from sandbox.store import Store, calls, requests

log = logging.getLogger("sandbox.approvals")


def judge_edit(pipeline: Pipeline, stored: StoredRequest, edit: JsonObject) -> JsonObject | None:
    describer, request = pipeline.consent.describer, stored.request
    if stored.content.policy != describer.policy_id or not describer.still_fits(stored):
        return None
    try:
        state = _judged(pipeline, stored, edit, RunState(request.run_id, request.context))
    except Refusal as refusal:
        raise edit_refused(stored, edit, refusal) from None
    if state.decision.verdict is Verdict.DENY:
        raise edit_refused(stored, edit, Refusal(state.decision.reason), state)
    return describer.edit(state, stored)


def review_waiting(store: Store, pipeline: Pipeline) -> None:
    """Mark the requests that this policy would not run, so that their approvers see it."""
    describer = pipeline.consent.describer
    rows = requests.all_unanswered(store)
    ours = (row for row in rows if describer.policy_id in row.private)
    try:
        older = [row.call_id for row in ours if describer.version not in row.private]
        for stored in Approvals(store).stored(older):
            void = _objection(pipeline, stored)
            void = void and pipeline.recorder.scrub(f"The policy in force would not run it. {void}")
            if void != stored.content.void:
                row, version = stored.row, describer.version
                changed = stored.changed(row.status, row.edited, void=void, version=version)
                with suppress(calls.Overtaken):
                    changed.save(store, "review", {"void": void is not None})
    except SandboxError as error:  # each call is judged again before it runs in any case
        log.error("The waiting requests could not all be reviewed: %s", error)


def _objection(pipeline: Pipeline, stored: StoredRequest) -> str | None:
    request, judge = stored.request, pipeline.registry.judge
    if not pipeline.consent.describer.still_fits(stored):
        return "The tool or its grants have changed."
    if pipeline.registry.offers[request.tool].in_copy:
        return None  # judging it could make a copy of the working folder
    # Only the rules count here, since reading every waiting run would slow the start.
    run = RunState(request.run_id, request.context)
    run.memory = judge, judge.memory(run.context, lambda _: ())
    try:
        decision = _judged(pipeline, stored, request.arguments, run).decision
    except Refusal as refusal:
        return str(refusal)
    return " ".join(decision.why) if decision.verdict is Verdict.DENY else None


def _judged(pipeline: Pipeline, stored: StoredRequest, sent: JsonObject, run: RunState) -> Judged:
    call = ToolCall(stored.request.tool, sent)
    return pipeline.judged(Received(stored.request.id, run, call, Scope(), approval=stored))
