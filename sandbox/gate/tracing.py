"""A span for each call, under OpenTelemetry's GenAI conventions, if the application uses it."""

import os
from collections.abc import Iterator
from functools import cache
from typing import Any

from sandbox.gate.pipeline import Pipeline
from sandbox.gate.states import Received, Waiting
from sandbox.models import Result, Status
from sandbox.store.records import to_json

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def traced(trace: Any, pipeline: Pipeline, state: Received | Waiting) -> Iterator[Result | None]:
    """`pipeline.take(state)`, within a span."""
    recorder = pipeline.recorder
    tool = recorder.tool_name(state) if isinstance(state, Received) else ""
    provider_id = state.sent.provider_id if isinstance(state, Received) else None
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": recorder.scrub(provider_id or state.id)[:200],
        "gen_ai.conversation.id": state.run.id,
    }
    span = _tracer(trace).start_span(f"execute_tool {tool}", attributes=attributes)
    captures = os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event")
    if captures and isinstance(state, Received) and span.is_recording():
        span.set_attribute("gen_ai.tool.call.arguments", to_json(recorder.as_logged(state)))
    steps, result = pipeline.take(state), None
    try:
        if (result := next(steps)) is None:
            yield None
            # No exception is recorded: its message may hold arguments.
            with trace.use_span(span, record_exception=False, set_status_on_exception=False):
                result = next(steps)
    finally:
        status = "interrupted" if result is None else result.status.value
        span.set_attribute("sandbox.status", status)
        if result is not None:
            span.set_attribute("sandbox.call.id", result.id)
            span.set_attribute("gen_ai.tool.name", result.tool)  # `proceed` learns it late
            span.update_name(f"execute_tool {result.tool}")
        if status not in (Status.OK, Status.PENDING):
            span.set_attribute("error.type", status)
            span.set_status(trace.StatusCode.ERROR)
        span.end()
    yield result


@cache
def _tracer(trace: Any) -> Any:
    return trace.get_tracer("sandbox")
