"""The ways in which "OpenAI-compatible" endpoints differ, through the real SDK."""

import json
import socket

import openai
import pytest

from sandbox import Agent
from sandbox.errors import ModelError
from tests.agent import forms
from tests.agent.server import Raw, answers, call, calls, deltas, failure, say

SIGNATURE = {"google": {"thought_signature": "c2lnbmVk"}}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("reasoning", ["先算 aaaaaaaaa", ""])
def test_extra_fields_go_back_unchanged_also_after_resume(talk, executor, stream, reasoning):
    signed = {**call("send", text="hi"), "extra_content": SIGNATURE}
    first = calls(signed, reasoning_content=reasoning)
    agent, model = talk(first, say("Sent."), stream=stream)
    reply = agent.run("Send hi.")
    executor.approvals.approve(reply.pending[0].id)
    Agent(executor, model.client(), "m", stream=stream).resume(reply.run_id)
    assert model.requests[1]["messages"][1] == first.fields


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_items_go_back_in_the_responses_api(talk, stream):
    first = calls(call("note"), reasoning_content="sealed")
    agent, model = talk(first, say("Done."), api="responses", stream=stream)
    agent.run("Go.")
    assert model.requests[1]["input"][1:3] == forms.Responses.body(first)["output"]
    assert model.requests[1]["store"] is False


def test_a_signed_block_that_is_streamed_in_pieces_goes_back_whole(talk):
    block = {"type": "reasoning.text", "format": "v1", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "x", "index": 0}
    pieces = [{**block, "text": "so"}, {**block, "text": "so"}, {**block, "signature": "S"}, sealed]
    stream = deltas(
        *({"role": "assistant", "reasoning_details": [piece]} for piece in pieces),
        {"tool_calls": [call("note")]},
        {"tool_calls": [{"extra_content": SIGNATURE}]},
    )
    agent, model = talk(stream, say("Done."), stream=True)
    agent.run("Go.")
    sent = model.requests[1]["messages"][1]
    assert sent["reasoning_details"] == [{**block, "text": "soso", "signature": "S"}, sealed]
    assert sent["tool_calls"][0]["extra_content"] == SIGNATURE


@pytest.mark.parametrize("call_id", [None, "", "call_0", 7])
def test_missing_and_repeated_ids(talk, mode, effects, call_id):
    a, b, c = ({**call("note", text=text), "id": call_id} for text in "abc")
    agent, model = talk(calls(a, b), calls(c), say("Done."), **mode)
    assert agent.run("Go.").text == "Done."
    assert effects() == ["a", "b", "c"]
    assert answers(model.requests[-1]) == ["noted a", "noted b", "noted c"]


@pytest.mark.parametrize("finish", ["stop", None, "function_call"])
def test_calls_run_whatever_the_finish_reason(talk, mode, effects, finish):
    agent, _ = talk(calls(call("note"), finish=finish), say("Done.", finish="tool_calls"), **mode)
    assert agent.run("Go.").text == "Done."
    assert effects() == ["nothing"]


def piece(arguments, name=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


A, B = '{"text": "a"}', '{"text": "b"}'
STREAMS = {
    "no index": [piece(A, "note", id="1"), piece(B[:4], "note", id="2"), piece(B[4:])],
    "index always 0": [piece(A, "note", index=0, id="1"), piece(B, "note", index=0, id="2")],
    "index always 0, no ids": [piece(A, "note", index=0, id=""), piece(B, "note", index=0, id="")],
    "index always 0, name first": [
        *(piece("", "note", index=0), piece(A, index=0)),
        *(piece("", "note", index=0), piece(B, index=0)),
    ],
    "interleaved": [
        *(piece(A[:4], "note", index=1, id="1"), piece(B[:4], "note", index=2, id="2")),
        *(piece(A[4:], index=1), piece(B[4:], index=2)),
    ],
    "a new index and id for each piece": [
        *(piece(A[:4], "note", index=0, id="1"), piece(A[4:], index=1, id="2")),
        piece(B, "note", index=2, id="3"),
    ],
    "name in each piece": [
        *(piece(part, "note", index=0, id="1") for part in [*A, ""]),
        piece(B, "note", index=1, id="2"),
    ],
    "name in pieces": [
        *(piece("", "no", index=0, id="1"), piece("", "te", index=0), piece(A, index=0)),
        piece(B, "note", index=1, id="2"),
    ],
    "id before the name": [
        *(piece("", index=0, id="1"), piece(A, "note", index=0)),
        *(piece("", index=1, id="2"), piece(B, "note", index=1)),
    ],
    "placeholder first": [
        *(piece("{}", "note", index=0, id="1"), piece(A, index=0)),
        piece(B, "note", index=1, id="2"),
    ],
    "whole call again at the end": [
        *(piece(A[:4], "note", index=0, id="1"), piece(A[4:], index=0)),
        *(piece(B, "note", index=1, id="2"), piece(A, "note", index=0, id="1")),
    ],
}


@pytest.mark.parametrize("name", STREAMS)
def test_calls_are_joined_from_odd_streams(talk, effects, name):
    agent, _ = talk(deltas(*STREAMS[name]), say("Done."), stream=True)
    assert [result.status for result in agent.run("Go.").results] == ["ok", "ok"]
    assert effects() == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "effect"),
    [
        ({"text": "a"}, "a"),
        (json.dumps(A), "a"),
        (f"```json\n{A}\n```", "a"),
        ("", "nothing"),
        ("null", "nothing"),
    ],
)
def test_unambiguous_shapes_of_arguments_run(talk, mode, effects, arguments, effect):
    agent, _ = talk(calls(call("note", arguments)), say("Done."), **mode)
    agent.run("Go.")
    assert effects() == [effect]


