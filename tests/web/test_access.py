import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from sandbox.store import open_store, tokens
from sandbox.store.tokens import Tokens
from sandbox.web.guard import MAX_BODY
from tests.web.shop import tool_call, until

PAGES = ["/", "/runs", "/log", "/activity", "/integrity", "/pulse"]


def still_waits(server, run, call):
    return server.proceed(run, call)["status"] == "pending" and server.shop.ledger() == []


def test_nothing_is_served_without_a_token(server):
    paths = server.api("GET", "/openapi.json").json()["paths"]
    for path, methods in {**paths, "/openapi.json": ["get"]}.items():
        for method in methods:
            assert server.http.request(method, path).status_code == 401
            assert server.api(method, path, token="sbx_caller_wrong").status_code == 401
    for path in PAGES:
        assert server.http.get(path).headers["location"].startswith("/login")
        assert server.page(path, token="wrong").headers["location"].startswith("/login")


def test_a_caller_cannot_approve_and_an_approver_cannot_call(server):
    run, shop = server.start(), server.shop
    call = server.call(run, "pay", amount=500)
    assert server.answer(call, token=shop.caller).status_code == 403
    assert server.api("GET", "/v1/approvals").status_code == 403
    form = server.page(f"/inbox/{call['id']}", {"answer": "approve"}, shop.caller)
    assert form.headers["location"] == "/login"
    assert "set-cookie" not in server.page("/login", {"token": shop.caller}).headers
    assert server.post(run, tool_call("pay", {"amount": 1}), token=shop.approver).status_code == 403
    assert still_waits(server, run, call)


def test_tokens_keep_to_their_tenant(server):
    north, south = server.start("north's", tenant="north"), server.start("canary", tenant="south")
    own = server.call(north, "pay", amount=500)
    other = server.call(south, "pay", amount=500, to="canary")
    approver = server.shop.token("north", "approver", tenant="north")
    caller = server.shop.token("north", "caller", tenant="north")

    assert server.answer(other, token=approver).status_code == 404
    assert server.page(f"/inbox/{other['id']}", {"answer": "approve"}, approver).status_code == 404
    for path in (f"/runs/{south}", f"/calls/{other['id']}", f"/inbox/{other['id']}"):
        assert "canary" in server.page(path).text
        assert server.page(path, token=approver).status_code == 404
    for path in (*PAGES, f"/inbox/{own['id']}?done={other['id']}", f"/log?run={south}"):
        assert "canary" not in server.page(path, token=approver).text
    assert "canary" not in server.api("GET", "/v1/approvals", token=approver).text
    assert server.page("/integrity", {}, approver).status_code == 403

    assert server.post(south, tool_call("pay", {"amount": 1}), token=caller).status_code == 404
    assert (
        server.api("POST", "/v1/runs", {"context": {"tenant": "south"}}, caller).status_code == 403
    )
    assert server.api("POST", "/v1/runs", {}, caller).json()["context"] == {"tenant": "north"}
    assert still_waits(server, south, other)
    assert server.answer(own, token=approver).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://other.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Origin": ""},
        {"Host": "other.test", "Origin": "http://other.test"},
        {"Host": "localhost.other.test", "Origin": "http://localhost.other.test"},
    ],
)
def test_another_site_cannot_approve(server, headers):
    run = server.start()
    call = server.call(run, "pay", amount=500)
    token = server.sign_in(server.shop.approver)
    cookie = f"sandbox_0={token}; sandbox_{server.http.base_url.port}={token}"
    response = server.page(f"/inbox/{call['id']}", {"answer": "approve"}, Cookie=cookie, **headers)
    assert response.status_code == (421 if "Host" in headers else 403)
    assert still_waits(server, run, call)


def test_the_api_takes_no_cookie(server):
    assert server.page("/v1/approvals").status_code == 401


def test_bodies_are_capped(server):
    headers = {"Authorization": f"Bearer {server.shop.caller}", "Content-Type": "application/json"}
    body = b"{}" + b" " * MAX_BODY
    for content in (body, iter([body])):  # with a length, and chunked
        assert server.http.post("/v1/runs", content=content, headers=headers).status_code == 413
    assert server.http.post("/v1/runs", content=body[:MAX_BODY], headers=headers).status_code == 201
    assert server.page("/login", {"token": "x" * 5000}).status_code == 413


@pytest.mark.parametrize(
    ("to", "lands"), [("/runs", "/runs"), ("//other.test", "/"), ("/\\other.test", "/")]
)
def test_signing_in_stays_on_the_site(server, to, lands):
    response = server.page("/login", {"token": server.shop.approver, "to": to})
    assert response.headers["location"] == lands
    assert "HttpOnly" in response.headers["set-cookie"]


def test_tokens_are_made_listed_and_revoked_while_the_server_runs(server, cli):
    store = "--store", server.shop.store
    secret = cli("tokens", "create", "night shift", "--role", "approver", *store).stdout.strip()
    assert server.page("/runs", token=secret).status_code == 200
    assert "night shift" in cli("tokens", "list", *store).stdout
    for file in Path(server.shop.store).parent.glob("store.db*"):
        assert file.is_dir() or secret.encode() not in file.read_bytes()
    assert cli("tokens", "revoke", "night shift", *store).returncode == 0
    until(lambda: server.page("/runs", token=secret).status_code == 303)
    assert cli("tokens", "revoke", "night shift", *store).returncode == 1
    assert (
        cli("tokens", "create", "x", "--role", "approver", "--context", "", *store).returncode == 2
    )
    assert cli("audit", "verify", *store).returncode == 0


def test_a_revoked_approver_approves_nothing_more(server):
    run, token = server.start(), server.shop.token("leaver", "approver")
    unused = server.call(run, "pay", amount=500)
    server.page(f"/inbox/{unused['id']}", {"answer": "allow"}, token)
    assert server.call(run, "pay", amount=600)["status"] == "ok"
    with open_store(server.shop.store) as store:
        Tokens(store).revoke("leaver")
    assert server.call(run, "pay", amount=700)["status"] == "pending"
    assert server.proceed(run, unused)["status"] != "ok"
    assert server.shop.ledger() == ["600 'shop'"]
    assert "Allowed by leaver" not in server.page(f"/runs/{run}").text


def test_a_cookie_is_no_token_and_a_token_no_cookie(server):
    session = server.sign_in(server.shop.approver)
    assert server.page("/runs", session=session).status_code == 200
    assert server.api("GET", "/v1/approvals", token=session).status_code == 401
    assert server.page("/login", {"token": session}).status_code == 403
    assert server.page("/runs", session=server.shop.approver).status_code == 303


def test_a_session_expires_in_the_store_too(shop, monkeypatch):
    with open_store(shop.store) as store:
        known = Tokens(store)
        session = known.sign_in(known.find(shop.approver))
        assert known.signed_in(session).name == "finance"
        monkeypatch.setattr(tokens, "SESSION_LIFETIME", -1)
        assert known.signed_in(session) is None


def test_a_token_that_was_altered_in_the_store_is_void(shop):
    secret = shop.token("bot", "caller")
    with closing(sqlite3.connect(shop.store)) as database, database:
        database.execute("UPDATE records SET body = replace(body, 'caller', 'approver')")
    with open_store(shop.store) as store:
        assert Tokens(store).find(secret) is None


def test_every_answer_forbids_other_sources_and_frames(server):
    for response in (server.page("/runs"), server.page("/nothing"), server.http.get("/v1/tools")):
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert not re.search(r"unsafe|\*|https?:", policy)
        assert response.headers["cache-control"] == "no-store"
