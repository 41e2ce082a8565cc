"""A span for each call, under OpenTelemetry's GenAI conventions, if the application uses it."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from sandbox.gate.attempt import Attempt
from sandbox.gate.recorder import Recorder
from sandbox.models import Result, Status
from sandbox.store.records import to_json

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Span:
    def current(self) -> AbstractContextManager[object]:
        return nullcontext()

    def end(self, result: Result | None) -> None:
        """None: the call was interrupted."""


class _Traced(Span):
    def __init__(self, trace: Any, span: Any) -> None:
        self._trace = trace
        self._span = span

    def current(self) -> AbstractContextManager[object]:
        # No exception is recorded: its message may hold arguments.
        current: AbstractContextManager[object] = self._trace.use_span(
            self._span, record_exception=False, set_status_on_exception=False
        )
        return current

    def end(self, result: Result | None) -> None:
        status = "interrupted" if result is None else result.status.value
        self._span.set_attribute("sandbox.status", status)
        if result is not None:
            self._span.set_attribute("sandbox.call.id", result.id)
            self._span.set_attribute("gen_ai.tool.name", result.tool)  # `proceed` learns it late
            self._span.update_name(f"execute_tool {result.tool}")
        if status not in (Status.OK, Status.PENDING):
            self._span.set_attribute("error.type", status)
            self._span.set_status(self._trace.StatusCode.ERROR)
        self._span.end()


_UNTRACED = Span()


def start(attempt: Attempt, recorder: Recorder) -> Span:
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "use_span"):  # absent, or still being imported
        return _UNTRACED
    tool = recorder.tool_name(attempt)
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": recorder.scrub(attempt.sent.provider_id or attempt.id)[:200],
        "gen_ai.conversation.id": attempt.run.id,
    }
    span = _tracer(trace).start_span(f"execute_tool {tool}", attributes=attributes)
    if not span.is_recording():
        return _UNTRACED
    if os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event"):
        span.set_attribute("gen_ai.tool.call.arguments", to_json(recorder.as_logged(attempt)))
    return _Traced(trace, span)


@cache
def _tracer(trace: Any) -> Any:
    return trace.get_tracer("sandbox")
