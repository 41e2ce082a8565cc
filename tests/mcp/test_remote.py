"""A server at a URL passes the same gate, and is marked as not confined."""

import gzip
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from starlette.responses import RedirectResponse, Response

from sandbox.errors import PolicyError
from tests.mcp import modern
from tests.mcp.helpers import records, web_app

TOKEN = "the-servers-token"


@pytest.fixture(params=["2026-07-28", "2025-11-25"])
def site(request):
    """The SDK's server on a loopback port. `instead`, if set, answers its tool calls."""
    state = SimpleNamespace(headers=[], instead=None)
    served = modern.make().streamable_http_app()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        state.headers.append(headers)
        answer = state.instead if scope.get("method") == "POST" else None
        if headers.get(b"mcp-method") == b"server/discover" and request.param < "2026":
            answer = Response(status_code=400)
        await (answer or served)(scope, receive, send)

    state.is_modern = request.param > "2026"
    with web_app(lambda port: app) as state.port:
        yield state


@pytest.fixture
def remote(site, make_executor, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)

    def make(tools=None, top="", **keys):
        allowed = {"default": "allow", "after_untrusted": "allow"}
        server = {
            "url": f"http://127.0.0.1:{site.port}/mcp",
            "headers": {"Authorization": "Bearer ${TOKEN}"},
            "tools": tools or dict.fromkeys(("add", "long", "nap", "change"), allowed),
            **keys,
        }
        return make_executor(f"servers: {json.dumps({'far': server})}\n{top}")

    return make


def test_a_call_is_asked_about_and_recorded_as_not_confined(remote, site):
    executor = remote({"add": "ask"})
    run = executor.start()
    waiting = run.call("add", {"a": 1})
    reach = executor.approvals.get(waiting.id).reach
    executor.approvals.approve(waiting.id)
    result = run.proceed(waiting.id)

    assert reach[0].startswith(f"NOT CONFINED: the MCP server far at 127.0.0.1:{site.port}")
    assert result.value == {"result": 3}
    assert site.headers[-1][b"authorization"] == f"Bearer {TOKEN}".encode()
    logged = records(executor, result)
    assert logged[0]["isolation"] == "host"
    assert [c["port"] for c in logged[-1]["connections"]] == [site.port]
    assert TOKEN not in json.dumps(logged)


@pytest.mark.slow
def test_a_slow_call_holds_up_no_other(remote):
    run = remote(limits={"timeout": "2s"}).start()
    run.call("add", {"a": 1})
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(run.call, "nap", {"seconds": 4})
        assert run.call("nap", {"seconds": 0.2}).status == "ok"
        assert not slow.done()
        assert slow.result().status == "timeout"
    assert run.call("add", {"a": 1}).status == "ok"


@pytest.mark.slow
def test_too_large_an_answer_costs_one_call(remote):
    run = remote().start()

    assert run.call("long", {"count": 2_000_000}).limit == "output"
    assert "too large" in run.call("long", {"count": 9_000_000}).content
    assert run.call("add", {"a": 1}).status == "ok"


@pytest.mark.slow
def test_a_redirect_or_a_compressed_answer_is_refused(remote, site, caplog):
    run = remote().start()
    run.call("add", {"a": 1})
    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        site.instead = RedirectResponse(f"http://127.0.0.1:{elsewhere.getsockname()[1]}/mcp")
        assert run.call("add", {"a": 1}).status == "error"
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()
    packed = {"content-encoding": "gzip", "content-type": "application/json"}
    site.instead = Response(gzip.compress(b"{}"), headers=packed)
    assert run.call("add", {"a": 1}).status == "error"
    assert "is compressed" in caplog.text
    site.instead = None
    assert run.call("add", {"a": 1}).status == "ok"


@pytest.mark.slow
def test_what_the_sdk_logs_of_a_server_is_plain_text(remote, site, caplog):
    run = remote(limits={"timeout": "2s"}).start()
    run.call("add", {"a": 1})
    events = "event: \x1b[2Jboo\ndata: 1\n\ndata: not json\n\n"
    site.instead = Response(events, media_type="text/event-stream")
    run.call("add", {"a": 1})

    assert "\\x1b[2Jboo" in caplog.text
    assert "\x1b" not in "".join(caplog.messages)
    assert "Traceback" not in caplog.text


@pytest.mark.slow
def test_a_lost_session_costs_one_call(remote, site):
    run = remote().start()
    run.call("add", {"a": 1})
    site.instead = Response(status_code=404)
    assert run.call("add", {"a": 1}).status == "error"
    site.instead, site.headers = None, []

    assert run.call("add", {"a": 1}).status == "ok"
    assert any(b"mcp-session-id" not in headers for headers in site.headers)


def test_a_changed_tool_is_held_back(remote):
    run = remote().start()
    run.call("change")

    assert "held back" in remote().start().call("add", {"a": 1}).content


def test_a_refusal_at_first_use_names_its_status(remote, site):
    site.instead = Response(status_code=401)
    with pytest.raises(PolicyError, match="HTTP status 401"):
        remote()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("url: 'https://mcp.invalid', files: {read: [.]}", "`files` cannot apply"),
        ("url: 'https://mcp.invalid', network: [other.invalid]", "not listed here"),
        ("url: 'https://me:password@mcp.invalid'", "Keep the password out"),
        ("url: 'http://mcp.invalid', headers: {Key: '${TOKEN}'}", "unencrypted"),
    ],
)
def test_an_entry_that_only_seems_safe_does_not_load(make_executor, monkeypatch, keys, words):
    monkeypatch.setenv("TOKEN", TOKEN)
    with pytest.raises(PolicyError, match=words):
        make_executor(f"servers: {{far: {{{keys}}}}}")  # with no tools, so nothing is contacted


def test_each_run_calls_with_the_credential_that_it_brought(remote, site, monkeypatch):
    bound = "credentials: {TOKEN: 127.0.0.1}"
    remote(top=bound)  # pins the tools
    monkeypatch.delenv("TOKEN")
    executor = remote(top=bound)

    def sent_by(run):
        site.headers.clear()
        status = run.call("add", {"a": 1}).status
        return status, {
            h[b"authorization"].decode() for h in site.headers if b"content-length" in h
        }

    ann, bob = (executor.start(secrets={"TOKEN": f"token-of-{name}"}) for name in ("ann", "bob"))
    assert sent_by(ann) == ("ok", {"Bearer token-of-ann"})
    assert sent_by(bob) == ("ok", {"Bearer token-of-bob"})
    assert sent_by(executor.resume(ann.id, secrets={"TOKEN": "new-token"}))[1] == {
        "Bearer new-token"
    }
    assert sent_by(executor.resume(ann.id)) == sent_by(executor.start()) == ("error", set())
    with pytest.raises(PolicyError, match="cannot share a session"):
        remote(top=bound, shared=True)
    with pytest.raises(PolicyError, match="does not let TOKEN go to 127"):
        remote(top="credentials: {TOKEN: other.test}")
