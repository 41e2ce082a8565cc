import asyncio
import threading

import pytest

from sandbox import Agent
from sandbox.agent import Listener, TokenUsage
from sandbox.agent.history import History
from sandbox.errors import RunError
from sandbox.store import runs
from sandbox.tools.wire import responses_schemas
from tests.agent.server import answers, call, calls, say


def sum_script():
    both = calls(call("calculator", expression="17*23"), call("note", text="你好"))
    return both, say("结果是 391。")


class Recorder(Listener):
    def __init__(self):
        self.pieces = []

    def on_text(self, text):
        self.pieces.append(text)


def test_a_conversation_with_several_calls_in_a_turn(talk, mode):
    heard = Recorder()
    agent, model = talk(*sum_script(), system="Be brief.", listener=heard, **mode)
    reply = agent.run("17*23?")
    assert (reply.status, reply.text, reply.tokens) == ("done", "结果是 391。", TokenUsage(20, 6))
    product, noted = answers(model.requests[1])
    assert "391" in product
    assert noted == "noted 你好"
    assert reply.messages[0] == {"role": "system", "content": "Be brief."}
    assert heard.pieces == (["结果是", " 39", "1。"] if mode["stream"] else ["结果是 391。"])


@pytest.mark.parametrize("client_kind", ["sync", "async"])
def test_arun_takes_either_client(serve, executor, mode, effects, client_kind):
    model = serve(*sum_script())

    async def main():
        async with model.async_client() as client:
            client = model.client() if client_kind == "sync" else client
            return await Agent(executor, client, "m", **mode).arun("17*23?")

    assert asyncio.run(main()).text == "结果是 391。"
    assert effects() == ["你好"]


def test_run_takes_an_async_client_again_and_again(serve, executor, mode):
    model = serve(*sum_script(), *sum_script())
    client = model.async_client(max_retries=0, default_headers={"Connection": "close"})
    agent = Agent(executor, client, "m", **mode)
    assert [agent.run("17*23?").text for _ in range(2)] == ["结果是 391。"] * 2


def test_run_works_inside_an_event_loop_as_in_a_notebook(talk):
    agent, _ = talk(*sum_script())

    async def cell():
        return agent.run("17*23?")

    assert asyncio.run(cell()).text == "结果是 391。"


def test_request_options_reach_the_endpoint(talk, mode):
    options = {"top_k": 5, "extra_body": {"thinking": {"type": "enabled"}}, "timeout": 9}
    agent, model = talk(say("Hi."), temperature=0, max_tokens=7, options=options, **mode)
    agent.run("Hi.")
    limit = "max_tokens" if mode["api"] == "chat" else "max_output_tokens"
    wanted = {"temperature": 0, limit: 7, "top_k": 5, "thinking": {"type": "enabled"}}
    assert wanted.items() <= model.requests[0].items()
    assert "timeout" not in model.requests[0]


def test_gemini_s_own_extra_body_reaches_it(talk):
    inner = {"google": {"thinking_config": {"include_thoughts": True}}}
    agent, model = talk(say("Hi."), options={"extra_body": {"extra_body": inner}})
    agent.run("Hi.")
    assert model.requests[0]["extra_body"] == inner


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "calculater"}, "Did you mean 'calculator'"),
        ({"api": "completions"}, "'chat' or 'responses'"),
        ({"max_steps": 0}, "at least 1"),
        ({"options": {"tools": []}}, "sets 'tools' itself"),
        ({"options": {"extra_headers": 5}}, "extra_headers must be an object"),
        ({"options": {"timeout": "9s"}}, "number of seconds"),
    ],
)
def test_wrong_settings_are_named(talk, options, message):
    with pytest.raises(ValueError, match=message):
        talk(**options)


def test_tool_choice_none_holds_against_a_model_that_ignores_it(talk, mode, effects):
    agent, model = talk(calls(call("note")), say("Fine."), tool_choice="none", **mode)
    reply = agent.run("Go.")
    assert (reply.text, reply.results[0].status, effects()) == ("Fine.", "denied", [])
    assert [request["tool_choice"] for request in model.requests] == ["none", "none"]


def test_tool_choice_required_is_enforced_and_then_released(talk, mode, effects):
    replies = say("No need."), calls(call("note")), say("Done.")
    agent, model = talk(*replies, tool_choice="required", **mode)
    assert (agent.run("Go.").text, effects()) == ("Done.", ["nothing"])
    assert [r.get("tool_choice") for r in model.requests] == ["required", "required", None]


def test_a_named_tool_is_the_only_one_until_it_is_called(talk, mode, effects):
    early, wanted = call("note", text="early"), call("calculator", expression="1")
    replies = calls(early), calls(wanted), calls(call("note", text="late")), say("Done.")
    agent, model = talk(*replies, tool_choice="calculator", **mode)
    agent.run("Go.")
    assert effects() == ["late"]
    assert "calculator" in answers(model.requests[1])[0]
    forced = ["calculator" in str(request.get("tool_choice")) for request in model.requests]
    assert forced == [True, True, False, False]


