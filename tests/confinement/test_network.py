"""A listed destination works from unmodified clients, and nothing else is reachable."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sandbox.isolation.linux import egress
from tests.programs import SYSTEM, need
from tests.tls import server_context


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.heard.append(self.path)
        target = self.path.partition("?to=")[2]
        self.send_response(302 if target else 200)
        self.send_header("Location", target)
        self.send_header("Content-Length", "6")
        self.end_headers()
        self.wfile.write("你好".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def serve():
    servers = []

    def start(address="127.0.0.1", port=0, tls=None):
        server = ThreadingHTTPServer((address, port), Site)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.heard = []
        servers.append(server)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def resolver(monkeypatch):
    """Stands in for DNS, so that no packet is sent. Every name is loopback unless set here."""

    def resolve(name):
        resolve.asked.append(name)
        return resolve.names.get(name, ["127.0.0.1"])

    resolve.asked, resolve.names = [], {}
    monkeypatch.setattr(egress, "resolve", resolve)
    return resolve


def private(host, port):
    return f'network: [{{host: "{host}:{port}", private: true}}]'


@pytest.mark.parametrize(
    "code",
    [
        "import urllib.request; urllib.request.urlopen(url).read().decode()",
        "import requests; requests.get(url, timeout=9).content.decode()",
        "import httpx; httpx.get(url).text",
        "import asyncio, httpx; asyncio.run(httpx.AsyncClient().get(url)).text",
    ],
    ids=["urllib", "requests", "httpx", "async httpx"],
)
def test_python_clients(python, serve, code):
    port = serve().server_port
    result = python(private("api.test", port))(f"url = 'http://api.test:{port}/'\n{code}")
    assert result.value["value"] == "你好", result


@pytest.mark.parametrize(
    "argv",
    [
        ["curl", "-sS"],
        [
            "node",
            "-e",
            "fetch(process.argv[1]).then(r => r.text()).then(t => process.stdout.write(t))",
        ],
    ],
    ids=["curl", "node"],
)
def test_programs(command, serve, argv):
    need(argv[0], SYSTEM)
    port = serve().server_port
    result = command(private("*.api.test", port))(*argv, f"http://eu.api.test:{port}/")
    assert result.value["stdout"] == "你好", result


def test_https_checks_the_real_certificate(make_executor, serve, tmp_path):
    tls = server_context("a.api.test", tmp_path / "ca.pem")
    port = serve(tls=tls).server_port
    keys = (
        f"{private('*.api.test', port)}, files: {{read: [ca.pem]}}, env: {{SSL_CERT_FILE: ca.pem}}"
    )
    executor = make_executor(f"tools: {{http_request: {{default: allow, {keys}}}}}")
    good, bad = (
        executor.start().call("http_request", {"url": f"https://{host}.api.test:{port}/"})
        for host in "ab"
    )
    assert good.value["body"] == "你好"
    assert "certificate" in bad.content


def test_a_redirect_cannot_lead_to_another_address_on_the_same_port(python, serve):
    port = serve().server_port
    other = serve("127.0.0.2", port)
    url = f"http://127.0.0.1:{port}/?to=http://127.0.0.2:{port}/"
    code = f"import urllib.request; urllib.request.urlopen({url!r}).status"
    result = python(f'network: ["127.0.0.1:{port}"]')(code)
    assert not other.heard
    assert f"127.0.0.2:{port} is not a destination" in result.content
    python(f'network: ["127.0.0.1:{port}", "127.0.0.2:{port}"]')(code)
    assert other.heard


@pytest.mark.parametrize("isolation", ["kernel", "process"])
def test_http_request_follows_redirects_within_a_site_only(make_executor, serve, isolation):
    first, second = serve(), serve()
    here, there = (f"127.0.0.1:{server.server_port}" for server in (first, second))
    entry = f'{{default: allow, after_untrusted: allow, network: ["{here}"]}}'
    run = make_executor(f"tools: {{http_request: {entry}}}", isolation=isolation).start()

    def get(url):
        return run.call("http_request", {"url": url})

    assert get(f"http://{here}/?to=/next").value["url"] == f"http://{here}/next"
    assert get(f"http://{here}/?to=http://{there}/").value["status"] == 302
    assert "not a destination" in get(f"http://{there}/").content
    assert get("file:///dev/null").status == "error"
    assert not second.heard


def test_another_port_of_a_listed_name_is_refused(python, serve):
    listed, other = serve().server_port, serve()
    code = f"import urllib.request; urllib.request.urlopen('http://api.test:{other.server_port}')"
    assert python(private("api.test", listed))(code).status == "error"
    assert not other.heard


@pytest.mark.parametrize(
    "name", ["data.other.test", "api.test.other.test", "xapi.test", "a.api.test"]
)
def test_a_name_that_is_not_listed_is_never_looked_up(python, resolver, name):
    call = python(private("api.test", 80))
    assert call(f"import socket; socket.gethostbyname({name!r})").status == "error"
    assert resolver.asked == []
    assert call("import socket; socket.gethostbyname('API.test')").value["value"] == "127.0.0.1"
    assert resolver.asked == ["api.test"]


def test_a_connection_to_a_name_server_reaches_only_the_stub(python):
    code = "import socket; repr(socket.create_connection(('127.0.0.9', 53)).getpeername())"
    assert python(private("api.test", 80))(code).value["value"] == "''"


# Only the look-up is tried, so that nothing is sent to these even if the guard fails.
@pytest.mark.parametrize(
    "address",
    ["127.0.0.1", "10.1.2.3", "192.168.0.1", "169.254.1.1", "100.64.0.1", "0.0.0.0", "::1",
     "fd00::1", "fe80::1", "64:ff9b::a01:203"],
)  # fmt: skip
def test_a_name_that_resolves_to_a_private_address_is_refused(python, resolver, address):
    resolver.names["api.test"] = [address]
    code = "import socket; socket.getaddrinfo('api.test', 80)[0][4][0]"
    assert "private" in python("network: [api.test]")(code).content
    assert python(private("api.test", 80))(code).value["value"] == address


def test_a_private_address_is_allowed_once_it_is_listed_too(python, serve):
    site = serve()
    port = site.server_port
    code = f"import urllib.request; urllib.request.urlopen('http://api.test:{port}').status"
    assert python(f'network: ["api.test:{port}"]')(code).status == "error"
    assert not site.heard
    assert python(f'network: ["api.test:{port}", "127.0.0.1:{port}"]')(code).value["value"] == 200


def test_a_refused_connection_looks_as_it_would_outside(python):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        code = f"import socket; socket.create_connection(('127.0.0.1', {port}))"
        assert "ConnectionRefusedError" in python(f'network: ["127.0.0.1:{port}"]')(code).content


def test_a_tool_that_runs_no_programs_cannot_listen(make_executor):
    def listen():
        __import__("socket").socket().bind(("127.0.0.1", 0))

    executor = make_executor("tools: {listen: {default: allow, network: [api.test]}}", listen)
    assert "PermissionError" in executor.start().call("listen", {}).content


def test_connections_and_refusals_are_in_the_record(python, serve, cli):
    port = serve().server_port
    code = f"""
        import contextlib, socket
        socket.create_connection(("api.test", {port}))
        with contextlib.suppress(OSError):
            socket.create_connection(("other" + ".test", {port}))
    """
    shown = cli("audit", "show", python(private("api.test", port))(code).id).stdout
    connections = [line for line in shown.splitlines() if '"allowed"' in line]
    assert (
        f'"host": "api.test", "port": {port}, "address": "127.0.0.1", "allowed": true'
        in connections[0]
    )
    assert '"host": "other.test", "port": null, "address": null, "allowed": false' in connections[1]


def test_http_request_cannot_ask_a_listed_server_for_another_site(make_executor, serve):
    site = serve()
    here = f"127.0.0.1:{site.server_port}"
    run = make_executor(f'tools: {{http_request: {{default: allow, network: ["{here}"]}}}}').start()
    run.call("http_request", {"url": f"http://{here}/", "headers": {"host": "other.test"}})
    assert not site.heard


def test_a_socket_with_a_timeout_does_not_wait_longer_for_its_connection(python):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        address = full.getsockname()
        code = f"""
            import errno, socket
            client = socket.socket(); client.setblocking(False)
            [errno.errorcode[client.connect_ex({address})] for _ in range(2)]
        """
        with socket.create_connection(address):
            result = python(f'network: ["127.0.0.1:{address[1]}"]')(code)
    assert result.value["value"] == ["EINPROGRESS", "EALREADY"]