@pytest.mark.parametrize(
    "arguments",
    [
        A[:-1],
        A + B,
        "{'text': 'a'}",
        f"[{A}]",
        json.dumps(json.dumps(A)),
        '{"text": "\ud800"}',
        5,
        {"pause": float("nan")},
    ],
    ids=ascii,
)
def test_other_arguments_neither_run_nor_enter_the_history(talk, mode, effects, arguments):
    agent, model = talk(calls(call("note", arguments)), say("Sorry."), **mode)
    assert agent.run("Go.").results[0].status == "invalid"
    assert effects() == []
    assert '"arguments": "{}"' in json.dumps(model.requests[1])


@pytest.mark.parametrize("arguments", ["", "{}", '{"text": "closed by the serv"}', {"text": "b"}])
def test_the_call_that_a_reply_was_cut_off_in_does_not_run(talk, mode, effects, arguments):
    cut = calls(call("note", A), call("note", arguments), finish="length")
    agent, _ = talk(cut, say("Sorry."), **mode)
    assert [result.status for result in agent.run("Go.").results] == ["ok", "invalid"]
    assert effects() == ["a"]


def test_odd_names_and_text_do_not_end_the_conversation(talk, mode):
    agent, _ = talk(calls(call("a b.<|x|>"), call(""), text="\ud83d"), say("Sorry."), **mode)
    reply = agent.run("Go.")
    assert (reply.text, len(reply.results)) == ("Sorry.", 2)


