"""Unmodified clients reach a host through the proxy, and the host gets the real credential."""

import base64
import hashlib
import json
import os
import socket
import subprocess
import threading
import time

import psutil
import pytest

from tests.programs import SYSTEM, need
from tests.proxy.services import KEY

PYTHON_CLIENTS = {
    "requests": "import requests; requests.get(url, headers=auth).text",
    "httpx": "import httpx; httpx.get(url, headers=auth).text",
    "urllib": "from urllib.request import *; urlopen(Request(url, headers=auth)).read().decode()",
    "aiohttp": """
import aiohttp, asyncio
async def get():
    async with aiohttp.ClientSession() as session, session.get(url, headers=auth) as reply:
        return await reply.text()
asyncio.run(get())""",
}


@pytest.mark.parametrize("client", PYTHON_CLIENTS)
def test_python_clients(confined, api, client):
    api.answer = lambda request: request.reply(
        "你好".encode(), Content_Type="text/x; charset=utf-8"
    )
    code = "auth = {'Authorization': f'Bearer {key}'}\n" + PYTHON_CLIENTS[client]
    assert confined(api).value(code) == "你好"
    assert api.heard[0].headers["Authorization"] == f"Bearer {KEY}"


def test_curl_and_node(confined, api):
    need("curl", SYSTEM)
    need("node", SYSTEM)
    tool = confined(api)
    assert tool.shell('curl -sS -u "$API_KEY:" URL') == "{}"
    script = "fetch('URL', {headers: {'x-api-key': process.env.API_KEY}}).then(r => r.text())"
    assert tool.shell(f'node -e "{script}.then(console.log)"') == "{}\n"
    by_curl, by_node = api.heard
    assert base64.b64decode(by_curl.headers["Authorization"].split()[1]).decode() == f"{KEY}:"
    assert by_node.headers["X-Api-Key"] == KEY


def test_git_clones_and_pushes(confined, api, tmp_path):
    git, origin = need("git"), tmp_path / "origin.git"
    subprocess.run([git, "init", "-q", "--bare", "-b", "main", origin], check=True)

    def answer(request):
        if request.headers["Authorization"] != f"Basic {base64.b64encode(login).decode()}":
            return request.reply(status=401, WWW_Authenticate="Basic")
        path, _, query = request.path.partition("?")
        env = {"GIT_PROJECT_ROOT": str(tmp_path), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "x"}
        env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": request.command}
        env["CONTENT_TYPE"] = request.headers.get("Content-Type", "")
        output = subprocess.check_output([git, "http-backend"], input=request.body, env=env)
        head, _, body = output.partition(b"\r\n\r\n")
        kind = head.decode().partition("Content-Type: ")[2].split("\r\n")[0]
        return request.reply(body, Content_Type=kind)

    api.answer, login = answer, f"bot:{KEY}".encode()
    remote = f"https://bot:$API_KEY@pay.api.test:{api.port}/origin.git"
    said = confined(api).shell(f"""set -e; cd "$TMPDIR"; git clone -q {remote} a; cd a
        head -c 3000000 /dev/urandom > big; git add big
        git -c user.name=A -c user.email=a@example.com commit -qm Add; git push -q origin HEAD:main
        cd ..; git clone -q {remote} b; cmp a/big b/big; echo same""")
    assert said == "same\n"


@pytest.mark.slow
def test_the_stripe_sdk(confined, api):
    api.answer = lambda request: request.reply({"id": "re_1", "object": "refund"})
    code = """
        import stripe
        client = stripe.StripeClient(key, base_addresses={"api": url})
        client.v1.refunds.create({"charge": "ch_1"}).id
    """
    assert confined(api, imports="[stripe]").value(code) == "re_1"
    assert (api.heard[0].headers["Authorization"], api.heard[0].body) == (
        f"Bearer {KEY}",
        b"charge=ch_1",
    )


@pytest.mark.slow
def test_the_openai_sdk_gets_each_event_as_it_is_sent(confined, api):
    """The service sends its second event only once the tool has reported the first."""
    reported = threading.Event()

    def answer(request):
        if request.path == "/seen":
            reported.set()
            return request.reply()
        request.start(Transfer_Encoding="chunked", Content_Type="text/event-stream")
        for text in ("Hel", "lo"):
            event = {"choices": [{"index": 0, "delta": {"content": text}}]}
            request.chunk(f"data: {json.dumps(event)}\n\n".encode())
            assert reported.wait(20)
        return request.chunk(b"")

    api.answer = answer
    code = """
        import openai, httpx
        client, text = openai.OpenAI(api_key=key, base_url=url), ""
        for event in client.chat.completions.create(model="m", messages=[], stream=True):
            text += event.choices[0].delta.content
            httpx.get(url + "/seen")
        text
    """
    assert confined(api, imports="[openai]").value(code) == "Hello"
    assert api.heard[0].headers["Authorization"] == f"Bearer {KEY}"


def test_large_bodies_go_both_ways_unchanged(confined, api):
    download = os.urandom(1 << 20) * 30
    api.answer = lambda request: request.reply(download)
    code = """
        import hashlib, requests
        upload = (b"%06d" % n * 9999 for n in range(100))
        reply = requests.put(url, data=upload, params={"key": key})
        [hashlib.sha256(reply.content).hexdigest(), int(reply.headers["Content-Length"])]
    """
    assert confined(api).value(code) == [hashlib.sha256(download).hexdigest(), len(download)]
    assert api.heard[0].body == b"".join(b"%06d" % n * 9999 for n in range(100))
    assert api.heard[0].path == f"/?key={KEY}"


