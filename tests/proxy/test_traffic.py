"""Traffic that is lawful but uncommon gets the result that it would get with no proxy."""

import socket
import threading
import time

import pytest

from tests.programs import SYSTEM, need
from tests.proxy.services import KEY, Handler, Service

RAW = """
import socket, ssl
stream = socket.create_connection(("pay.api.test", port), 20)
if url.startswith("https"):
    context = ssl.create_default_context()
    stream = context.wrap_socket(stream, server_hostname="pay.api.test", suppress_ragged_eofs=False)
replies = stream.makefile("rb")
def send(line, *headers):
    stream.sendall("\\r\\n".join([line, "Host: pay.api.test", *headers, "", ""]).encode())
"""
BOUND_OR_NOT = pytest.mark.parametrize("bound", ["pay.api.test", "elsewhere.test"])


def answering_early(service, answer):
    service.RequestHandlerClass = type("Early", (Handler,), {"_answer": answer})


def test_a_tool_that_has_closed_its_sending_side_gets_its_pipelined_replies(confined, serve):
    api = serve(False)
    api.answer = lambda request: time.sleep(0.1) or request.reply(request.path.encode())
    code = "send('GET /one HTTP/1.1'); send('GET /two HTTP/1.1'); stream.shutdown(1)\n"
    text = confined(api).value(RAW + code + "replies.read().decode()")
    assert "\r\n/oneHTTP/1.1 200" in text and text.endswith("\r\n/two")


def test_a_reply_with_no_length_ends_cleanly_for_http_1_0(confined, api):
    def answer(request):
        request.start(Transfer_Encoding="chunked")
        request.wfile.write(b"3\r\nall\r\n0\r\nX-Sum: 1\r\n\r\n")

    api.answer = answer
    text = confined(api).value(RAW + "send('GET / HTTP/1.0'); replies.read().decode()")
    assert text.endswith("\r\n\r\nall")


def test_hints_repeated_headers_and_trailers_arrive_masked(confined, api):
    api.answer = lambda request: request.wfile.write(
        f"HTTP/1.1 103 Hints\r\nLink: <{KEY}>\r\n\r\nHTTP/1.1 200 OK\r\nSet-Cookie: a=1\r\n"
        f"Set-Cookie: b=2\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX-Sum: {KEY}\r\n\r\n".encode()
    )
    code = "send('GET / HTTP/1.1', 'X: 1', 'X: 2', 'Connection: close')\n"
    text = confined(api).value(RAW + code + "replies.read().decode().replace(key, 'MASKED')")
    assert "Link: <MASKED>" in text and "X-Sum: MASKED" in text
    assert "Set-Cookie: a=1\r\nSet-Cookie: b=2" in text
    assert api.heard[0].headers.get_all("X") == ["1", "2"]


def test_the_host_decides_on_expect(confined, api):
    code = RAW + "send('PUT / HTTP/1.1', 'Content-Length: 2', 'Expect: 100-continue')\n"
    code += "first = replies.readline() + replies.readline(); stream.sendall(b'hi')\n"
    code += "(first + replies.readline()).decode()"
    tool = confined(api)
    assert tool.value(code) == "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n"
    assert api.heard[0].body == b"hi"
    refuse = {"handle_expect_100": lambda request: request.reply(status=413)}
    api.RequestHandlerClass = type("Refusing", (Handler,), refuse)
    assert tool.value(code, "other").startswith("HTTP/1.1 413")


@BOUND_OR_NOT
def test_a_host_may_answer_while_it_reads(confined, api, bound):
    def echo(request):
        request.start(Content_Length=(left := int(request.headers["Content-Length"])))
        while left and (data := request.rfile.read1(left)):
            left -= request.wfile.write(data)

    answering_early(api, echo)
    code = """
        import asyncio, aiohttp
        async def put(data):
            async with aiohttp.ClientSession() as web, web.put(url, data=data) as reply:
                return await reply.read() == data
        asyncio.run(asyncio.wait_for(put(b"0123456789" * 2_500_000), 20))
    """
    assert confined(api, bound=bound).value(code) is True


def test_an_early_refusal_of_an_upload_arrives(confined, api):
    answering_early(api, lambda request: request.reply(status=413, Connection="close"))
    code = RAW + "send('PUT / HTTP/1.1', 'Content-Length: 999999'); stream.sendall(b'x')\n"
    assert confined(api).value(code + "replies.readline().decode()").startswith("HTTP/1.1 413")


