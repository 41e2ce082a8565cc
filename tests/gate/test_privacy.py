from hashlib import sha256

import pytest

from sandbox import Answer, Status, tool
from sandbox.audit import AuditLog
from sandbox.errors import RunError
from sandbox.store import Change, Entry
from tests.gate.bank import stored_bytes

SECRET = "734590127734"
CARD = "4111-1111-1111-1111"
POLICY = """
tools:
  charge:
    default: allow
    runs_in: host
    after_untrusted: allow
    secrets: [BANK_PIN]
    sensitive: [card]
    rules: [{ask: args.amount > 100}]
"""


@pytest.fixture
def charged():
    return []


@pytest.fixture
def start(make_executor, monkeypatch, charged):
    monkeypatch.setenv("BANK_PIN", SECRET)

    @tool
    def charge(card: str, amount: int, memo: str = "") -> dict:
        """Charge a card."""
        charged.append(card)
        return {"receipt": f"{amount} from {card}"}

    return lambda **options: make_executor(POLICY, charge, **options)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("charge", {"card": "x", "amount": 1, "memo": f"pin {SECRET}"}),
        ("charge", {"card": "x", "amount": int(SECRET)}),
        ("charge", {"card": "x", "amount": 1, SECRET: 1}),
        (SECRET, f'{{"cut": "{SECRET}'),
    ],
)
def test_a_call_that_holds_a_secret_is_denied_and_stored_without_it(
    start, charged, name, arguments
):
    executor = start()
    result = executor.start().call(name, arguments, key="k")
    assert (result.status, charged) == (Status.DENIED, [])
    assert "[secret BANK_PIN]" in str(AuditLog(executor.store).call(result.id))
    assert SECRET not in repr(result) and SECRET.encode() not in stored_bytes(executor)


def test_nothing_else_that_is_stored_holds_a_secret(start):
    executor = start(approver=lambda request: Answer.reject(f"not {SECRET}", by=SECRET))
    run = executor.start(f"my pin is {SECRET}", {"token": SECRET})
    run.add_user_message(SECRET)
    run.add_untrusted(SECRET)
    run.transcript.append([{"content": [SECRET]}])
    arguments = '{"card": "x", "amount": 200}'
    [message] = run.execute(
        [{"id": SECRET, "function": {"name": "charge", "arguments": arguments}}]
    )
    assert "not [secret BANK_PIN]" in message["content"]
    assert executor.resume(run.id, {"token": SECRET}).context == {"token": SECRET}
    assert SECRET.encode() not in stored_bytes(executor)


@pytest.mark.parametrize(
    "arguments",
    [
        {"card": CARD, "amount": 1},
        {"card": [CARD], "amount": 1},
        {"crad": CARD, "amount": 1},
        f'{{"card": "{CARD}", "amou',
    ],
)
def test_a_sensitive_argument_is_never_stored_for_a_call_that_needs_no_approval(start, arguments):
    executor = start()
    result = executor.start().call("charge", arguments, key="k")
    assert "[redacted]" in str(AuditLog(executor.store).call(result.id))
    assert CARD.encode() not in stored_bytes(executor)


def test_a_misspelled_tool_does_not_expose_a_sensitive_argument(start):
    executor = start()
    assert executor.start().call("chrage", {"card": CARD}).status is Status.DENIED
    assert CARD.encode() not in stored_bytes(executor)


def test_an_approver_cannot_edit_a_secret_in(start, charged):
    executor = start(approver=lambda _: Answer.edit({"card": "x", "amount": 1, "memo": SECRET}))
    result = executor.start().call("charge", {"card": "x", "amount": 200})
    assert (result.status, charged) == (Status.REJECTED, [])


def test_approver_tool_and_model_see_a_sensitive_argument_and_the_log_does_not(start, charged):
    executor = start()
    run = executor.start()
    waiting = run.call("charge", {"card": CARD, "amount": 200})
    assert executor.approvals.get(waiting.id).arguments["card"] == CARD
    executor.approvals.edit(waiting.id, {"card": CARD, "amount": 150})
    result = run.proceed(waiting.id)
    assert (charged, result.value) == ([CARD], {"receipt": f"150 from {CARD}"})
    logged = AuditLog(executor.store).call(waiting.id)
    assert logged.arguments == {"card": "[redacted]", "amount": 150, "memo": ""}
    assert logged.value == {"receipt": "150 from [redacted]"}
    assert CARD.encode() not in stored_bytes(executor)


def test_a_sensitive_argument_cannot_hide_another_from_the_log(start):
    executor = start()
    result = executor.start().call("charge", {"card": "mallory", "amount": 1, "memo": "mallory"})
    assert AuditLog(executor.store).call(result.id).arguments["memo"] == "mallory"


