import pytest
from openai.types.chat import ChatCompletionMessage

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
