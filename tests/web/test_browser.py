import re

import pytest
from playwright.sync_api import expect

from tests.web.browsing import COUNT_ANSWERS, PHONE, answered, confirm_the_diff, ready, show

MARKUP = '</textarea></pre>"><img src=x id=live><script>document.title="ran"</script>{{7*7}}'


def test_a_request_arrives_live_and_one_key_approves_it(page, server):
    run = server.start("Write the note.")
    (server.shop.workspace / "note.txt").write_text("old\n")
    call = server.call(run, "write_file", path="note.txt", content="new\n")
    ready(page, call)
    expect(page.locator(".diff .removed")).to_have_text("-old")
    expect(page.locator(".diff .added")).to_have_text("+new")
    expect(page.locator("section.why")).to_contain_text("ask")
    expect(page).to_have_title(re.compile(r"^\(1\)"))
    page.keyboard.press("a")
    answered(page, "Approved")
    assert server.proceed(run, call)["status"] == "ok"
    assert (server.shop.workspace / "note.txt").read_text() == "new\n"


def test_a_diff_that_goes_stale_is_taken_away_and_cannot_be_approved(page, server):
    run, file = server.start(), server.shop.workspace / "stale.txt"
    file.write_text("old\n")
    call = server.call(run, "write_file", path="stale.txt", content="new\n")
    show(page, call)
    expect(page.locator(".diff")).to_be_visible()
    file.write_text("the owner's\n")
    expect(page.locator("#void")).to_contain_text("Out of date")
    expect(page.locator(".diff")).to_be_hidden()
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    assert server.answer(call).status_code == 409
    assert server.page(f"/inbox/{call['id']}", {"answer": "edit"}).status_code == 409
    page.keyboard.type("r\n")
    answered(page, "Rejected")
    assert server.proceed(run, call)["status"] == "rejected"
    assert file.read_text() == "the owner's\n"


@pytest.mark.slow
def test_edit_keeps_a_typo_and_runs_the_correction(page, server):
    run = server.start()
    call = server.call(run, "pay", amount=500, to="\nfirst\nsecond")
    show(page, call)
    page.keyboard.press("e")
    page.locator("#edit").get_by_label("amount").fill('"many"')
    page.keyboard.press("Control+Enter")
    expect(page.locator("#edit [role=alert]")).to_contain_text("amount")
    expect(page.locator("#edit").get_by_label("amount")).to_have_value('"many"')
    page.locator("#edit").get_by_label("amount").fill("150")
    ready(page, call)
    page.keyboard.press("Control+Enter")
    answered(page, "Edited and approved")
    assert "changed the arguments" in server.proceed(run, call)["content"]
    assert server.shop.ledger() == ["150 '\\nfirst\\nsecond'"]


@pytest.mark.slow
@pytest.mark.parametrize("text", ["👨\u200d💻 می\u200cخواهم", "a\u200e\xad\U000e0067 \\u200d"])
def test_a_failed_edit_gives_back_what_was_typed(page, server, text):
    run = server.start()
    call = server.call(run, "pay", amount=500, to="shop")
    show(page, call)
    page.keyboard.press("e")
    page.locator("#edit").get_by_label("amount").fill("many")
    page.get_by_role("textbox", name="to", exact=True).fill(text)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#edit [role=alert]")).to_contain_text("amount")
    page.locator("#edit").get_by_label("amount").fill("150")
    ready(page, call)
    page.keyboard.press("Control+Enter")
    answered(page, "Edited and approved")
    server.proceed(run, call)
    assert server.shop.ledger() == [f"150 {text!a}"]

    page.goto(f"/log?text={text}")
    expect(page.locator("#search")).to_have_value(text)


@pytest.mark.slow
@pytest.mark.parametrize("pasted", [False, True])
def test_enter_adds_no_line_to_a_one_line_field(page, server, pasted):
    run, name = server.start(), f"draft-{pasted}.txt"
    call = server.call(run, "write_file", path="x.txt", content="one")
    show(page, call)
    page.keyboard.press("e")
    page.locator("#edit").get_by_label("path").fill(name + "\n" * pasted)
    for key in ("Enter", "ArrowLeft", "Enter", "Tab", "End", "Shift+Enter", "2", "Control+Enter"):
        page.keyboard.press(key)
    confirm_the_diff(page, call)
    answered(page, "Edited and approved")
    assert server.proceed(run, call)["status"] == "ok"
    assert (server.shop.workspace / name).read_text() == "one\n2"


@pytest.mark.slow
def test_reject_tells_the_model_why(page, server):
    run = server.start()
    call = server.call(run, "pay", amount=500)
    show(page, call)
    page.keyboard.type("rask a manager, 请\n")
    answered(page, "Rejected")
    result = server.proceed(run, call)
    assert result["status"] == "rejected" and result["content"].endswith(": ask a manager, 请")
    assert server.shop.ledger() == []