def test_at_the_step_limit_the_model_answers_without_tools(talk, mode, effects):
    def model_that_never_stops(request):
        return calls(call("note"), text=None if "tools" in request else "So far, so good.")

    options = {"parallel_tool_calls": True}
    agent, model = talk(forever=model_that_never_stops, max_steps=2, options=options, **mode)
    reply = agent.run("Go.")
    assert (reply.status, reply.text) == ("step_limit", "So far, so good.")
    assert (len(model.requests), len(effects())) == (3, 2)
    agent.resume(reply.run_id, "Go on.")
    assert len(effects()) == 4


def test_a_pending_call_stops_the_run_and_resume_repeats_nothing(talk, executor, mode, effects):
    batch = calls(call("note", text="a"), call("send", text="b"), call("note", text="c"))
    agent, model = talk(batch, say("Done."), **mode)
    reply = agent.run("Go.")
    assert (reply.status, effects()) == ("pending", ["a"])
    (waiting,) = reply.pending
    assert agent.resume(reply.run_id).pending[0].id == waiting.id
    with pytest.raises(RunError, match="unfinished calls"):
        agent.resume(reply.run_id, "Hello?")

    executor.approvals.approve(waiting.id)
    assert [agent.resume(reply.run_id).text for _ in range(2)] == ["Done."] * 2
    assert effects() == ["a", "sent b", "c"]
    assert answers(model.requests[1]) == ["noted a", "sent b", "noted c"]


def test_the_model_reads_why_a_call_was_rejected(talk, executor, effects):
    agent, model = talk(calls(call("send")), say("Fine."))
    reply = agent.run("Go.")
    executor.approvals.reject(reply.pending[0].id, "Not on a Sunday.")
    agent.resume(reply.run_id)
    assert "Not on a Sunday." in answers(model.requests[1])[0]
    assert effects() == []


def test_dropped_calls_never_run(talk, executor, effects):
    agent, model = talk(calls(call("note", text="a"), call("send"), call("note")), say("Fine."))
    run_id = agent.run("Go.").run_id
    agent.drop_calls(run_id)
    assert agent.resume(run_id, "Never mind.").text == "Fine."
    assert (effects(), executor.resume(run_id).pending) == (["a"], [])
    done, *dropped = answers(model.requests[1])
    assert done == "noted a"
    assert ["interrupted" in text for text in dropped] == [True, True]


def test_of_two_that_resume_one_run_only_one_acts(talk, effects):
    both_have_asked = threading.Barrier(2, timeout=20)

    def answer(request):
        if answers(request):
            return say("Done.")
        both_have_asked.wait()
        return calls(call("note"))

    agent, _ = talk(forever=answer)
    run_id = agent.start("Go.").id

    async def main():
        twice = agent.aresume(run_id), agent.aresume(run_id)
        return await asyncio.gather(*twice, return_exceptions=True)

    assert sorted(type(end).__name__ for end in asyncio.run(main())) == ["Reply", "RunError"]
    assert effects() == ["nothing"]
    assert agent.resume(run_id).text == "Done."


def test_resume_refuses_what_it_cannot_carry_on(talk, executor):
    agent, model = talk(say("Hi."))
    with pytest.raises(RunError, match="no history"):
        agent.resume(executor.start("Hi.").id)
    run_id = agent.run("Hi.", context={"user": "ann"}).run_id
    with pytest.raises(RunError, match="context"):
        agent.resume(run_id, context={"user": "bob"})
    with pytest.raises(RunError, match="'chat' API"):
        Agent(executor, model.client(), "m", api="responses").resume(run_id)


def test_later_words_of_the_user_vouch(serve, make_executor):
    from sandbox import tool

    @tool
    def mail(to: str) -> str:
        """Send mail."""
        return "sent"

    policy = "tools: {mail: {default: allow, runs_in: host, destinations: [to]}}"
    mails = [calls(call("mail", to=f"{name}@example.com")) for name in ("ann", "bob", "eve")]
    model = serve(mails[0], say("Sent."), *mails[1:])
    agent = Agent(make_executor(policy, mail), model.client(), "m")
    reply = agent.resume(agent.run("Mail ann@example.com").run_id, "Mail bob@example.com")
    assert [result.status for result in reply.results] == ["ok", "pending"]


def test_your_own_loop_with_the_responses_api(serve, executor):
    model = serve(calls(call("note", text="a"), text="On it.", reasoning_content="r"), say("Done."))
    responses, run = model.client().responses, executor.start("Go.")
    history, tools = [{"role": "user", "content": "Go."}], responses_schemas(executor.schemas())
    output = responses.create(model="m", input=history, tools=tools).output
    history += [*output, *run.execute(output)]
    assert responses.create(model="m", input=history, tools=tools).output_text == "Done."
    assert answers(model.requests[1]) == ["noted a"]


