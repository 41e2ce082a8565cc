"""Stopping, withdrawing, revoking and reloading, through the server."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from sandbox.store import open_store
from sandbox.store.tokens import Tokens
from tests.web.browsing import COUNT_ANSWERS
from tests.web.shop import POLICY, tool_call, until


def test_a_replys_requests_are_answered_with_one_request(server):
    run, calls = server.start(), [tool_call("pay", {"amount": n}, str(n)) for n in (501, 502)]
    server.post(run, *calls, key="k")
    first, second = server.inbox()
    assert first["batch"] == second["batch"]
    server.answer(first, also=[second["id"]]).raise_for_status()
    assert not server.post(run, *calls, key="k").json()["pending"]
    assert server.shop.ledger() == ["501 'shop'", "502 'shop'"]


def test_an_approval_can_be_withdrawn_until_it_is_used(server):
    run = server.start()
    call = server.call(run, "pay", amount=500)
    path, approver = f"/v1/approvals/{call['id']}/withdraw", server.shop.approver
    server.answer(call).raise_for_status()
    assert server.api("POST", path, {}).status_code == 403
    revision = server.api("POST", path, token=approver).json()["revision"]
    assert server.proceed(run, call)["status"] == "pending"
    server.answer(call, revision=revision).raise_for_status()
    assert server.proceed(run, call)["status"] == "ok"
    assert server.api("POST", path, {}, approver).status_code == 409


def test_a_second_click_on_withdraw_leaves_the_other_approval(server):
    one, other = (server.shop.token(name, "approver", ["treasury"]) for name in ("1st", "2nd"))
    call = server.call(server.start(user="somebody"), "refund", amount=5000)
    server.answer(call, token=one).raise_for_status()
    form = {"shown": f"{call['id']}:{server.answer(call, token=other).json()['revision']}"}
    for _ in "12":
        assert server.page(f"/inbox/{call['id']}/withdraw", form, one).status_code == 303
    assert server.inbox()[0]["approvals"] == ["2nd"]


def test_a_tenant_stops_and_lifts_only_its_own(server):
    def stop(token, **body):
        return server.api("POST", "/v1/stops", body, token)

    tenant, everyone = server.shop.token("east", "approver", tenant="east"), server.shop.approver
    own, other = server.start(tenant="east"), server.start(tenant="west")
    assert stop(server.shop.caller, all=True).status_code == 403
    assert stop(tenant, run_id=other).status_code == 404
    for body in ({}, {"tool": ""}, {"context": {}}, {"context": {"tenant": "west"}}):
        assert stop(tenant, **body).status_code == 422
    theirs = stop(tenant, all=True).json()
    assert theirs["by"] == "east"
    assert server.call(own, "pay", amount=1)["status"] == "denied"
    assert server.call(other, "pay", amount=2)["status"] == "ok"
    wider = stop(everyone, run_id=other).json()
    assert server.api("DELETE", f"/v1/stops/{wider['id']}", token=tenant).status_code == 404
    for made, token in (theirs, tenant), (wider, everyone):
        assert server.api("DELETE", f"/v1/stops/{made['id']}", token=token).status_code == 204
    assert server.call(own, "pay", amount=3)["status"] == "ok"
    assert server.shop.ledger() == ["2 'shop'", "3 'shop'"]


@pytest.mark.slow
def test_a_run_is_stopped_from_its_page(page, server):
    run = server.start()
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(server.call, run, "slow_pay", amount=1)
        until(server.shop.ledger)
        page.goto(f"/runs/{run}")
        page.get_by_role("link", name="Stop it").click()
        page.get_by_label("Reason").fill("Looping")
        page.keyboard.press("Enter")
        assert running.result(20)["status"] != "ok"
    expect(page.locator("#stops")).to_contain_text("Stopped by finance")
    assert server.call(run, "pay", amount=2)["status"] == "denied"
    assert server.call(server.start(), "pay", amount=3)["status"] == "ok"
    page.goto("/runs")
    page.get_by_role("link", name="See why").click()
    page.get_by_role("button", name="Lift").click()
    expect(page.locator("#stops")).to_contain_text("No stop")
    assert server.call(run, "pay", amount=4)["status"] == "ok"


@pytest.mark.slow
def test_a_form_is_sent_once_however_often_it_is_clicked(page, server):
    page.goto(f"/stops?run={server.start()}")
    page.evaluate(COUNT_ANSWERS)
    page.get_by_role("button", name="Stop these calls").click(click_count=3)
    assert page.evaluate("sent") == 1


def test_revoking_a_caller_stops_the_rest_of_its_batch(server):
    shop = server.shop
    token = shop.token("runaway", "caller")
    calls = tool_call("slow_pay", {"amount": 1}), tool_call("pay", {"amount": 2}, "c2")
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(server.post, server.start(), *calls, token=token)
        until(shop.ledger)
        with open_store(shop.store) as store:
            Tokens(store).revoke("runaway")
        (shop.workspace / "go").touch()
    assert reply.result().json()["results"][1]["status"] == "denied"
    assert shop.ledger() == ["1 'slow'"]


@pytest.mark.slow
def test_sighup_swaps_the_policy_under_a_running_call(shop):
    def reload(text, words):
        (shop.folder / "policy.yaml").write_text(text)
        server.process.send_signal(signal.SIGHUP)
        until(lambda: words in server.output.read_text())

    server = shop.serve()
    run = server.start()
    kept = server.call(run, "pay", amount=500)
    voided = server.call(server.start(), "write_file", path="x", content="")
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(server.call, server.start(), "slow_pay", amount=1)
        until(shop.ledger)
        reload("tools: [", "The old policy stays in force")
        assert server.call(run, "calculator", expression="1")["status"] == "ok"
        reload(re.sub(r"  (calculator|write_file): \w+\n", "", POLICY), "Reloaded")
        assert server.call(run, "calculator", expression="1")["status"] == "denied"
        (shop.workspace / "go").touch()
    assert running.result()["status"] == "ok"
    assert "Out of date" in server.page(f"/inbox/{voided['id']}").text
    assert server.answer(voided).status_code == 409
    server.answer(kept).raise_for_status()
    assert server.proceed(run, kept)["status"] == "ok"
