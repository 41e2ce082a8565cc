"""Properties of the proxy's own parsing, on seeded random input."""

import posixpath
import socket
import threading
from contextlib import suppress
from urllib.parse import unquote

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from sandbox.grants import Credential
from sandbox.proxy.certificates import new_authority
from sandbox.proxy.credentials import Mask
from sandbox.proxy.routes import Route, Site
from sandbox.proxy.rules import permits
from sandbox.proxy.server import Connection
from sandbox.proxy.upstream import Pool, Target
from tests.proxy.services import KEY, Service

CREDENTIALS = (Credential("API_KEY", KEY, (), True),)


def pieces(*choices, most=12):
    return st.lists(st.sampled_from(choices), max_size=most).map("".join)


@seed(1)
@settings(max_examples=1500, deadline=None)
@given(pieces("/", ".", "..", "%2e", "%2f", "%5c", "\\", "%25", "2e", ";", "a", "%00", "%20"))
def test_a_permitted_path_stays_below_its_pattern_however_a_server_reads_it(rest):
    path = f"/public/{rest}"
    if permits([("GET", "/public/*")], "GET", path):
        for reading in (path, unquote(path), unquote(unquote(path))):
            segments = reading.replace("\\", "/").split("/")
            for tidy in (str, lambda segment: segment.partition(";")[0].strip()):
                assert (posixpath.normpath("/".join(map(tidy, segments))) + "/").startswith(
                    "/public/"
                )


@seed(2)
@settings(max_examples=300, deadline=None)
@given(pieces(KEY, KEY[:9], KEY[9:], " ", "\n", "x" * 70, "é"), st.sets(st.integers(1, 400)))
def test_masking_does_not_depend_on_how_a_stream_is_cut(text, cuts):
    data, mask = text.encode(), Mask(CREDENTIALS, {})
    ends = [*sorted(cut for cut in cuts if cut < len(data)), len(data)]
    parts = [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    assert b"".join(map(mask.stream, [*parts, b""])) == data.replace(KEY.encode(), b"*" * len(KEY))


@seed(3)
@given(st.integers(1, len(KEY) - 1))
def test_what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one(length):
    right, wrong = (
        Mask(CREDENTIALS, {}).stream(b"x" * 99 + guess)
        for guess in (KEY[:length].encode(), b"x" * length)
    )
    assert len(right) == len(wrong)


@pytest.fixture(scope="module")
def through_proxy():
    """Sends raw bytes through the proxy, and gives the requests that Python's own server read."""
    service, authority = Service(), new_authority()
    site = Site("api.test", True, (("POST", "/open"),), ())
    route = Route("127.0.0.1", service.port, (site,), ())

    def send(data):
        service.heard.clear()
        tool, near = socket.socketpair()
        reports, host = socket.socketpair(type=socket.SOCK_SEQPACKET)
        proxy = threading.Thread(target=Connection(route, near, reports, authority, pool).serve)
        with tool, host:
            proxy.start()
            host.recv(9)
            for _ in range(20):
                host.send(b"+")
            tool.sendall(data)
            tool.settimeout(0.02)
            with suppress(OSError):
                while tool.recv(9999):
                    pass
            tool.close()
            proxy.join()
        return list(service.heard)

    pool = Pool()
    yield send
    while idle := pool.take(Target(route.run, route.address, route.port, site, None)):
        idle.socket.close()
    service.close()


SMUGGLED = "DELETE /closed HTTP/1.1\r\nHost: evil.test\r\n\r\n"
FRAMING = [
    f"{name}{colon}{value}{end}"
    for name, values in {
        "Content-Length": ["0", "5", "+5", "5, 0", "0x5", str(len(SMUGGLED) + 5)],
        "Transfer-Encoding": ["chunked", "chunked, identity", "xchunked", "\r\n chunked"],
        "Connection": ["Content-Length", "Transfer-Encoding, Host"],
        "Host": ["evil.test"],
        "X": ["a\rContent-Length: 0", "a\x0bb"],
    }.items()
    for value in values
    for colon, end in ((": ", "\r\n"), (" : ", "\r\n"), (":\t", "\n"))
]
BODIES = (
    "0\r\n\r\n",
    "0\n\n",
    f"{len(SMUGGLED):x}\r\n",
    f"{len(SMUGGLED):x};a\n\r\n",
    "\r\n",
    SMUGGLED,
)


@seed(4)
@settings(max_examples=200, deadline=None)
@given(pieces(*FRAMING, most=2), pieces(*BODIES, most=4), st.sampled_from(["1.1", "1.0"]))
def test_no_framing_smuggles_a_request_past_the_rules(through_proxy, headers, body, version):
    data = f"POST /open HTTP/{version}\r\nHost: api.test\r\n{headers}\r\n{body}{SMUGGLED}"
    for heard in through_proxy(data.encode()):
        assert (heard.method, heard.path, heard.headers.get_all("Host")) == (
            "POST",
            "/open",
            ["api.test"],
        )
        assert not (heard.headers["Content-Length"] and heard.headers["Transfer-Encoding"])


def test_a_plain_request_does_get_through(through_proxy):
    request = b"POST /open HTTP/1.1\r\nHost: api.test\r\nContent-Length: 2\r\n\r\nhi"
    assert [b"hi"] in ([heard.body for heard in through_proxy(request)] for _ in range(50))


def test_a_value_is_masked_where_json_escapes_its_slashes():
    mask = Mask((Credential("API_KEY", "wJalrXUt/K7MDENG/bPxRfiCY", (), True),), {})
    assert mask.whole(rb'"wJalrXUt\/K7MDENG\/bPxRfiCY"') == b'"placeholder_for_API_KEY"'
