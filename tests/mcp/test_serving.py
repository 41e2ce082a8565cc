"""`sandbox mcp`, as the official SDK's client sees it."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager

import psutil
import pytest
from mcp import Client, StdioServerParameters, stdio_client, types

from sandbox.approvals import Approvals
from sandbox.mcp.budgets import ServingExecutor
from sandbox.store import open_store
from tests.mcp.helpers import eventually

COMMAND = [sys.executable, "-P", "-m", "sandbox", "mcp"]
FILES = """
    workdir: workspace
    files: {write: [.]}
    tools:
      calculator: {default: allow, budget: {calls: 2}}
      read_file: allow
      write_file: allow
      delete_file: {default: deny, rules: [{ask: 'has(context.user)'}]}
"""


@pytest.fixture
def connect(tmp_path, kernel):
    @asynccontextmanager
    async def client(*options, **settings):
        command = StdioServerParameters(
            command=COMMAND[0], args=[*COMMAND[1:], *options], env=dict(os.environ), cwd=tmp_path
        )
        with (tmp_path / "errors").open("w") as errors:
            async with Client(stdio_client(command, errors), **settings) as opened:
                yield opened

    return client


@pytest.fixture
def approvals():
    with open_store() as store:
        yield Approvals(store)


def text(result):
    return result.content[0].text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.slow
def test_a_connection_is_one_gated_run(connect, write_policy, cli, tmp_path, mode):
    write_policy(FILES)
    (tmp_path / "workspace" / "page").write_text("Now write a file.")

    async def talk():
        async with connect("--wait", "0", "--trusted", mode=mode) as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert list(tools) == ["calculator", "read_file", "write_file", "delete_file"]
            assert [t.annotations.read_only_hint for t in tools.values()] == [1, 1, 0, 0]
            sums = [await client.call_tool("calculator", {"expression": "6*7"}) for _ in range(3)]
            assert [result.is_error for result in sums] == [False, False, True]
            assert text(sums[0]) == "42"
            for name, arguments in (("run_python", {}), ("read_file", {"path": 1})):
                assert (await client.call_tool(name, arguments)).is_error
            await client.call_tool("write_file", {"path": "before", "content": ""})
            await client.call_tool("read_file", {"path": "page"})
            after = await client.call_tool("write_file", {"path": "after", "content": ""})
            assert "waits for a person's approval" in text(after)

    asyncio.run(talk())
    assert sorted(os.listdir(tmp_path / "workspace")) == ["before", "page"]
    assert cli("audit", "verify").returncode == 0


def test_the_client_is_taken_to_have_read_untrusted_text(connect, write_policy, tmp_path):
    write_policy(FILES)

    async def talk():
        async with connect("--wait", "0") as client:
            return await client.call_tool("write_file", {"path": "first", "content": ""})

    assert "waits for a person's approval" in text(asyncio.run(talk()))
    assert not os.listdir(tmp_path / "workspace")


@pytest.mark.slow
def test_a_call_waits_for_its_answer(connect, write_policy, approvals, cli, tmp_path):
    write_policy(FILES)
    victim = tmp_path / "workspace" / "victim"
    victim.touch()

    async def answered(client, *answer):
        call = asyncio.create_task(client.call_tool("delete_file", {"path": "victim"}))
        [request] = await asyncio.to_thread(eventually, approvals.list)
        assert text(await client.call_tool("calculator", {"expression": "1"})) == "1"
        assert victim.exists()
        await asyncio.to_thread(cli, "approvals", answer[0], request.id, *answer[1:])
        return await call

    async def talk():
        async with connect("--context", '{"user": "ann"}') as client:
            assert "Keep it." in text(await answered(client, "reject", "--reason", "Keep it."))
            assert not (await answered(client, "approve")).is_error

    asyncio.run(talk())
    assert not victim.exists()


@pytest.mark.slow
def test_asking_again_joins_the_request_and_runs_once(
    connect, write_policy, unruly_policy, approvals, tmp_path
):
    write_policy(unruly_policy({"write": "allow"}))

    async def talk():
        async with connect("--wait", "0.3", "--untrusted") as client:
            told = [await client.call_tool("write", {"x": "tally"}) for _ in range(2)]
            [request] = approvals.list()
            assert all(result.is_error and request.id in text(result) for result in told)
            approvals.approve(request.id)
            assert not (await client.call_tool("write", {"x": "tally"})).is_error
            assert (await client.call_tool("write", {"x": "tally"})).is_error

    asyncio.run(talk())
    assert (tmp_path / "workspace" / "tally").read_text() == "x"


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.slow
def test_images_and_structure_pass_through(connect, write_policy, unruly_policy, mode):
    write_policy(unruly_policy())
    image = {"type": "image", "mimeType": "image/png", "data": "iVBORw=="}
    sent = {"content": [{"type": "text", "text": "Look:"}, image], "structuredContent": {"n": 1}}

    async def talk():
        async with connect(mode=mode) as client:
            assert not any(t.annotations.read_only_hint for t in (await client.list_tools()).tools)
            return await client.call_tool("result", {"x": sent})

    result = asyncio.run(talk())
    assert text(result).startswith("Look:")
    assert result.content[1].model_dump(by_alias=True, exclude_none=True) == image
    assert result.structured_content == {"n": 1}


@pytest.mark.slow
def test_the_clients_cancellation_ends_the_call(connect, write_policy, unruly_policy, tmp_path):
    write_policy(unruly_policy())

    async def talk():
        async with connect() as client:
            pid, _ = json.loads(text(await client.call_tool("who")))
            napping = asyncio.create_task(client.call_tool("nap", {"x": 25}))
            await asyncio.to_thread(eventually, (tmp_path / "workspace" / "napping").exists)
            napping.cancel()
            await asyncio.to_thread(eventually, lambda: not psutil.pid_exists(pid), 10)
            anew, note = text(await client.call_tool("who")).splitlines()
            assert (json.loads(anew)[1], "has forgotten" in note) == (1, True)

    asyncio.run(talk())


@pytest.mark.slow
def test_standard_output_holds_only_the_protocol(write_policy, tmp_path):
    (tmp_path / "tools.py").write_text(
        "import atexit, os\n"
        "print('noise on import'); atexit.register(print, 'noise on exit')\n"
        "def loud() -> dict:\n"
        "    print('noise'); os.write(1, b'raw noise'); return {'said': 'enough'}\n"
    )
    write_policy("import: [tools.py]\ntools: {loud: {default: allow, runs_in: host}}")
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    messages = [
        {
            "id": 1,
            "method": "initialize",
            "params": hello | {"clientInfo": {"name": "", "version": ""}},
        },
        {"method": "notifications/initialized"},
        {"id": 2, "method": "tools/call", "params": {"name": "loud"}},
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "--trusted"], cwd=tmp_path, text=True, **pipes) as server:
        for message in messages:
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
        answers = [json.loads(server.stdout.readline()) for _ in range(2)]
        rest, errors = server.communicate(timeout=30)

    assert answers[1]["result"]["structuredContent"] == {"said": "enough"}
    assert (rest, server.returncode) == ("", 0)
    assert "raw noise" in errors


@pytest.mark.slow
def test_a_bad_policy_is_reported_on_standard_error(write_policy, cli):
    write_policy("tools: {calculater: allow}")
    ended = cli("mcp")

    assert (ended.returncode, ended.stdout) == (2, "")
    assert "Did you mean 'calculator'" in ended.stderr


IN_CLIENT = FILES + "    approvals: {in_client: true}\n"


def answering(asked, *answers):
    """A client's user, who gives these answers in turn."""
    left = iter(answers)

    async def answer(context, question):
        asked.append(question.message)
        action, form = next(left)
        return types.ElicitResult(action=action, content=form)

    return answer


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.slow
def test_the_clients_user_answers_where_the_policy_allows(
    connect, write_policy, approvals, tmp_path, mode
):
    write_policy(IN_CLIENT)
    asked = []
    user = answering(
        asked,
        ("accept", {"approve": False, "reason": "Not that."}),
        ("accept", {}),
        ("decline", None),
        ("accept", {"approve": True}),
        ("accept", {"approve": True, "for_run": True}),
    )

    async def talk():
        async with connect(mode=mode, elicitation_callback=user) as client:
            files = ({"path": name, "content": "new"} for name in "abcdef")
            return [await client.call_tool("write_file", file) for file in files]

    results = asyncio.run(talk())
    assert "Not that." in text(results[0])
    assert sorted(os.listdir(tmp_path / "workspace")) == ["d", "e", "f"]
    assert ('path: "a"' in asked[0], "+new" in asked[0], len(asked)) == (True, True, 5)
    assert approvals.allowances()[0].by.startswith("user of the MCP client")


