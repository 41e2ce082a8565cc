from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.calls import Verdict
from sandbox.policy.addresses import domain, host, within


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


@settings(derandomize=True, max_examples=500, database=None)
@given(st.lists(st.sampled_from(["a.test", "b", *"@:/\\?#.%[] \t;", "80"]), max_size=8))
def test_host_agrees_with_urllib_or_fails(pieces):
    url = "https://" + "".join(pieces)
    try:
        ours = host(url)
    except ValueError:
        return
    assert ours == urlsplit(url).hostname.removesuffix(".")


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