NOTE = piece(A, "note", index=0, id="1")
FAULTS = {
    "rate limit": failure(429, "Slow down"),
    "server error": failure(503, "Overloaded"),
    "error with status 200": failure(200, "Upstream failed"),
    "hang-up": deltas(NOTE, done=False, hang_up=True),
    "stream ends early": deltas(NOTE, done=False),
    "error in the stream": Raw(events=[*deltas(NOTE).events[:1], {"error": "Busy"}, "[DONE]"]),
    "garbage in the stream": Raw(events=["{not json"]),
    "a web page": Raw("<html>"),
    "no choices": Raw({"choices": []}),
    "empty": say(" "),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("reason", ["abort", "error", "insufficient_system_resource"])
def test_a_reply_that_the_server_gave_up_is_asked_for_again(talk, effects, stream, reason):
    replies = calls(call("note", ""), finish=reason), say("Hal", finish=reason), say("Done.")
    agent, _ = talk(*replies, stream=stream)
    assert (agent.run("Go.").text, effects()) == ("Done.", [])


@pytest.mark.parametrize("status", ["incomplete", "failed", "cancelled"])
def test_a_response_that_the_server_gave_up_is_asked_for_again(talk, effects, status):
    body = forms.Responses.body(calls(call("note", "")))
    agent, _ = talk(Raw({**body, "status": status}), say("Done."), api="responses")
    assert (agent.run("Go.").text, effects()) == ("Done.", [])


def test_an_absurd_token_count_is_no_crash(talk):
    body = '{"choices": [{"message": {"content": "Hi."}}], "usage": {"prompt_tokens": 1e999}}'
    agent, _ = talk(Raw(body), say("Done."))
    assert agent.run("Go.").text == "Done."


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_fault_is_retried_and_runs_nothing_twice(talk, mode, effects, fault):
    replies = FAULTS[fault], calls(call("note", A)), FAULTS[fault], say("Done.")
    agent, _ = talk(*replies, **mode)
    assert agent.run("Go.").text == "Done."
    assert effects() == ["a"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_a_lasting_fault_ends_in_one_line_and_the_run_can_go_on(talk, effects, fault):
    agent, model = talk(calls(call("note", B)), forever=FAULTS[fault], stream=True)
    run = agent.start("Go.")
    with pytest.raises(ModelError, match=rf"^.*{model.url}.*\n.*Agent.resume\('{run.id}'\).*$"):
        agent.resume(run)
    assert len(model.requests) == 4
    model.forever = say("Done.")
    assert agent.resume(run.id).text == "Done."
    assert effects() == ["b"]


@pytest.mark.parametrize(
    "error",
    [
        failure(400, "Too long", code="context_length_exceeded"),
        failure(400, "request (6010 tokens) exceeds the available context size (4096 tokens)"),
        Raw([{"error": {"message": "The input exceeds the maximum number of tokens"}}], 400),
        Raw(events=[{"error": {"message": "This model's maximum context length is 8 tokens"}}]),
    ],
)
def test_an_overfull_context_is_named_and_not_retried(talk, error):
    agent, model = talk(error)
    with pytest.raises(ModelError, match="no longer fits the model's context"):
        agent.run("Go.")
    assert len(model.requests) == 1


def test_a_refused_key_is_not_quoted(talk):
    agent, _ = talk(failure(401, "Incorrect API key: scripted-key"))
    with pytest.raises(ModelError, match=r"401: Incorrect API key: \[API key\]. Check the API key"):
        agent.run("Go.")


def test_a_dead_endpoint_is_named(executor):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        client = openai.OpenAI(base_url=url, api_key="k", max_retries=0)
        with client, pytest.raises(ModelError, match=f"Cannot reach {url}"):
            Agent(executor, client, "m").run("Go.")


@pytest.mark.parametrize(
    ("refusal", "text"),
    [
        (calls(call("note"), refusal="No."), "No."),
        (calls(call("note"), finish="content_filter"), ""),
    ],
)
def test_a_refusal_runs_nothing_and_the_conversation_goes_on(talk, mode, effects, refusal, text):
    agent, _ = talk(refusal, say("Hello."), **mode)
    reply = agent.run("Go.")
    assert (reply.status, reply.text, effects()) == ("refused", text, [])
    assert agent.resume(reply.run_id, "Hello?").text == "Hello."


def test_the_token_limit_is_reported(talk, mode):
    agent, _ = talk(say("Once upon", finish="length"), say("", finish="length"), **mode)
    assert agent.run("Go.").status == "cut_off"
    with pytest.raises(ModelError, match="token limit"):
        agent.run("Go.")


def test_a_server_may_answer_in_one_piece_when_asked_for_a_stream(talk):
    agent, _ = talk(Raw(forms.Chat.body(say("Hello."))), stream=True)
    assert agent.run("Go.").text == "Hello."


@pytest.mark.parametrize("stream", [False, True])
def test_gemini_adds_the_cause_to_its_finish_reason(talk, effects, stream):
    malformed = calls(call("note", ""), finish="function_call_filter: MALFORMED_FUNCTION_CALL")
    filtered = calls(call("note"), text="Hal", finish="content_filter: PROHIBITED_CONTENT")
    agent, _ = talk(malformed, filtered, stream=stream)
    assert (agent.run("Go.").status, effects()) == ("refused", [])


@pytest.mark.parametrize("client_kind", ["client", "async_client"])
def test_a_hang_up_after_the_end_mark_loses_no_reply(serve, executor, client_kind):
    model = serve(deltas({"content": "Hello."}, hang_up=True))
    client = getattr(model, client_kind)(max_retries=0)
    assert Agent(executor, client, "m", stream=True).run("Go.").text == "Hello."


def test_a_reply_that_used_up_its_tokens_is_cut_off_whatever_the_server_says(talk, mode, effects):
    replies = calls(call("note", A), call("note", "")), say("Once upon")
    agent, _ = talk(*replies, max_tokens=forms.OUTPUT_TOKENS, **mode)
    assert (agent.run("Go.").status, effects()) == ("cut_off", ["a"])


def agent_for(host, executor, model, **options):
    """An agent that was set up for `host`. Its requests go to the scripted server."""
    client = model.client()
    client.base_url = f"https://{host}/v1"
    agent = Agent(executor, client, "m", **options)
    client.base_url = model.url
    return agent


@pytest.mark.parametrize(
    ("host", "options", "field"),
    [
        ("api.openai.com", {}, "input"),
        ("eu.api.openai.com", {}, "input"),
        ("api.openai.com", {"api": "chat"}, "messages"),
        ("api.openai.com", {"options": {"seed": 1}}, "messages"),
        ("other.test", {}, "messages"),
    ],
)
def test_openai_itself_gets_the_responses_api(serve, executor, host, options, field):
    model = serve(calls(call("note", text="a")), say("Done."))
    assert agent_for(host, executor, model, **options).run("Go.").text == "Done."
    assert all(field in request for request in model.requests)


def test_a_run_stays_with_the_api_that_it_began_in(serve, executor):
    model = serve(say("Done."))
    run = agent_for("api.openai.com", executor, model, api="chat").start("Go.")
    assert agent_for("api.openai.com", executor, model).resume(run.id).text == "Done."
    assert "messages" in model.requests[0]