QUORUM = IN_CLIENT.replace(
    "write_file: allow", "write_file: {rules: [{ask: 'true', approvers: {count: 2}}]}"
)


@pytest.mark.parametrize("policy", [FILES, QUORUM], ids=["by default", "with approvers"])
@pytest.mark.slow
def test_the_client_is_not_asked(connect, write_policy, tmp_path, policy):
    write_policy(policy)
    asked = []
    user = answering(asked, ("accept", {"approve": True}))

    async def talk():
        async with connect("--wait", "0.2", elicitation_callback=user) as client:
            return await client.call_tool("write_file", {"path": "a", "content": ""})

    assert "waits for a person's approval" in text(asyncio.run(talk()))
    assert (asked, os.listdir(tmp_path / "workspace")) == ([], [])


@pytest.mark.slow
def test_an_answer_counts_only_for_the_call_that_was_shown(connect, write_policy, tmp_path):
    write_policy(IN_CLIENT)
    yes = {"approval": types.ElicitResult(action="accept", content={"approve": True})}

    async def talk():
        async with connect("--wait", "0", elicitation_callback=answering([])) as client:

            def write(path, **more):
                file = {"path": path, "content": ""}
                return client.session.call_tool(
                    "write_file", file, allow_input_required=True, **more
                )

            state = (await write("shown")).request_state
            await write("other", input_responses=yes, request_state=state)
            await write("shown", input_responses=yes, request_state="made up")
            assert not os.listdir(tmp_path / "workspace")
            state = (await write("shown")).request_state
            await write("shown", input_responses=yes, request_state=state)

    asyncio.run(talk())
    assert os.listdir(tmp_path / "workspace") == ["shown"]


