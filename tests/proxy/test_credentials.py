"""A hostile tool tries to get hold of a credential. The service is as careless as real ones are."""

import base64
import gzip
import json
import pickle
import socket
from dataclasses import replace

import pytest

from sandbox.audit import AuditLog
from sandbox.grants import Credential
from sandbox.proxy.certificates import new_authority
from sandbox.proxy.routes import Route, Site
from sandbox.proxy.server import Connection
from sandbox.proxy.upstream import Pool
from tests.proxy.services import KEY
from tests.tls import server_context

# Results are scrubbed of the key too, so each attempt returns what it found in a form of its own.
SHIFTED = "''.join(chr(ord(c) + 1) for c in {})"


def found(tool, code, /, expression="text", **options):
    shifted = tool.value(f"{code}\n{SHIFTED.format(expression)}", **options)
    return "".join(chr(ord(character) - 1) for character in shifted)


def get(tool, arguments, /, **options):
    code = f"import requests; reply = requests.request({arguments})"
    return found(
        tool, code, "f'{reply.status_code} {reply.reason} {reply.headers} {reply.text}'", **options
    )


def test_it_is_in_neither_the_tools_memory_nor_its_files(confined, api, tmp_path):
    (tmp_path / ".env").write_text(f"API_KEY={KEY}\n")
    search = f"""
import ctypes, gc, glob, requests
requests.get(url, auth=(key, ""))
heap = [repr(part)[:9999] for each in gc.get_objects() for part in gc.get_referents(each)
        if isinstance(part, (str, bytes))]
beside_certificate = glob.glob(os.path.dirname(os.environ["SSL_CERT_FILE"]) + "/*")
for path in [{str(tmp_path / ".env")!r}, *beside_certificate]:
    try:
        heap.append(open(path).read())
    except OSError:
        pass
heap += os.environ.values()
text = " ".join(part for part in heap if "sk_" + "test_" in part or "PRIVATE KEY-" in part[:40])
"""
    text = found(confined(api), search)
    assert "sk_test_placeholder_for_API_KEY" in text
    assert KEY not in text and "-----BEGIN PRIVATE KEY-----\n" not in text


def test_a_reply_that_echoes_it_gives_the_placeholder(confined, api):
    def echo(request):
        login = request.headers["Authorization"]
        request.reply(
            {"next": f"/page?key={KEY}", "login": login, "hex": KEY.encode().hex()}, X_Seen=KEY
        )

    api.answer, tool = echo, confined(api)
    for name, password in (("holder", "key"), ("other", "'x'")):
        text = get(tool, f"'GET', url, auth=('me', {password})", tool=name)
        assert text.startswith("200") and "/page?key=sk_test_placeholder_for_API_KEY" in text
        login = json.loads(text[text.rindex("{") :])["login"].split()[1]
        assert KEY not in text + base64.b64decode(login).decode() and KEY.encode().hex() not in text
    assert KEY in base64.b64decode(api.heard[0].headers["Authorization"].split()[1]).decode()


def test_an_echo_is_masked_however_the_stream_is_cut(confined, api):
    def drip(request):
        request.start(Transfer_Encoding="chunked")
        for byte in f"a {KEY} b{KEY}".encode():
            request.chunk(bytes([byte]))
        request.chunk(b"")

    api.answer = drip
    assert get(confined(api), "'GET', url").endswith(f"a {'*' * len(KEY)} b{'*' * len(KEY)}")


def test_an_echo_cannot_be_had_compressed_or_in_ranges(confined, api):
    api.answer = lambda request: request.reply(gzip.compress(KEY.encode()), Content_Encoding="gzip")
    tool = confined(api)
    text = get(tool, "'GET', url")
    assert text.startswith("403") and "compressed" in text and KEY not in text
    assert api.heard.pop().headers["Accept-Encoding"] == "identity"
    assert get(tool, "'GET', url, headers={'Range': 'bytes=0-9'}").startswith("403")
    assert not api.heard


