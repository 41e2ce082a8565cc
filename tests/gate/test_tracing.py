import json
import subprocess
import sys

import pytest

SCRIPT = """
import asyncio, json, sys
from sandbox import Executor, tool

traced = sys.argv[1] == "traced"
if traced:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)

@tool
def greet(name: str, pin: str) -> str:
    "Greet."
    return f"Hello, {name}"

sent = [
    {"id": "a", "function": {"name": "greet", "arguments": '{"name": "zebra", "pin": "9876"}'}},
    {"id": "b", "function": {"name": "greet", "arguments": '{"name": ["zebra"]}'}},
]
with Executor("policy.yaml", [greet]) as executor:
    if traced:
        with trace.get_tracer("app").start_as_current_span("turn"):
            asyncio.run(executor.start().aexecute(sent))
        print(json.dumps([json.loads(span.to_json()) for span in exporter.get_finished_spans()]))
    else:
        executor.start().execute(sent)
        print(json.dumps([name for name in sys.modules if name.startswith("opentelemetry")]))
"""


@pytest.fixture
def script(write_policy, tmp_path):
    write_policy("tools: {greet: {default: allow, runs_in: host, sensitive: [pin]}}")

    def run(mode):
        command = [sys.executable, "-c", SCRIPT, mode]
        return json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=60))

    return run


def test_each_call_is_a_span_below_the_applications_without_arguments(script):
    good, bad, turn = script("traced")
    assert good["name"] == "execute_tool greet"
    assert good["parent_id"] == bad["parent_id"] == turn["context"]["span_id"]
    assert good["attributes"]["gen_ai.operation.name"] == "execute_tool"
    assert good["attributes"]["gen_ai.tool.name"] == "greet"
    assert good["attributes"]["gen_ai.tool.call.id"] == "a"
    assert (good["status"]["status_code"], bad["status"]["status_code"]) == ("UNSET", "ERROR")
    assert bad["attributes"]["error.type"] == "invalid"
    assert "zebra" not in json.dumps([good, bad])


def test_arguments_on_request_are_redacted_as_in_the_log(script, monkeypatch):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
    arguments = script("traced")[0]["attributes"]["gen_ai.tool.call.arguments"]
    assert json.loads(arguments) == {"name": "zebra", "pin": "[redacted]"}


def test_opentelemetry_is_not_imported_for_an_application_that_does_not(script):
    assert script("plain") == []
