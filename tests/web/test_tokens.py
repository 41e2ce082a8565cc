"""Groups, relays and monitors."""

import json

import pytest

from sandbox.audit import AuditLog
from sandbox.store import open_store
from sandbox.store.tokens import Tokens


def revoke(shop, name):
    with open_store(shop.store) as store:
        Tokens(store).revoke(name)


@pytest.mark.slow
def test_the_command_makes_groups_and_relays(shop, cli):
    def create(*words):
        return cli("tokens", "create", *words, "--store", shop.store)

    assert create("treasurer", "--role", "approver", "--group", "财务", "--group", "ops").stdout
    assert create("bot", "--role", "relay", "--for", "treasurer").stdout
    for words, reason in (
        (("--role", "caller", "--group", "ops"), "Only an approver"),
        (("--role", "relay"), "--for"),
        (("--role", "relay", "--for", "agent"), "No approver is named 'agent'"),
        (("--role", "approver", "--group", ""), "1 to 100"),
    ):
        refused = create("x", *words)
        assert not refused.stdout and reason in refused.stderr
    listed = json.loads(cli("tokens", "list", "--json", "--store", shop.store).stdout)
    made = [(each["groups"], each["relays_for"]) for each in listed[2:]]
    assert made == [(["财务", "ops"], []), ([], ["treasurer"])]


def test_a_relay_answers_only_for_its_people_and_within_both_contexts(server):
    shop = server.shop
    shop.token("northern", "approver", tenant="north")
    shop.token("unlisted", "approver")
    bot = shop.token("bot", "relay", relays_for=["finance", "northern"])
    northern_bot = shop.token("north bot", "relay", relays_for=["finance"], tenant="north")
    run = server.start(tenant="south")
    call = server.call(run, "pay", amount=500)
    for token, name, status in (
        (bot, None, 422),
        (bot, "unlisted", 403),
        (bot, "northern", 403),
        (northern_bot, "finance", 404),
        (shop.approver, "unlisted", 422),
    ):
        assert server.answer(call, token=token, on_behalf_of=name).status_code == status
    assert server.page("/login", {"token": bot}).status_code == 403
    assert server.api("GET", "/metrics", token=bot).status_code == 403
    assert server.api("GET", "/v1/approvals", token=bot).json()["requests"][0]["id"] == call["id"]
    assert server.answer(call, token=bot, on_behalf_of="finance").status_code == 200
    assert server.proceed(run, call)["status"] == "ok"
    with open_store(shop.store) as store:
        assert AuditLog(store).call(call["id"]).approver == "finance"


@pytest.mark.parametrize("revoked", ["clerk", "clerk's bot"])
def test_a_relayed_approval_ends_with_either_token(server, revoked):
    server.shop.token("clerk", "approver")
    bot = server.shop.token("clerk's bot", "relay", relays_for=["clerk"])
    run = server.start()
    call = server.call(run, "pay", amount=500)
    server.answer(call, token=bot, on_behalf_of="clerk").raise_for_status()
    revoke(server.shop, revoked)
    assert server.proceed(run, call)["status"] != "ok"
    assert server.shop.ledger() == []


def test_a_monitor_can_only_read_the_metrics(server):
    monitor = server.shop.token("prometheus", "monitor")
    call = server.call(server.start(), "pay", amount=500)
    assert server.answer(call, token=monitor).status_code == 403
    for path in ("/v1/approvals", "/v1/tools"):
        assert server.api("GET", path, token=monitor).status_code == 403
    assert server.page("/login", {"token": monitor}).status_code == 403
    assert server.api("GET", "/metrics").status_code == 403
    assert server.http.get("/metrics").status_code == 401
    assert server.api("GET", "/metrics", token=monitor).status_code == 200