def test_a_request_on_a_connection_that_breaks_is_not_sent_again(confined, api):
    def answer(request):
        request.close_connection = request.path != "/"
        if request.path != "/broken":
            request.reply()

    api.answer, tool = answer, confined(api)
    post = "import requests; requests.post(url + {!r}).status_code".format
    assert [tool.call(post(path)).status for path in ("/", "/broken", "/")] == ["ok", "error", "ok"]
    assert [heard.path for heard in api.heard] == ["/", "/broken", "/"]


def test_a_reply_that_the_proxy_cannot_read_is_explained(confined, api):
    api.answer = lambda request: request.wfile.write(b"HTTP/1.1 200 OK\r\nA b: c\r\n\r\n")
    result = confined(api, bound="elsewhere.test").call("import requests; requests.get(url).ok")
    assert "not valid HTTP/1.1" in result.content and "`inspect: false`" in result.content


def test_an_offer_of_http_2_is_ignored_and_other_upgrades_are_explained(confined, api):
    code = RAW + "send('GET / HTTP/1.1', 'Connection: Upgrade', 'Upgrade: {}'); replies.read(12)"
    assert confined(api).value(code.format("h2c") + ".decode()") == "HTTP/1.1 200"
    assert "Upgrade" not in api.heard.pop().headers
    result = confined(api, bound="elsewhere.test").call(code.format("SPDY/3.1") + ".decode()")
    assert not api.heard and "`inspect: false`" in result.content


def test_a_protocol_that_opens_with_letters_passes(confined):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def echo():
            with listener.accept()[0] as stream:
                stream.sendall(stream.recv(99))

        threading.Thread(target=echo, daemon=True).start()
        service = type("Echo", (), {"port": listener.getsockname()[1], "tls": None})
        code = RAW + "stream.sendall(b'AMQP\\0\\0\\t\\1'); replies.read(4).decode()"
        assert confined(service, bound="elsewhere.test").value(code) == "AMQP"


def test_nothing_waits_for_a_silent_host_once_the_call_has_ended(confined, api):
    def helpers():
        return {thread for thread in threading.enumerate() if thread.name == "sandbox-helper"}

    may_answer, before = threading.Event(), helpers()
    api.answer = lambda request: may_answer.wait(60) if request.path == "/" else request.reply()
    code = RAW + "send('GET / HTTP/1.1')\nimport requests; requests.get(url + '/next').ok"
    try:
        assert confined(api).value(code)
        for thread in helpers() - before:
            thread.join(20)
        assert not helpers() - before
    finally:
        may_answer.set()


def test_the_limit_on_connections_is_explained(confined, serve):
    code = "import socket; [socket.create_connection(('pay.api.test', port)) for _ in range(140)]"
    assert "at most 128 connections" in confined(serve(False)).call(code).content


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_a_credential_reaches_this_machine_by_name_or_over_ipv6(make_executor, monkeypatch, host):
    monkeypatch.setenv("API_KEY", KEY)
    try:
        api = Service(address="::1" if host == "[::1]" else "127.0.0.1")
    except OSError:
        pytest.skip("This machine has no IPv6.")
    run = make_executor(f"""
        credentials: {{API_KEY: ["{host}"]}}
        tools:
          command: {{use: run_command, default: allow, secrets: [API_KEY],
                     network: ["{host}:{api.port}"]}}
    """).start()
    script = f'{need("curl", SYSTEM)} -sS -H "X-Key: $API_KEY" "http://{host}:{api.port}/"'
    result = run.call("command", {"argv": ["sh", "-c", script]})
    api.close()
    assert [heard.headers["X-Key"] for heard in api.heard] == [KEY], result.content


@pytest.mark.slow
def test_npm_and_pip_use_a_listed_registry(confined, api):
    need("npm", SYSTEM)
    versions = {"1.2.3": {"name": "a", "version": "1.2.3"}}
    api.answer = lambda request: request.reply(
        {"name": "a", "dist-tags": {"latest": "1.2.3"}, "versions": versions}
    )
    tool = confined(api)
    assert tool.shell("npm view a version --no-update-notifier --registry URL") == "1.2.3\n"
    page = b'<a href="a-1.2.3.tar.gz">a-1.2.3.tar.gz</a>'
    api.answer = lambda request: request.reply(page, Content_Type="text/html")
    pip = f"{need('pip3', SYSTEM)} index versions a --disable-pip-version-check -i URL"
    assert "1.2.3" in tool.shell(pip)
