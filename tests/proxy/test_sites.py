"""A listed name opens no other site at its address, and `requests` limits what a site is sent."""

import textwrap

import pytest

RAW = """
    import socket, ssl
    stream = socket.create_connection(("pay.api.test", port))
    if url.startswith("https"):
        context = ssl.create_default_context()
        context.check_hostname = False
        stream = context.wrap_socket(stream, server_hostname={name!r})
    stream.sendall(b"{before}GET / HTTP/1.1\\r\\nHost: {host}\\r\\n\\r\\n")
    stream.recv(12).decode()
"""
OK = "HTTP/1.1 200"


def ask(tool, name="pay.api.test", host="pay.api.test", before=""):
    result = tool.call(RAW.format(name=name, host=host, before=before))
    return result.value["value"] if result.status == "ok" else None


@pytest.mark.parametrize("entry", ["", "inspect: false"])
def test_tls_must_name_a_listed_site(confined, api, entry):
    tool = confined(api, bound="elsewhere.test", entry=entry)
    assert ask(tool, name="evil.api.test", host="evil.api.test") is None
    assert ask(tool, name=None) is None
    assert not api.heard
    assert ask(tool) == OK


@pytest.mark.parametrize("secure", [True, False])
def test_host_must_name_a_listed_site(confined, serve, secure):
    api = serve(secure)
    tool = confined(api, bound="elsewhere.test")
    for host in ("evil.api.test", "pay.api.test:1", "pay.api.test@evil.api.test", ""):
        assert ask(tool, host=host) == "HTTP/1.1 403"
    for before in ("\\r\\n", " ", "\\t", "\\x0b", "1", "-"):
        assert ask(tool, host="evil.api.test", before=before) != OK
    assert not api.heard
    assert ask(tool, host="PAY.api.test.") == OK


def test_a_second_request_on_a_connection_is_checked_too(confined, serve):
    api = serve(False)
    code = """
        import http.client
        web, statuses = http.client.HTTPConnection("pay.api.test", port), []
        for host in ("pay.api.test", "evil.api.test"):
            web.request("GET", "/", headers={"Host": host})
            statuses.append((reply := web.getresponse()).status)
            reply.read()
        statuses
    """
    assert confined(api, bound="elsewhere.test").value(code) == [200, 403]
    assert len(api.heard) == 1


def test_requests_limits_methods_and_paths(confined, api):
    allowed = ["GET /v1/charges/ch_1", "HEAD /v1/charges/a/b", "GET /v1/%63harges/1?x=/../y"]
    allowed += ["POST /v1/tickets/7/replies", "GET /v1/charges/group%2Fname", "GET /files/a.json"]
    refused = ["POST /v1/charges/ch_1", "GET /v1/keys", "GET /v1/charges", "GET /v1/chargesX/1"]
    refused += ["get /v1/charges/1", "POST /v1/tickets/7/x/replies", "POST /v1/tickets/7/replies/"]
    refused += [
        f"GET /v1/charges/{trick}keys"
        for trick in ("../", "%2e%2e/", "..%2f", "..;/", "%252e%252e/", "..%5c", "%c0%ae%c0%ae/")
    ]
    refused += ["GET /v1/charges/%ef%bc%8e%ef%bc%8e/keys", "GET /v1%2Fcharges/1"]
    refused += ["POST /v1/tickets/7%3f/replies", "POST /v1/tickets/7/replies?_method=DELETE"]
    refused += ["POST /v1/tickets/7/replies?a=1;.method=PUT", "POST /v1/tickets/;/replies"]
    refused += ["GET /files/keys;.json"]
    refused += [f"GET https://pay.api.test:{api.port}/v1/keys", "CONNECT /v1/charges/1"]
    code = f"""
        import http.client
        def status(line, **more):
            web = http.client.HTTPSConnection("pay.api.test", port)
            web.request(*line.split(), **more)
            return web.getresponse().status
        [
            *map(status, {allowed + refused!r}),
            status("GET /v1/charges/1", headers={{"X_HTTP_Method_Override": "DELETE"}}),
            status("GET /v1/charges/1", body=b"DELETE /v1/keys HTTP/1.1"),
        ]
    """
    entry = 'requests: ["GET /v1/charges/*", "POST /v1/tickets/*/replies", "GET /files/*.json"]'
    statuses = confined(api, entry=entry, bound="elsewhere.test").value(code)
    assert [f"{heard.method} {heard.path}" for heard in api.heard] == allowed
    assert statuses == [200] * len(allowed) + [403] * (len(refused) + 2)


def test_requests_holds_for_an_address_too(make_executor, serve):
    api = serve(False)
    network = f'[{{host: "127.0.0.1:{api.port}", requests: [GET]}}]'
    run = make_executor(
        f"tools: {{http_request: {{default: allow, after_untrusted: allow, network: {network}}}}}"
    ).start()
    for method in ("GET", "DELETE"):
        run.call("http_request", {"url": f"http://127.0.0.1:{api.port}/a", "method": method})
    assert [heard.method for heard in api.heard] == ["GET"]


def test_tls_for_one_listed_site_does_not_reach_another(confined, api):
    """Or else a site with no limits would be a way round those of its neighbour."""
    tool = confined(api, hosts=["pay", "blog"])
    code = "import socket; socket.getaddrinfo('blog.api.test', port)\n"
    code += textwrap.dedent(RAW.format(name="blog.api.test", host="pay.api.test", before=""))
    assert tool.value(code) == "HTTP/1.1 403" and not api.heard


def test_a_first_line_that_comes_in_pieces_is_checked_too(confined, serve):
    api = serve(False)
    code = """
        import socket, time
        stream = socket.create_connection(("pay.api.test", port))
        stream.sendall(b"-")
        time.sleep(0.3)
        stream.sendall(b"GET / HTTP/1.1\\r\\nHost: evil.api.test\\r\\n\\r\\n")
        stream.recv(12).decode()
    """
    assert confined(api, bound="elsewhere.test").value(code) == "HTTP/1.1 403" and not api.heard


def test_a_refusal_is_told_however_many_requests_came_before(confined, serve):
    code = """
        import http.client, socket
        web = http.client.HTTPConnection("pay.api.test", port)
        for _ in range(101):
            web.request("GET", "/")
            web.getresponse().read()
        socket.getaddrinfo("blog.api.test", port)
    """
    assert "blog.api.test is not a destination" in confined(serve(False)).call(code).content


def test_a_full_record_stops_requests_and_hides_no_connection():
    from sandbox.isolation.linux.group import Group

    group, request = Group(0, "", list), {"method": "GET", "reason": None}
    assert sum(group.record_request(dict(request)) for _ in range(10_005)) == 10_000
    group.record("db.test", 5432, "127.0.0.1", None)
    assert not group.record_request(dict(request))
    assert len(group.connections) == 10_002 and group.connections[-1]["host"] == "db.test"
    (ended := Group(0, "", list)).is_recorded = True
    assert not ended.record_request(request)