@pytest.mark.slow
def test_allowing_shows_its_scope_and_can_be_revoked(page, server):
    run = server.start()
    show(page, server.call(run, "pay", amount=500))
    page.keyboard.press("s")
    expect(page.locator("#allow")).to_contain_text("Every later call of pay in this run")
    page.get_by_label("with any arguments").check()
    page.keyboard.press("Control+Enter")
    answered(page, "Approved")
    assert server.call(run, "pay", amount=600)["status"] == "ok"
    page.goto(f"/runs/{run}")
    page.get_by_role("button", name="Revoke").click()
    expect(page.locator(".timeline")).to_contain_text("no longer allows")
    assert server.call(run, "pay", amount=700)["status"] == "pending"
    expect(page.locator(".step .status").last).to_have_text("pending")


@pytest.mark.slow
def test_a_key_stays_with_its_request_when_the_inbox_changes(page, server):
    run = server.start()
    first, second, third = (server.call(run, "pay", amount=n) for n in (501, 502, 503))
    show(page, first)
    page.keyboard.press("j")
    ready(page, second)
    server.answer(first, "reject")
    newest = server.call(run, "pay", amount=504)
    expect(page.locator(f"#row-{newest['id']}")).to_be_visible()
    page.keyboard.press("a")
    ready(page, third)

    server.answer(third, "reject", reason="Not this one.")
    expect(page.locator("#standing")).to_contain_text("Rejected by finance")
    page.wait_for_timeout(800)
    page.keyboard.type("arj1a")  # an approval, and then a reason, typed without looking
    assert third["id"] in page.url
    assert [request["id"] for request in server.inbox()] == [newest["id"]]
    assert server.proceed(run, second)["status"] == "ok"


@pytest.mark.slow
def test_a_late_answer_does_not_pass_to_the_next_request(page, server):
    run = server.start()
    first, second = (server.call(run, "pay", amount=n) for n in (501, 502))
    page.route("**/pulse?*", lambda route: route.abort())
    show(page, first)
    server.answer(first, "reject")
    expect(page.locator("#offline")).to_be_visible()
    page.keyboard.press("a")
    expect(page.locator("#standing")).to_contain_text("Your answer did not count")
    assert [request["id"] for request in server.inbox()] == [second["id"]]


@pytest.mark.slow
def test_repeated_held_and_stray_keys_approve_nothing_further(page, server):
    run = server.start()
    first, second = (server.call(run, "pay", amount=n) for n in (501, 502))
    page.clock.install()  # the page's time passes only as the test says, however slow the machine
    show(page, first)
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 5)
    page.keyboard.down("a")
    page.wait_for_url(f"**/{second['id']}*")
    page.clock.run_for(1000)
    ready(page, second)
    page.evaluate(COUNT_ANSWERS)
    page.keyboard.down("a")  # still held
    page.keyboard.up("a")
    page.keyboard.type("wa")  # meant for another window
    for _ in range(8):
        page.clock.run_for(300)
        page.keyboard.press("a")
    assert page.evaluate("sent") == 0
    page.clock.run_for(1000)
    page.keyboard.press("a")
    assert page.evaluate("sent") == 1


def test_text_from_a_model_stays_text_and_fits_a_phone(page, server):
    text = f"{MARKUP}\u202e\r{'w' * 300}"
    run = server.start(text, **{MARKUP: text})
    unknown = server.call(run, MARKUP, **{MARKUP: text})
    call = server.call(run, "pay", amount=500, to=text)
    diff = server.call(run, "write_file", path="x", content=text)
    page.set_viewport_size(PHONE)
    calls = [f"/calls/{unknown['id']}", f"/inbox/{diff['id']}", f"/inbox/{call['id']}"]
    for path in ("/runs", f"/runs/{run}", "/log", f"/log?text={MARKUP}", "/activity", *calls):
        page.goto(path)
        assert page.locator("#live").count() == 0
        assert "\u202e" not in page.content()
        assert path == "/activity" or "<img src=x" in page.locator("main").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        for status in page.locator("main .status").all():
            assert status.evaluate("(badge) => badge.scrollWidth <= badge.clientWidth")
    expect(page.locator(".arguments mark")).to_have_text(["\\u202e", "\\r"])
    expect(page.locator("#below")).to_be_visible()

    ready(page, call)
    page.get_by_role("button", name="Edit").click()
    page.get_by_role("button", name="Approve as edited").click()
    answered(page, "Edited and approved")
    server.proceed(run, call)
    assert server.shop.ledger() == [f"500 {text!a}"]


@pytest.mark.slow
def test_theme_and_signing_out(page):
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.keyboard.press("t")
    page.reload()
    assert page.evaluate(background) != light
    page.keyboard.press("?")
    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("**/login")
    page.goto("/runs")
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()


@pytest.mark.slow
def test_search_by_keys_and_back_keeps_the_filters_with_their_rows(page, server):
    run = server.start()
    call = server.call(run, "pay", amount=1, to="haystack")
    server.call(run, "pay", amount=99999, to="haystack")
    page.keyboard.press("/")
    expect(page.locator("#search")).to_be_focused()
    page.keyboard.type("haystack\n")
    page.wait_for_url("**/log?text=haystack*")
    page.get_by_label("Status").select_option("denied")
    expect(page.locator(".row.call")).to_have_count(1)
    page.go_back()
    expect(page.locator(".row.call")).to_have_count(2)
    expect(page.get_by_label("Status")).to_have_value("")
    page.keyboard.type("jj\n")
    page.wait_for_url(f"**/calls/{call['id']}*")
    expect(page.locator("mark")).to_have_text("haystack")