def test_replies_without_a_body_or_a_length(confined, api):
    def answer(request):
        if request.path == "/until-closed":
            request.start(Connection="close")
            request.wfile.write(b"all of it")
        elif request.path == "/broken":
            request.start(Content_Length=100, Connection="close")
            request.wfile.write(b"half")
        elif request.path == "/nothing":
            request.start(204)
        else:
            request.reply(b"12345")

    api.answer, tool = answer, confined(api)
    code = """
        import requests
        web = requests.Session()
        head, nothing = web.head(url), web.get(url + "/nothing")
        [head.headers["Content-Length"], nothing.status_code, web.get(url + "/until-closed").text]
    """
    assert tool.value(code) == ["5", 204, "all of it"]
    assert tool.call("import requests; requests.get(url + '/broken')").status == "error"


def test_calls_share_a_connection_but_other_runs_and_tools_with_other_rights_do_not(confined, api):
    tool, get = confined(api), "from urllib.request import urlopen; urlopen(url).status"
    assert [tool.value(get) for _ in range(5)] == [200] * 5
    assert api.connections == 1
    assert tool.value(get, "other") == 200
    assert api.connections == 2
    assert tool.value(get, run=tool.executor.start()) == 200
    assert api.connections == 3


def test_a_connection_that_has_logged_in_is_not_shared(confined, api):
    tool = confined(api)
    login = "import requests; web = requests.Session()\n"
    login += "web.get(url, headers={'Authorization': 'NTLM x'})"
    tool.value(login + "; web.get(url).status_code")
    assert api.connections == 1
    tool.value("import requests; requests.get(url).status_code")
    assert api.connections == 2


def test_a_host_that_is_down_refuses_the_connection(confined, api):
    tool = confined(api)
    api.close()
    result = tool.call("import socket; socket.create_connection(('pay.api.test', port))")
    assert "ConnectionRefusedError" in result.content


@pytest.mark.parametrize("greeting", [b"", b"220 ready\r\n"], ids=["tool first", "host first"])
def test_other_protocols_pass_where_no_credential_is_bound(confined, greeting):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def echo():
            with listener.accept()[0] as stream:
                stream.sendall(greeting)
                while data := stream.recv(1 << 16):
                    stream.sendall(data)

        threading.Thread(target=echo, daemon=True).start()
        service = type("Echo", (), {"port": listener.getsockname()[1], "tls": None})
        code = f"""
            import socket, threading
            stream, data = socket.create_connection(("pay.api.test", port)), b"\\0\\1" * 4_000_000
            replies = stream.makefile("rb")
            greeting = replies.read({len(greeting)})
            threading.Thread(target=lambda: (stream.sendall(data), stream.shutdown(1))).start()
            [greeting.decode(), replies.read() == data]
        """
        assert confined(service, bound="elsewhere.test").value(code) == [greeting.decode(), True]


def test_a_websocket_passes_where_no_credential_is_bound(confined, api):
    def answer(request):
        request.start(101, Connection="Upgrade", Upgrade="websocket")
        request.wfile.write(request.rfile.read(4).upper())
        request.close_connection = True

    api.answer = answer
    code = """
        import http.client
        web = http.client.HTTPSConnection("pay.api.test", port)
        web.request("GET", "/", headers={"Connection": "Upgrade", "Upgrade": "websocket"})
        reply = web.getresponse()
        reply.status == 101 and not web.sock.sendall(b"ping") and web.sock.recv(9).decode()
    """
    assert confined(api, bound="elsewhere.test").value(code) == "PING"
    refused = confined(api).call(code)
    assert refused.value["value"] is False and "takes no upgrade header" in refused.content


def test_a_client_that_refuses_the_proxy_is_told_the_way_out(confined, api, tmp_path):
    code = f"""
        import ssl, urllib.request
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        ssl._SSLContext.load_verify_locations(context, cadata={(tmp_path / "ca.pem").read_text()!r})
        try:
            status = urllib.request.urlopen(url, context=context).status
        except OSError:
            status = None
        status
    """
    assert "`inspect: false`" in confined(api, bound="elsewhere.test").call(code).content
    assert confined(api, bound="elsewhere.test", entry="inspect: false").value(code) == 200


def test_a_tool_that_only_looks_at_the_certificate_is_told_whose_it_is(confined, api):
    look = "import ssl; bool(ssl.get_server_certificate(('pay.api.test', port)))"
    tool = confined(api, bound="elsewhere.test")
    assert "certificate of the sandbox's proxy" in tool.call(look).content
    assert "proxy" not in tool.call("import requests; requests.get(url).ok\n" + look).content


def test_the_proxy_is_started_again_if_it_dies_and_ends_with_the_executor(confined, api):
    def proxies():
        return [p for p in psutil.Process().children() if "proxy.server" in " ".join(p.cmdline())]

    tool, get = confined(api), "from urllib.request import urlopen; urlopen(url).status"
    assert tool.value(get) == 200
    [first] = proxies()
    first.kill()
    while first.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    assert tool.value(get) == 200
    tool.executor.close()
    assert not proxies()


def test_workers_of_one_template_do_not_share_tls_randomness(confined, api):
    tool, code = confined(api), "import ssl; ssl.RAND_bytes(16).hex()"
    assert len({tool.value(code) for _ in range(4)}) == 4
