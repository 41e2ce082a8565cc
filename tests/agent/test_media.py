"""Anthropic's calls, and pictures in the form of each API, through the real SDKs."""

import json

import pytest
from anthropic.types import ToolParam, ToolResultBlockParam
from langchain_core.messages import AIMessage, convert_to_messages
from openai.types.chat import ChatCompletionUserMessageParam
from openai.types.responses.response_input_param import FunctionCallOutput
from pydantic import TypeAdapter

from sandbox import Agent, Media, tool
from tests.agent.server import answers, call, calls, failure, say

PNG, PDF = "iVBORw==", "JVBERg=="
POLICY = """
tools:
  calculator: allow
  art.draw: {use: draw, default: allow, runs_in: host, effects: false}
"""


@pytest.fixture
def executor(make_executor):
    @tool
    def draw(at: tuple[float, float] = (0, 0)):
        """Draw."""
        kinds = {b"\x89PNG": "image/png", b"%PDF": "application/pdf", b"<svg/>": "image/svg+xml"}
        return ["A dot.", *(Media(*kind) for kind in kinds.items())]

    return make_executor(POLICY, draw)


def as_the_sdk_types_it(kind, value):
    """What is left of it after the SDK's own type has dropped every field that it does not know."""
    adapter = TypeAdapter(kind)
    return json.loads(json.dumps(adapter.validate_python(value), default=list))


def test_a_loop_on_anthropics_sdk(executor, serve):
    sent = [call("calculator", expression="17*23"), call("art_draw"), call("calculator")]
    model = serve(calls(*sent, text="Let me see."), say("Done."))
    run, tools = executor.start("Go."), executor.schemas("anthropic")
    client, messages = model.anthropic_client(), [{"role": "user", "content": "Go."}]
    while True:
        reply = client.messages.create(model="m", max_tokens=99, messages=messages, tools=tools)
        if not (results := run.execute(reply)):
            break
        messages.append({"role": "assistant", "content": reply.content})
        messages.append({"role": "user", "content": results})

    assert as_the_sdk_types_it(list[ToolParam], tools) == tools
    told = model.requests[1]["messages"][-1]["content"]
    assert as_the_sdk_types_it(list[ToolResultBlockParam], told) == told
    assert [block["is_error"] for block in told] == [False, False, True]
    assert told[0]["content"] == "391"
    text, *media = told[1]["content"]
    assert "A dot." in text["text"]
    assert "image/svg+xml" in text["text"]
    found = [(block["type"], block["source"]["data"]) for block in media]
    assert found == [("image", PNG), ("document", PDF)]


def test_the_last_call_of_a_reply_that_was_cut_off_does_not_run(executor, serve):
    def reply():
        return calls(call("art_draw"), call("art_draw"), finish="length")

    model, asked = serve(reply(), reply()), {"messages": [{"role": "user", "content": "Go."}]}
    dictionaries = [{"name": "art_draw", "args": {}, "id": name} for name in "ab"]
    for whole in (
        model.anthropic_client().messages.create(model="m", max_tokens=9, **asked),
        model.client().chat.completions.create(model="m", **asked),
        AIMessage("", tool_calls=dictionaries, response_metadata={"stop_reason": "max_tokens"}),
    ):
        told = executor.start().execute(whole)
        assert ["A dot." in json.dumps(answer) for answer in told[:2]] == [True, False]


def test_langchains_dictionaries_get_answers_that_it_reads(executor):
    sent = AIMessage("", tool_calls=[{"name": "art_draw", "args": {"at": [1, 2]}, "id": "c"}])
    answer, pictures = convert_to_messages(executor.start().execute(sent.tool_calls))
    assert (answer.type, answer.tool_call_id) == ("tool", "c")
    assert pictures.content_blocks[1]["base64"] == PNG


def test_an_unknown_api_is_named(executor):
    with pytest.raises(ValueError, match="chat, responses or anthropic, not 'gemini'"):
        executor.schemas("gemini")


def test_the_agent_shows_pictures_after_all_answers(executor, serve, mode):
    model = serve(calls(call("art_draw"), call("calculator", expression="1")), say("Done."))
    Agent(executor, model.client(), "m", **mode).run("Go.")

    if mode["api"] == "chat":
        told, kind = model.requests[1]["messages"][-1], ChatCompletionUserMessageParam
    else:
        told, kind = model.requests[1]["input"][-2], FunctionCallOutput
    assert as_the_sdk_types_it(kind, told) == told
    assert f"data:image/png;base64,{PNG}" in json.dumps(told)
    assert f"data:application/pdf;base64,{PDF}" in json.dumps(told)
    assert answers(model.requests[1])[1] == "1"


def test_an_endpoint_that_refuses_pictures_does_not_end_the_conversation(executor, serve, mode):
    model = serve(calls(call("art_draw")), failure(400, "No images."), say("One."), say("Two."))
    agent = Agent(executor, model.client(), "m", **mode)
    reply = agent.resume(agent.run("Go.").run_id, "Again.")

    assert reply.text == "Two."
    requests = list(map(json.dumps, model.requests[1:]))
    assert [PNG in request for request in requests] == [True, False, False]
    assert "left out, since this model's endpoint refused them" in requests[-1]