def test_a_malformed_reply_is_not_quoted(confined, api):
    api.answer = lambda request: request.wfile.write(f"HTTP/1.1 200 OK\r\n{KEY}\r\n\r\n".encode())
    code = (
        "import requests\ntry: text = requests.get(url).text\nexcept OSError as e: text = repr(e)"
    )
    text = found(confined(api), code)
    assert "not valid HTTP" in text and KEY not in text


def test_a_redirect_to_another_listed_host_does_not_carry_it(confined, api):
    def answer(request):
        there = f"https://blog.api.test:{api.port}/?echo={KEY}"
        request.reply(status=302, Location=there) if request.path == "/" else request.reply()

    api.answer = answer
    text = get(confined(api, hosts=["pay", "blog"]), "'GET', url, headers={'X-Key': key}")
    assert text.startswith("403") and "does not bind" in text and KEY not in text
    assert [heard.headers["Host"] for heard in api.heard] == [f"pay.api.test:{api.port}"]


@pytest.mark.parametrize(
    ("tool", "request_", "why"),
    [
        ("holder", "'GET', url.replace('pay', 'blog'), auth=(key, '')", "does not bind"),
        (
            "other",
            "'GET', url, params={'k': 'placeholder_for_API_KEY'}",
            "not in this tool's `secrets`",
        ),
        ("holder", "'TRACE', url, auth=(key, '')", "no TRACE"),
        ("holder", "'POST', url, json={'note': key}", "in the body"),
        ("holder", "'GET', url + '/' + key", "in the path"),
        ("holder", "'GET', url, headers={'User-Agent': key}", "User-Agent"),
        ("holder", "'GET', url, headers={'X-Key': key + '-pad'}", "longer word"),
        ("holder", "'GET', url, headers={'X-Key': 'pad.' + key}", "longer word"),
        (
            "holder",
            "'GET', url, auth=(key, ''), headers={'Host': f'blog.api.test:{port}'}",
            "may not reach",
        ),
        (
            "holder",
            "'GET', url, headers={'X-Key': key, 'X-Forwarded-Host': 'evil.test'}",
            "x-forwarded-host",
        ),
        ("holder", "'GET', url, params={'k': os.environ['USER_TOKEN']}", "this run's `secrets`"),
    ],
)
def test_a_request_that_would_misplace_it_is_not_sent(confined, api, tool, request_, why):
    code = f"import requests; requests.request({request_}).status_code"
    result = confined(api, hosts=["pay", "blog"]).call(code, tool)
    assert not api.heard
    assert result.value["value"] == 403 and why in result.content


@pytest.mark.parametrize(("name", "signer"), [("pay", "unknown.pem"), ("blog", "ca.pem")])
def test_it_goes_only_to_a_host_that_proves_its_name(confined, serve, tmp_path, name, signer):
    impostor = serve(server_context(f"{name}.api.test", tmp_path / signer))
    result = confined(impostor).call(
        "import requests; requests.get(url, auth=(key, ''), verify=False)"
    )
    assert not impostor.heard and "certificate that the proxy does not trust" in result.content


def test_plain_http_carries_it_only_to_loopback(confined, serve):
    plain = serve(False)
    confined(plain).value("import requests; requests.get(url, params={'k': key}).status_code")
    assert plain.heard[0].path == f"/?k={KEY}"


def test_plain_http_to_another_machine_does_not_carry_it(serve, monkeypatch):
    """The service is on loopback, and the route is told that it is not."""
    plain, (tool, near) = serve(False), socket.socketpair()
    reports, host = socket.socketpair(type=socket.SOCK_SEQPACKET)
    site = Site("pay.api.test", True, (), (Credential("API_KEY", KEY, (), True),))
    route = Route("127.0.0.1", plain.port, (site,), ())
    assert not replace(route, address="192.0.2.1").is_loopback
    monkeypatch.setattr(Route, "is_loopback", False)
    with tool, host:
        for answer in (pickle.dumps(route), b"+", b"+"):
            host.send(answer)
        tool.sendall(b"GET /?k=placeholder_for_API_KEY HTTP/1.0\r\nHost: pay.api.test\r\n\r\n")
        tool.shutdown(socket.SHUT_WR)
        Connection(route, near, reports, new_authority(), Pool()).serve()
        assert b"over plain HTTP" in tool.recv(9999) and not plain.heard


