from typing import get_args

import pytest
from anthropic.types.beta import BetaContentBlock
from langchain_core.messages import AIMessage
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseOutputItem

from sandbox.models import Result, Status, ToolCall
from sandbox.tools.wire import read_tool_calls, tool_message
from tests.agent.server import call

RESULT = Result("ours", Status.OK, content="text")


def test_sdk_objects_and_dicts_read_alike():
    custom = {"id": "2", "type": "custom", "custom": {"name": "b", "input": "free text"}}
    items = [{**call("a", "{}"), "id": "1"}, custom]
    objects = ChatCompletionMessage(role="assistant", tool_calls=items).tool_calls
    wanted = [ToolCall("a", "{}", "1"), ToolCall("b", "free text", "2")]
    assert read_tool_calls(items) == read_tool_calls(objects) == wanted


@pytest.mark.parametrize("item", [None, 5, "x", {}, [], {"function": 5}, {"function": {"name": 5}}])
def test_an_unreadable_call_still_gets_an_answer(item):
    (read,) = read_tool_calls([item])
    assert tool_message(read, RESULT) == {"role": "tool", "tool_call_id": "", "content": "text"}


def test_each_call_of_the_responses_api_is_answered_in_its_own_form():
    output = [
        {"type": "reasoning", "id": "r"},
        {"type": "function_call", "id": "item", "call_id": "1", "name": "a", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "b", "input": "x"},
    ]
    assert [tool_message(read, RESULT) for read in read_tool_calls(output)] == [
        {"type": "function_call_output", "call_id": "1", "output": "text"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "text"},
    ]


def test_a_call_that_the_responses_api_marks_incomplete_does_not_run(executor, effects):
    item = {"type": "function_call", "name": "note", "call_id": "c", "arguments": ""}
    run = executor.start()
    run.execute([{**item, "status": "incomplete"}])
    assert effects() == []
    run.execute([{**item, "status": "completed"}])
    assert effects() == ["nothing"]


NOTE = {"name": "note", "id": "c"}


@pytest.mark.parametrize(
    "sent",
    [
        [{"type": "text", "text": "On it."}, {**NOTE, "type": "tool_use", "input": {"text": "a"}}],
        [{**NOTE, "type": "tool_call", "args": {"text": "a"}}],
        AIMessage("", tool_calls=[{**NOTE, "args": {"text": "a"}}]),
        {"type": "message", "content": [{**NOTE, "type": "tool_use", "input": {"text": "a"}}]},
        ChatCompletionMessage(role="assistant", tool_calls=[call("note", text="a")]),
        {"choices": [{"message": {"role": "assistant", "tool_calls": [call("note", text="a")]}}]},
        {"output": [{**NOTE, "type": "function_call", "arguments": '{"text": "a"}'}]},
        iter([call("note", text="a")]),
    ],
)
def test_a_call_is_found_in_each_usual_shape(executor, effects, sent):
    [answer] = executor.start().execute(sent)
    assert (answer.get("content") or answer["output"], effects()) == ("noted a", ["a"])


@pytest.mark.parametrize(
    "item",
    [
        {"type": "tool-call", "toolCallId": "c", "toolName": "note", "input": {}},
        {"type": "invocation", "name": "note", "parameters": {}},
        {"functionCall": {"name": "note", "args": {}}},
    ],
)
def test_a_call_of_an_unknown_shape_is_refused_and_not_passed_over(executor, effects, caplog, item):
    [answer] = executor.start().execute([item])
    assert "no tool" in answer["content"]
    assert "no form that is known" in caplog.text
    assert effects() == []


def test_nothing_else_in_a_reply_is_taken_for_a_call():
    found = set()
    for union in (ResponseOutputItem, BetaContentBlock):
        for model in get_args(get_args(union)[0]):
            [kind] = get_args(model.model_fields["type"].annotation)
            if read_tool_calls([{**dict.fromkeys(model.model_fields, "x"), "type": kind}]):
                found.add(kind)
    assert found == {"function_call", "custom_tool_call", "tool_use"}
    assert read_tool_calls(ChatCompletionMessage(role="assistant", content="Done.")) == []