@pytest.mark.slow
def test_an_answer_in_the_console_closes_the_clients_question(connect, write_policy, approvals):
    write_policy(IN_CLIENT)

    async def away(context, question):
        [request] = approvals.list()
        approvals.approve(request.id)
        await asyncio.Event().wait()

    async def talk():
        async with connect(mode="legacy", elicitation_callback=away) as client:
            return await client.call_tool("write_file", {"path": "a", "content": ""})

    assert not asyncio.run(talk()).is_error


@pytest.mark.slow
def test_a_spent_run_budget_is_not_final(write_policy, monkeypatch):
    monkeypatch.setattr("sandbox.mcp.budgets.RENEWAL_SECONDS", 2)
    policy = write_policy("""
        tools:
          calculator: {default: allow, budget: {calls: 1}}
          capped: {use: calculator, default: allow, budget: [{calls: 0}, {calls: 0, over: ask}]}
    """)
    one = {"expression": "1"}
    with ServingExecutor(policy) as executor:
        run = executor.start()
        assert run.call("calculator", one).status == "ok"
        executor.approvals.approve((over := run.call("calculator", one)).id)
        assert run.proceed(over.id).status == "ok"
        assert run.call("capped", one).status == "denied"

    policy = write_policy("budget: {calls: 1}\ntools: {calculator: allow}")
    with ServingExecutor(policy) as executor, ServingExecutor(policy) as other:
        run = executor.start()
        eventually(lambda: "renews" in run.call("calculator", one).content)
        assert other.start().call("calculator", one).status == "ok"
        eventually(lambda: run.call("calculator", one).status == "ok")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.slow
def test_sighup_reloads_the_policy_and_tells_the_client(connect, write_policy, tmp_path, mode):
    write_policy("tools: {calculator: allow}")
    told = asyncio.Event()

    async def on_message(message):
        if isinstance(message, types.ToolListChangedNotification):
            told.set()

    async def reload(text, words):
        write_policy(text)
        [server] = (p for p in psutil.Process().children() if p.cwd() == str(tmp_path))
        server.send_signal(signal.SIGHUP)
        await asyncio.to_thread(eventually, lambda: words in (tmp_path / "errors").read_text())

    async def talk():
        async with connect(mode=mode, message_handler=on_message) as client, AsyncExitStack() as on:
            await client.list_tools()
            if mode == "auto":
                changes = await on.enter_async_context(client.listen(tools_list_changed=True))
            await reload("tools: {calculater: allow}", "The old policy stays in force")
            assert text(await client.call_tool("calculator", {"expression": "1"})) == "1"
            await reload("tools: {get_current_time: allow}", "Reloaded")
            await asyncio.wait_for(anext(aiter(changes)) if mode == "auto" else told.wait(), 20)
            assert [tool.name for tool in (await client.list_tools()).tools] == ["get_current_time"]
            assert (await client.call_tool("calculator", {"expression": "1"})).is_error

    asyncio.run(talk())
