import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from sandbox.audit import AuditLog
from sandbox.store import open_store
from tests.web import test_pages
from tests.web.shop import Shop, until

BUDGET = 30


@pytest.fixture
def shop(tmp_path, postgres_url):
    made = Shop(tmp_path, postgres_url)
    yield made
    made.close()


def replicas(shop, *options):
    with open_store(shop.store) as store:
        for machine in "ab":  # each has a copy of the key, and a head of its own
            (shop.folder / machine).mkdir()
            shutil.copy(store.database.key_file, shop.folder / machine)
    return [shop.serve(*options, env={"SANDBOX_KEYS": str(shop.folder / k)}) for k in "ab"]


@pytest.mark.slow
def test_two_replicas_serve_one_run_while_one_is_killed(shop):
    doomed, survivor = replicas(shop)
    run = doomed.start()
    asked = doomed.call(run, "pay", "asked", amount=500)
    survivor.answer(asked).raise_for_status()
    assert survivor.call(run, "pay", "asked", amount=500)["status"] == "ok"
    assert doomed.call(run, "pay", "asked", amount=500)["status"] == "ok"

    def balanced(name, amount):
        """A client behind a load balancer, which retries on the other replica."""
        try:
            return (doomed, survivor)[amount % 2].call(run, name, f"k{amount}", amount=amount)
        except httpx.TransportError:
            return survivor.call(run, name, f"k{amount}", amount=amount)

    with ThreadPoolExecutor(5) as threads:
        cut_off = threads.submit(balanced, "slow_pay", 0)
        until(lambda: "0 'slow'" in shop.ledger())
        payments = [threads.submit(balanced, "pay", amount) for amount in range(1, 2 * BUDGET)]
        until(lambda: len(shop.ledger()) >= 8)
        doomed.process.kill()
    assert cut_off.result()["status"] == "unknown"

    results = dict(enumerate((payment.result()["status"] for payment in payments), 1))
    paid = [int(line.split()[0]) for line in shop.ledger()]
    started = {0, 500} | {amount for amount, status in results.items() if status != "denied"}
    assert set(results.values()) <= {"ok", "unknown", "denied"}
    assert len(started) == BUDGET  # none beyond it, and none of it lost
    assert len(paid) == len(set(paid))
    assert {amount for amount in results if results[amount] == "ok"} <= set(paid) <= started
    assert survivor.call(run, "pay", amount=1)["status"] == "denied"
    with open_store(shop.store) as store:
        assert AuditLog(store).verify().ok
    for path in ("/runs", f"/runs/{run}", "/log?text=paid", "/activity", "/integrity"):
        page = survivor.page(path)
        assert page.status_code == 200 and "does not verify" not in page.text


@pytest.mark.slow
def test_signing_out_ends_a_copied_cookie_on_every_replica(shop):
    first, second = replicas(shop)
    run = first.start()
    call = first.call(run, "pay", amount=500)
    copied, other = first.sign_in(shop.approver), first.sign_in(shop.approver)
    assert second.page(f"/inbox/{call['id']}", session=copied).status_code == 200
    first.page("/logout", {}, session=copied)
    for server in (second, first):
        server.page(f"/inbox/{call['id']}", {"answer": "approve"}, session=copied)
    assert first.proceed(run, call)["status"] == "pending"
    second.page(f"/inbox/{call['id']}", {"answer": "approve"}, session=other)
    assert first.proceed(run, call)["status"] == "ok"


@pytest.mark.slow
def test_search_paging_and_metrics_on_postgresql(shop):
    server, _ = replicas(shop)
    test_pages.test_search_filters_and_pages(server)
    test_pages.test_search_finds_and_marks_what_is_shown(server)
    test_pages.test_a_time_range_is_read_in_the_readers_zone(server)
    test_pages.test_the_pulse_tells_a_tenant_nothing_of_others(server)
    test_pages.test_metrics(server)
