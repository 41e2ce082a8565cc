"""The console as it is deployed: behind nginx, which ends TLS, on two PostgreSQL replicas."""

import re
import socket
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.programs import need
from tests.tls import server_context
from tests.web.browsing import answered, ready, signed_in
from tests.web.shop import until
from tests.web.test_replicas import replicas, shop  # noqa: F401

PAGE = (Path(__file__).parents[2] / "docs" / "http-api.md").read_text("utf-8")
[SITE] = re.findall(r"```nginx\n(.*?)```", PAGE, re.DOTALL)
FILES = "".join(
    f"{kind}_temp_path temp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def site(shop):  # noqa: F811
    """The manual's configuration, with this test's addresses and certificate."""
    nginx = need("nginx", "/usr/sbin:/usr/local/sbin:/usr/bin")
    first, second = replicas(shop)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server_context("localhost", shop.folder / "sandbox.pem")
    text = SITE.replace("listen 443", f"listen 127.0.0.1:{port}").replace("/etc/ssl/", "")
    for name, replica in ("replica-a", first), ("replica-b", second):
        text = text.replace(f"{name}:8700", replica.url.removeprefix("http://"))
    (shop.folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {} http {"
        f"{FILES} log_format by $upstream_addr; access_log answered by; {text}}}"
    )
    command = [nginx, "-p", shop.folder, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command) as proxy:
        try:
            until(lambda: is_listening(port))
            yield f"https://localhost:{port}"
        finally:
            proxy.terminate()


@pytest.mark.slow
def test_a_day_in_the_console_while_one_replica_dies(browser, shop, site):  # noqa: F811
    doomed, survivor = shop.servers
    run = doomed.start("Pay MÜLLER twice.")
    with signed_in(browser, site, shop.approver, ignore_https_errors=True) as page:
        [cookie] = page.context.cookies()
        assert cookie["secure"] and cookie["httpOnly"]
        first = doomed.call(run, "pay", amount=500, to="MÜLLER")
        ready(page, first)
        page.keyboard.press("a")
        answered(page, "Approved")
        assert survivor.proceed(run, first)["status"] == "ok"
        assert len(set((shop.folder / "answered").read_text().split())) == 2

        doomed.process.kill()
        second = survivor.call(run, "pay", amount=600)
        ready(page, second)
        page.keyboard.press("e")
        page.locator("#edit").get_by_label("amount").fill("150")
        page.keyboard.press("Control+Enter")
        answered(page, "Edited and approved")
        survivor.proceed(run, second)
        assert shop.ledger() == ["500 'M\\xdcLLER'", "150 'shop'"]

        page.goto("/log?text=müller")
        expect(page.locator(".row.call mark")).to_have_text(["MÜLLER"])
        page.goto("/integrity")
        page.keyboard.press("v")
        expect(page.locator(".verdict.ok")).to_contain_text("The log verified")
        page.keyboard.press("?")
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url(f"{site}/login")
        page.context.add_cookies([cookie])
        page.goto("/runs")
        expect(page.get_by_role("button", name="Sign in")).to_be_visible()
