import os
from pathlib import Path

import pytest

from sandbox.errors import PolicyError

SECRET = 'canary/"pass word"+123'
POLICY = """
limits: {output: 1kB}
tools:
  holder: {use: run_python, default: allow, secrets: [MY_PASSWORD], options: {restricted: false}}
  other: {use: run_python, default: allow, options: {restricted: false}}
"""
START = "import base64, json, os, urllib.parse; s = os.environ['MY_PASSWORD']\n"


@pytest.fixture
def run(make_executor, tmp_path):
    (tmp_path / ".env").write_bytes(f"\ufeffMY_PASSWORD='{SECRET}'\r\n".encode())
    return make_executor(POLICY).start(f"My password is {SECRET}")


def test_only_the_tool_that_lists_a_secret_gets_it(run):
    assert run.call("holder", {"code": START + "len(s)"}).value["value"] == len(SECRET)
    assert "KeyError" in run.call("other", {"code": START}).content
    assert "MY_PASSWORD" not in os.environ


@pytest.mark.parametrize(
    "code",
    [
        "s",
        "{s: [s]}",
        "print(s)",
        "raise ValueError(s)",
        "json.dumps(s)",
        "urllib.parse.quote(s, safe='')",
        "urllib.parse.quote(s)",
        "base64.b64encode(b'user:' + s.encode()).decode()",
    ],
)
def test_a_secret_is_scrubbed_from_the_result_and_the_store(run, code):
    result = run.call("holder", {"code": START + code})
    assert "[secret MY_PASSWORD]" in result.content
    assert "canary" not in repr(result)
    store = Path(os.environ["SANDBOX_STORE"])
    stored = b"".join(p.read_bytes() for p in store.parent.glob(f"{store.name}*") if p.is_file())
    assert b"MY_PASSWORD" in stored
    assert b"canary" not in stored


def test_the_output_limit_does_not_cut_a_secret_in_half(run):
    for padding in range(960, 985, 4):
        code = f"{START}'x' * {padding} + s * 500"
        assert "can" not in run.call("holder", {"code": code}).content


def test_a_missing_secret_stops_start_up(make_executor):
    with pytest.raises(PolicyError, match=r"policy.yaml:4: .*MY_PASSWORD is not set"):
        make_executor(POLICY)


def test_no_half_of_a_secret_is_left_beside_a_cut_in_the_middle(run):
    for padding in range(0, 20, 3):
        code = f"{START}print('x' * {padding} + s * 500 + 'x' * {padding})"
        output = run.call("holder", {"code": code}).value["output"]
        assert "[Cut at" in output
        assert not any(SECRET[start : start + 5] in output for start in range(len(SECRET) - 4))
