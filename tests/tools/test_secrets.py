import base64
import html
import json
import os
import urllib.parse
from pathlib import Path

import pytest
from pydantic import BaseModel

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


KEY = "sk_live_Zq8Canary?>?~~~Xw3Vb7Tn"


class Settings(BaseModel):
    missing: int


def stored():
    store = Path(os.environ["SANDBOX_STORE"])
    return b"".join(p.read_bytes() for p in store.parent.glob(f"{store.name}*") if p.is_file())


def respell(how: str, value: str = ""):
    value = value or os.environ["PAY_KEY"]
    if how == "pydantic":
        Settings.model_validate({"the_key": value, "again": value})
    return {
        "stripped": f"Bearer {value.strip()}",
        "url-safe": base64.urlsafe_b64encode(value.encode()).decode(),
        "query": urllib.parse.urlencode({"q": value}),
        "html": html.escape(value),
        "head": f"'{value[:22]}'",
        "middle": value[6:-4],
        "ends": f"{value[:11]}…{value.strip()[-7:]}",
    }[how]


@pytest.mark.parametrize("kind", ["secret", "sensitive"])
def test_shortened_stripped_and_encoded_values_do_not_leak(make_executor, monkeypatch, kind):
    monkeypatch.setenv("PAY_KEY", KEY + "\n")
    keys = "secrets: [PAY_KEY]" if kind == "secret" else "sensitive: [value]"
    policy = f"tools: {{respell: {{default: allow, runs_in: host, {keys}}}}}"
    executor = make_executor(policy, respell)
    for how in ("pydantic", "stripped", "url-safe", "query", "html", "head", "middle", "ends"):
        run = executor.start()
        result = run.call("respell", {"how": how, "value": (KEY + "\n") * (kind == "sensitive")})
        seen = stored() + repr(result).encode() * (kind == "secret")
        for piece in (b"Zq8", b"Canary", b"Vb7Tn", base64.urlsafe_b64encode(KEY.encode())[12:32]):
            assert piece not in seen, how


def test_keys_and_tidied_forms_of_a_sensitive_value_stay_out_of_the_log(make_executor):
    def pay(split: dict[str, int]):
        return [account.replace(" ", "").upper() for account in split]

    run = make_executor("tools: {pay: {default: allow, sensitive: [split]}}", pay).start()
    assert run.call("pay", {"split": {"8937 0400 4405": 5, "canary": 1}}).status == "ok"
    assert b"893704004405" not in stored()
    assert b"CANARY" not in stored()


@pytest.mark.parametrize(
    ("secret", "ordinary", "leak"),
    [
        (
            "https://hooks.chat.test/services/a1b2c3d4e5f6g7h8i9",
            "https://hooks.chat.test/services/ https://...",
            "b2c3d4e5f6g7h8",
        ),
        (
            "-----BEGIN KEY-----\nMIIEvQ+BADANBg/qhkiG9w0\n",
            "-----BEGIN KEY-----",
            "MIIEvQ+BADANBg/q",
        ),
        ("sk-vendor-api03-" + "a1B2c3D4" * 4, "sk-vendor-api03-Z9y8", "sk-vendor-api03-a1B2"),
    ],
)
def test_text_that_only_resembles_a_secret_is_left_alone(secret, ordinary, leak):
    from sandbox.redaction import Scrubber

    scrub = Scrubber({secret: "[gone]"}).text
    assert scrub(f"{ordinary} {leak} {secret}") == f"{ordinary} [gone] [gone]"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_env_file_that_is_not_utf8_spoils_only_its_own_values(make_executor, tmp_path, encoding):
    text = "# réglages\r\nPLAIN_KEY=canary-1\r\nODD_KEY=clé-canary\r\n"
    (tmp_path / ".env").write_bytes(text.encode(encoding))
    policy = "tools: {{calculator: {{default: allow, secrets: [{}]}}}}"
    assert (
        make_executor(policy.format("PLAIN_KEY")).registry.secrets.values["PLAIN_KEY"] == "canary-1"
    )
    if encoding == "cp1252":
        with pytest.raises(PolicyError, match=r"ODD_KEY in \.env is not UTF-8"):
            make_executor(policy.format("ODD_KEY"))


class Card(BaseModel):
    number: str
    brand: str


def test_nested_fields_and_fields_of_results_stay_out_of_the_log(make_executor):
    def pay(cards: list[Card], rows: int = 1, as_text: bool = False):
        print("paid with", cards[0].number, "by canary-ssn-0")
        people = [{"ssn": f"canary-ssn-{n}", "town": "Oslo"} for n in range(rows)]
        return json.dumps({"people": people}) if as_text else {"people": people}

    policy = "tools: {pay: {default: allow, limits: {output: 20kB}, sensitive: [%s]}}"
    executor = make_executor(policy % "cards.number, result.people.ssn", pay)
    cards = [{"number": "canary-4111", "brand": "Visa"}]
    for more in ({"rows": 300}, {}, {"as_text": True}, {"rows": 3000}):
        assert "canary-ssn-0" in executor.start().call("pay", {"cards": cards, **more}).content
        assert b"Oslo" in stored()
    for wrong in ([{"numbr": "canary-4111"}], "canary-4111"):
        assert executor.start().call("pay", {"cards": wrong}).status == "invalid"
    assert b"Visa" in stored()
    assert b"canary" not in stored()
    with pytest.raises(PolicyError, match=r"no argument 'cards\.numbr'\. Did you mean 'number'"):
        make_executor(policy % "cards.numbr", pay)
    with pytest.raises(PolicyError, match="no argument 'card'"):
        make_executor(policy % "card", pay)


def test_a_secret_among_many_records_is_found(make_executor, monkeypatch):
    monkeypatch.setenv("PAY_KEY", KEY)

    def rows(given: list[dict]):
        return [*given, {"key": os.environ["PAY_KEY"][3:]}]

    run = make_executor("tools: {rows: {default: allow, secrets: [PAY_KEY]}}", rows).start()
    many = [{"n": n} for n in range(500)]
    assert run.call("rows", {"given": many}).value == [*many, {"key": "[secret PAY_KEY]"}]
    assert run.call("rows", {"given": [*many, {"key": KEY}]}).status == "denied"