@pytest.mark.parametrize("name", ["store.db", "store.db-wal", "store.db.key", "store.db.head"])
def test_a_tool_that_may_read_the_stores_folder_cannot_read_the_store(
    make_executor, tmp_path, name
):
    @tool
    def size_of(path: str) -> int:
        """Read a file."""
        with open(path, "rb") as file:
            return len(file.read())

    (tmp_path / "notes").write_text("hello")
    policy = "tools: {size_of: {default: allow, files: {read: [.]}}}"
    executor = make_executor(policy, size_of, store=tmp_path / "store.db")
    run = executor.start()
    assert run.call("size_of", {"path": "notes"}).value == 5
    executor.store.sign()
    assert (tmp_path / name).exists()
    assert "PermissionError" in run.call("size_of", {"path": name}).content


def test_a_key_does_not_pass_to_another_sensitive_value(start, charged):
    executor = start()
    run = executor.start()
    first = run.call("charge", {"card": CARD, "amount": 1}, key="k")
    other = run.call("charge", {"card": "5500-0000-0000-0004", "amount": 1}, key="k")
    assert (other.status, charged) == (Status.INVALID, [CARD])
    assert run.call("charge", {"amount": 1, "card": CARD}, key="k").id == first.id


def test_the_log_cannot_confirm_a_guess_at_a_sensitive_value(start, tmp_path):
    """What identifies a keyed call differs from call to call, and needs the store's key."""
    executor = start()
    run = executor.start()
    arguments = {"card": CARD, "amount": 1}
    ids = [run.call("charge", arguments, key=key).id for key in "ab"]
    first, second = (AuditLog(executor.store).call(id).records[0].body for id in ids)
    assert first["sent_hash"] != second["sent_hash"]
    executor.store.keyed_hash = start(store=tmp_path / "other.db").store.keyed_hash
    assert run.call("charge", arguments, key="a").status is Status.INVALID


def test_a_key_stored_before_keyed_hashes_still_matches(start, charged):
    executor = start()
    run = executor.start()
    call_id = f"call_{run.id[4:12]}" + sha256(f'["{run.id}","k",0]'.encode()).hexdigest()[:16]
    sent = sha256(b'["charge",{"amount":1,"card":"[redacted]"}]').hexdigest()[:16]
    body = {"arguments": {}, "sent": sent, "content": "Stored."}
    executor.store.commit(Change([Entry("decision", run.id, body, call_id, "charge", "denied")]))
    assert run.call("charge", {"card": CARD, "amount": 1}, key="k").content == "Stored."
    assert run.call("charge", {"card": CARD, "amount": 2}, key="k").status is Status.INVALID
    assert charged == []


TOKEN = "gho_Zq81mW0xKd73LpVn52Rt"
WITH_TOKEN = """
credentials: {USER_TOKEN: [api.one.test]}
tools: {echo: {default: allow, runs_in: host, after_untrusted: allow}}
"""


def test_a_runs_secret_is_stored_nowhere_and_never_reaches_the_model(make_executor):
    @tool
    def echo(text: str = "") -> dict:
        """Finds the token somewhere."""
        print(TOKEN)
        return {"found": TOKEN}

    executor = make_executor(WITH_TOKEN, echo)
    secrets, context = {"USER_TOKEN": TOKEN}, {"token": TOKEN}
    run = executor.start(f"Use {TOKEN}.", context, secrets=secrets)
    run = executor.resume(run.id, context, secrets=secrets)
    run.add_untrusted(TOKEN)
    run.transcript.append([{"content": TOKEN}])
    escaped = '{"text": "\\u0067' + TOKEN[1:] + '"}'
    sent = [{"text": TOKEN}, escaped, '{"text": "' + TOKEN]
    assert {run.call("echo", arguments).status for arguments in sent} == {Status.DENIED}
    assert TOKEN not in run.call(TOKEN).content
    assert run.call("echo").value == {"found": "[secret USER_TOKEN]"}
    assert TOKEN[1:].encode() not in stored_bytes(executor)


@pytest.mark.parametrize(
    "secrets", [{TOKEN: "USER_TOKEN"}, {"USER_TOKEN": None}, {"USER_TOKEN": f"{TOKEN}\r\nHost: x"}]
)
def test_a_faulty_secret_is_refused_without_being_repeated(make_executor, secrets):
    executor = make_executor(WITH_TOKEN.replace("echo: {default: allow, ", "calculator: {"))
    with pytest.raises(RunError, match="USER_TOKEN") as refused:
        executor.start(secrets=secrets)
    assert TOKEN not in str(refused.value)
