"""Chromium on the console. Import the fixtures into a conftest or a test module."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.programs import need

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Counts the forms that would be sent, and stays on the page.
COUNT_ANSWERS = """() => {
  window.sent = 0;
  addEventListener("submit", (event) => {
    sent += !event.defaultPrevented;
    event.preventDefault();
  });
}"""
PHONE = {"width": 360, "height": 700}

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"), args=OFFLINE)


@contextmanager
def signed_in(browser, url, token, **options):
    """Fails the test on a script error, a breach of the CSP or a foreign request."""
    faults = []
    with browser.new_context(base_url=url, **options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda m: "Content Security Policy" in m.text and faults.append(m.text))
        page.on("request", lambda r: r.url.startswith(url) or faults.append(r.url))
        page.goto("/")
        page.get_by_label("token").fill(token)
        page.keyboard.press("Enter")
        expect(page.locator("#nav")).to_be_visible()
        page.wait_for_load_state()
        yield page
    assert faults == []


@pytest.fixture
def page(browser, server):
    with signed_in(browser, server.url, server.shop.approver) as page:
        yield page


def ready(page, call):
    page.wait_for_selector(f"#request[data-ready=true][data-id='{call['id']}']")


def show(page, call):
    page.goto(f"/inbox/{call['id']}")
    ready(page, call)


def confirm_the_diff(page, call):
    expect(page.locator("#preview")).to_be_visible()
    ready(page, call)
    page.keyboard.press("Control+Enter")


def answered(page, text):
    tone = "bad" if text == "Rejected" else "done"
    expect(page.locator(f".answered.{tone}").first).to_contain_text(f"{text} by finance")