@pytest.mark.parametrize("client_kind", ["sync", "async"])
def test_cancelling_arun_while_the_model_thinks_loses_nothing(
    serve, executor, effects, client_kind
):
    asked, release = threading.Event(), threading.Event()

    def slow(request):
        asked.set()
        release.wait(20)
        return calls(call("note", text="too late"))

    model = serve(calls(call("note")), slow, say("Done."))

    async def main():
        async with model.async_client() as client:
            agent = Agent(executor, model.client() if client_kind == "sync" else client, "m")
            run = agent.start("Go.")
            task = asyncio.create_task(agent.aresume(run))
            await asyncio.to_thread(asked.wait, 20)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            release.set()
            return await agent.aresume(run.id)

    assert (asyncio.run(main()).text, effects()) == ("Done.", ["nothing"])


def test_a_dropped_call_loses_its_approval(talk, executor, effects):
    agent, model = talk(calls(call("send")), calls(call("send")))
    reply = agent.run("Go.")
    executor.approvals.approve(reply.pending[0].id)
    agent.drop_calls(reply.run_id)
    assert executor.resume(reply.run_id).pending == []
    assert (agent.resume(reply.run_id, "Never mind.").status, effects()) == ("pending", [])
    assert "did not run" in answers(model.requests[1])[0]


@pytest.mark.parametrize("has_run", [False, True])
def test_a_dropped_call_stands_as_the_request_that_it_joined(talk, executor, effects, has_run):
    agent, model = talk(calls(call("send")), say("Fine."))
    run = agent.start("Go.")
    request, unrelated = run.call("send"), run.call("send", {"text": "the application's"})
    agent.resume(run)
    if has_run:
        executor.approvals.approve(request.id)
        run.proceed(request.id)
    agent.drop_calls(run)
    agent.resume(run, "Never mind.")
    assert ("sent nothing" if has_run else "did not run") in answers(model.requests[1])[0]
    assert (effects(), run.pending) == (["sent nothing"] * has_run, [unrelated])


def test_a_step_reads_back_only_what_is_new(talk, monkeypatch):
    read, load = [], runs.load_transcript

    def counting(*arguments):
        read.extend(rows := load(*arguments))
        return rows

    monkeypatch.setattr(runs, "load_transcript", counting)
    agent, _ = talk(*(calls(call("note")) for _ in range(15)), say("Done."))
    assert len(agent.run("Go.").messages) == 32
    assert len(read) <= 2 * 32


def test_a_copy_that_is_overtaken_right_after_its_write_stops_at_the_next(talk):
    agent, _ = talk()
    run = agent.start("Go.")
    slow, append = History(run), run.transcript.append

    def overtaken(items):
        del run.transcript.append
        append(items)
        History(run).add_user("the other's")

    run.transcript.append = overtaken
    slow.add_user("first")
    with pytest.raises(RunError, match="elsewhere"):
        slow.add_user("second")
    assert [item["content"] for item in History(run).messages] == ["Go.", "first", "the other's"]


@pytest.mark.parametrize(
    ("finish", "status"), [("length", "cut_off"), ("content_filter", "refused")]
)
def test_a_final_answer_that_fails_is_not_passed_off_as_the_step_limit(talk, mode, finish, status):
    agent, _ = talk(calls(call("note")), say("So f", finish), max_steps=1, **mode)
    assert agent.run("Go.").status == status


def test_a_call_that_breaks_tool_choice_is_a_span_too(talk, monkeypatch):
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr("sandbox.gate.tracing._tracer", lambda _: provider.get_tracer("sandbox"))
    agent, _ = talk(calls(call("note")), say("Fine."), tool_choice="none")
    agent.run("Go.")
    (span,) = exporter.get_finished_spans()
    assert (span.name, span.attributes["sandbox.status"]) == ("execute_tool note", "denied")


def test_a_replys_requests_are_answered_together_and_take_one_resume(talk, executor, effects):
    sent = [call("send", text="a"), call("note", text="b"), call("send", text="c")]
    agent, model = talk(calls(*sent, call("send", text="d")), say("Done."))
    reply = agent.run("Go.")
    first, second, third = reply.pending
    executor.approvals.approve(third.id)
    executor.approvals.reject(second.id)
    assert (agent.resume(reply.run_id).status, effects()) == ("pending", [])

    executor.approvals.approve(first.id)
    assert agent.resume(reply.run_id).text == "Done."
    assert (effects(), len(model.requests)) == (["sent a", "b", "sent d"], 2)


def test_a_stopped_run_does_not_ask_the_model_again(talk, executor, effects):
    def stop_and_call(request):
        executor.stop(run_id=run.id)
        return calls(call("note"))

    agent, model = talk(stop_and_call)
    run = agent.start("Go.")
    assert (agent.resume(run).status, effects(), len(model.requests)) == ("stopped", [], 1)