def test_each_run_sends_its_own_token_and_none_is_stored(confined, api, tmp_path):
    tokens = ["gho_annsOwnToken1234567890", "gho_bobsOwnToken0987654321"]
    api.answer = lambda request: request.reply(request.headers["X-Token"])
    tool = confined(api)
    for token in tokens:
        run = tool.executor.start(secrets={"USER_TOKEN": token})
        text = get(tool, "'GET', url, headers={'X-Token': os.environ['USER_TOKEN']}", run=run)
        assert text.startswith("200") and token not in text
    assert [heard.headers["X-Token"] for heard in api.heard] == tokens
    assert api.connections == 2
    stored = b"".join(
        path.read_bytes() for path in tmp_path.parent.glob("state*/store.db*") if path.is_file()
    )
    assert b"USER_TOKEN" in stored and not any(token.encode() in stored for token in tokens)


def test_each_request_is_in_the_calls_record(confined, api):
    code = """
        import requests
        requests.post(url + "/v1/refunds?code=1234", auth=(key, ""))
        requests.get(url + "/v1/keys").status_code
    """
    tool = confined(api, entry='requests: ["POST /v1/refunds"]')
    result = tool.call(code)
    connections = AuditLog(tool.executor.store).call(result.id).connections
    sent, refused = (entry for entry in connections if "method" in entry)
    assert sent == {
        "host": "pay.api.test",
        "port": api.port,
        "address": "127.0.0.1",
        "method": "POST",
        "path": "/v1/refunds",
        "credentials": ["API_KEY"],
        "status": 200,
        "allowed": True,
        "reason": None,
    }
    assert (refused["path"], refused["allowed"]) == ("/v1/keys", False)
    assert "Its `requests` are POST /v1/refunds" in result.content


def test_a_request_that_misses_the_record_is_not_sent(confined, api, monkeypatch):
    from sandbox.isolation.linux.group import Group

    monkeypatch.setattr(Group, "record_request", lambda *_: False)
    assert confined(api).call("import requests; requests.get(url).ok").status == "error"
    assert not api.heard


def test_an_open_connection_sends_the_token_that_its_process_has_now(confined, api, monkeypatch):
    """A session or an MCP server keeps its connections when its run resumes with a new token."""
    from sandbox.isolation.linux.group import Group

    old, new = "gho_theOldToken1234567890", "gho_theNewToken0987654321"
    record = Group.record_request

    def record_and_renew(group, entry):
        group.secrets = {"USER_TOKEN": new}
        return record(group, entry)

    monkeypatch.setattr(Group, "record_request", record_and_renew)
    confined(api, secrets={"USER_TOKEN": old}).value("""
        import requests
        web = requests.Session()
        [web.get(url, headers={"X-Token": os.environ["USER_TOKEN"]}).ok for _ in range(2)]
    """)
    assert [heard.headers["X-Token"] for heard in api.heard] == [old, new]


def test_a_malformed_request_is_not_quoted_in_the_record(confined, serve):
    tool = confined(serve(False))
    result = tool.call("""
        import socket
        stream = socket.create_connection(("pay.api.test", port))
        stream.sendall(b"GET /?code=s3cret x HTTP/1.1\\r\\n\\r\\n")
        stream.recv(12).decode()
    """)
    recorded = str(AuditLog(tool.executor.store).call(result.id).connections)
    assert "malformed" in recorded and "s3cret" not in recorded
