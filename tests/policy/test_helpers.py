import os
from contextlib import suppress
from email.utils import getaddresses
from urllib.parse import urlsplit

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sandbox.models import Verdict
from sandbox.policy.addresses import domain, host, within

SEEDED = settings(
    derandomize=True,
    max_examples=300,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


class Ambiguous(Exception):
    """Apart from ValueError, so that a failure of the other parser fails the test."""


def answer(helper, *arguments):
    try:
        return helper(*arguments)
    except ValueError:
        raise Ambiguous from None


def pieces(*choices, most):
    return st.lists(st.sampled_from(choices), max_size=most)


NOISE = pieces("b.test", "80", "%40", *"@:/\\?#.%[]<>(),; \t\n\"'", most=3).map("".join)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://Example.COM./a?b=c@d.test", "example.com"),
        ("https://example.com@other.test/", "other.test"),
        ("https://example.com:pw@other.test:8443", "other.test"),
        ("https://other.test#@example.com", "other.test"),
        ("https://exаmple.com/", "xn--exmple-4nf.com"),
        ("http://[::ffff:192.0.2.1]/", "192.0.2.1"),
    ],
)
def test_host(url, expected):
    assert host(url) == expected


@pytest.mark.parametrize(
    "url",
    [
        "example.com",
        "https://example.com\\@other.test/",
        "https://a@b@example.com/",
        "https://example.com https://other.test",
        "https://exam\tple.com/",
        "https://example.com/\n",
        "https://example%2ecom/",
        "https://example。com/",
        "https://straße.test/",
        "http://3221225985/",
        "http://0300.0.2.1/",
        "file:///etc/hostname",
    ],
)
def test_an_ambiguous_url_fails(url):
    with pytest.raises(ValueError, match="host"):
        host(url)


@SEEDED
@given(NOISE, NOISE)
def test_host_agrees_with_urllib_or_fails(before, after):
    url = f"https://{before}a.test{after}"
    with suppress(Ambiguous):
        assert answer(host, url) == urlsplit(url).hostname.removesuffix(".")


@SEEDED
@given(NOISE, st.sampled_from(["ann@A.test", "<ann@a.test>", "Ann <ann@a.test>"]), NOISE)
def test_domain_agrees_with_the_mail_library_or_fails(before, middle, after):
    address = before + middle + after
    with suppress(Ambiguous):
        ours = answer(domain, address)
        theirs = [found.partition("@")[2] for _, found in getaddresses([address])]
        assert [name.lower().removesuffix(".") for name in theirs] == [ours]


@pytest.mark.parametrize(
    "address", ["ann@Example.com", "Ann Lee <ann+x@example.com>", '"Lee, Ann" <ann@example.com>']
)
def test_domain(address):
    assert domain(address) == "example.com"


@pytest.mark.parametrize(
    "address",
    [
        "eve@other.test, ann@example.com",
        "eve@other.test <ann@example.com>",
        "eve@other.test@example.com",
        '"eve@other.test"@example.com',
        "eve%other.test@example.com",
        "ann@example.com\nBcc: eve",
        "example.com",
    ],
)
def test_an_ambiguous_address_fails(address):
    with pytest.raises(ValueError, match="exactly one address"):
        domain(address)


@pytest.fixture
def workdir(tmp_path):
    root = tmp_path / "workspace"
    (root / "public/deep/er").mkdir(parents=True)
    (root / "secret").mkdir()
    (root / "public/out").symlink_to("../secret")
    (root / "secret/in").symlink_to("../public/deep/er")
    (root / "public/loop").symlink_to("loop")
    (root / "public/via").symlink_to("loop/../out")
    return str(root)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("public", True),
        ("./secret/../public/new.txt", True),
        ("public/../secret/key", False),
        ("public-not/a", False),
        ("public/out/key", False),
        ("/public", False),
    ],
)
def test_within(workdir, path, expected):
    assert within(workdir, path, "public") is expected


@SEEDED
@given(
    st.sampled_from(["public", "secret", "public/out", "secret/in", "public/via"]),
    pieces("..", "..", ".", "", "public", "secret", "deep", "out", "in", most=3),
)
def test_within_agrees_with_the_kernel_or_fails(workdir, start, steps):
    path = "/".join([start, *steps])
    public = {os.stat(folder).st_ino for folder, _, _ in os.walk(f"{workdir}/public")}
    for reading in (path, os.path.normpath(path)):
        with suppress(Ambiguous, OSError):
            ours = answer(within, workdir, path, "public")
            assert ours == (os.stat(f"{workdir}/{reading}").st_ino in public)


@pytest.mark.parametrize(
    "path",
    [
        "~/a",
        "file:///a",
        "public/out/../a",
        "public/loop/../out/key",
        "public/via/key",
        "/proc/self/cwd",
        "a/" * 3000,
    ],
    ids=lambda path: path[:30],
)
def test_an_ambiguous_path_denies(workdir, decider, path):
    rules = "rules: [allow: 'within(args.path, \"public\")']"
    decide = decider(f"workdir: workspace\ntools:\n  t:\n    default: ask\n    {rules}")
    assert decide(path="public/a").verdict is Verdict.ALLOW
    assert decide(path=path).verdict is Verdict.DENY
