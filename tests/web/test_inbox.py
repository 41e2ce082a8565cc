"""The inbox as a person works through it, in a browser."""

import pytest
from playwright.sync_api import expect

from tests.web.browsing import PHONE, answered, confirm_the_diff, ready, show, signed_in
from tests.web.shop import POLICY, tool_call, until

pytestmark = pytest.mark.slow


def compose(page, keys, draft, text):
    """Types as an input method does: keys build a draft, and Enter takes `text` for it."""
    browser = page.context.new_cdp_session(page)
    end = {"selectionStart": len(draft), "selectionEnd": len(draft)}
    browser.send("Input.imeSetComposition", {"text": draft, **end})
    for key in keys:
        press = {"key": key, "windowsVirtualKeyCode": 229, "modifiers": 2 * (key == "Enter")}
        browser.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", **press})
    browser.send("Input.insertText", {"text": text})


def test_an_input_methods_keys_send_nothing_and_its_text_arrives_whole(page, server):
    run, family = server.start(), "👨\u200d👩\u200d👧"
    edited, rejected = (server.call(run, "pay", amount=500 + n, to=f"你好{family}") for n in (1, 2))
    show(page, edited)
    page.keyboard.press("e")
    field = page.get_by_role("textbox", name="to", exact=True)
    expect(field).to_have_value(f"你好{family}")
    field.press("End")
    compose(page, ["a", "r", "Enter"], "shi jie", "世界")
    expect(field).to_have_value(f"你好{family}世界")
    assert len(server.inbox()) == 2
    page.keyboard.press("Control+Enter")
    ready(page, rejected)
    page.keyboard.press("r")
    compose(page, ["a", "Enter"], "だめ", "駄目")
    page.keyboard.type("!\n")
    answered(page, "Rejected")
    server.proceed(run, edited)
    assert server.shop.ledger() == [f"501 {f'你好{family}世界'!a}"]
    assert server.proceed(run, rejected)["content"].endswith("駄目!")


def test_editing_one_field_of_a_large_call_sends_only_that_field(page, server):
    run, content = server.start(), ("行" + "text " * 15 + "end\n") * 6_000
    call = server.call(run, "write_file", path="a.txt", content=content)
    show(page, call)
    page.keyboard.press("e")
    page.locator("#edit").get_by_label("path").fill("large.txt")
    with page.expect_request(lambda request: request.method == "POST") as sent:
        page.keyboard.press("Control+Enter")
    assert len(sent.value.post_data) < 1000
    confirm_the_diff(page, call)
    answered(page, "Edited and approved")
    assert server.proceed(run, call)["status"] == "ok"
    assert (server.shop.workspace / "large.txt").read_text() == content


def test_answers_go_forward_and_every_request_can_be_reached(page, server):
    calls = [server.call(server.start(), "pay", amount=500 + n) for n in range(55)]
    show(page, calls[48])
    expect(page.locator("#queue [aria-current]")).to_be_in_viewport()
    page.keyboard.press("a")
    ready(page, calls[49])
    page.get_by_role("link", name="4 more").click()
    ready(page, calls[51])
    expect(page.locator("#queue [aria-current]")).to_have_id(f"row-{calls[51]['id']}")

    page.set_viewport_size(PHONE)
    skip = page.get_by_role("link", name="Next")
    expect(skip).to_be_in_viewport()
    skip.click()
    ready(page, calls[52])
    show(page, calls[54])
    page.get_by_role("button", name="Approve").click()
    ready(page, calls[0])


@pytest.mark.parametrize(
    "form",
    [
        {"answer": "approve"},
        {"answer": "allow"},
        {"answer": "reject", "reason": "No."},
        {"answer": "edit", "argument0": "200"},
    ],
    ids=lambda form: form["answer"],
)
def test_a_second_press_is_no_failure_but_another_answer_is(server, form):
    run = server.start()
    call = server.call(run, "pay", amount=500)
    path = f"/inbox/{call['id']}"
    assert [server.page(path, form).status_code for _ in "12"] == [303, 303]
    server.proceed(run, call)
    assert server.page(path, form).status_code == 303
    changed = server.page(path, {"answer": "edit", "argument0": "300"})
    assert changed.status_code == 409 and "Your answer did not count" in changed.text
    other = server.page(path, form, server.shop.token("colleague", "approver"))
    assert other.status_code == 409 and "Your answer did not count" in other.text


def test_what_expired_says_so(browser, shop):
    (shop.folder / "policy.yaml").write_text(POLICY + "approvals: {expire: 3s}\n")
    server = shop.serve()
    run = server.start()
    unused = server.call(run, "pay", amount=500)
    server.answer(unused).raise_for_status()
    ignored = server.call(run, "pay", amount=600)
    until(lambda: not server.inbox())
    with signed_in(browser, server.url, shop.approver) as page:
        for call, words in (ignored, "Expired with no answer"), (unused, "expired before it was"):
            for path in ("inbox", "calls"):
                page.goto(f"/{path}/{call['id']}")
                expect(page.locator("main")).to_contain_text(words)
            expect(page.locator("h1 .status")).to_have_text("expired")


def test_an_edit_that_the_policy_denies_comes_back_at_its_field(page, server):
    run = server.start()
    call = server.call(run, "pay", to="\n".join("line" * 20), amount=500)
    page.set_viewport_size(PHONE)
    show(page, call)
    page.get_by_role("button", name="Edit").click()
    page.locator("#edit").get_by_label("amount").fill("99999")
    page.get_by_role("button", name="Approve as edited").click()
    expect(page.locator("#complaint")).to_contain_text("10000")
    expect(page.locator("#complaint")).to_be_in_viewport()
    expect(page.locator("#edit").get_by_label("amount")).to_be_focused()
    assert server.proceed(run, call)["status"] == "pending"


def test_without_a_policy_a_bad_edit_comes_back_when_the_run_goes_on(browser, shop):
    agents, console = shop.serve(), shop.serve("--console-only")
    run = agents.start()
    call = agents.call(run, "pay", amount=500, to="shop")
    with signed_in(browser, console.url, shop.approver) as page:
        ready(page, call)
        page.keyboard.press("e")
        page.locator("#edit").get_by_label("amount").fill('"many"')
        page.get_by_role("textbox", name="to", exact=True).fill("bank")
        page.keyboard.press("Control+Enter")
        expect(page.locator(".answered")).to_contain_text("is checked when the run goes on")
        assert agents.proceed(run, call)["status"] == "pending"
        ready(page, call)
        expect(page.locator(".actions")).to_contain_text("An edit was sent back")
        expect(page.locator(".answered.done")).to_have_count(0)
        page.keyboard.press("e")
        expect(page.locator("#edit").get_by_label("amount")).to_be_focused()
        expect(page.locator("#edit").get_by_label("amount")).to_have_value('"many"')
        page.locator("#edit").get_by_label("amount").fill("200")
        page.keyboard.press("Control+Enter")
        answered(page, "Edited and approved")
    assert agents.proceed(run, call)["status"] == "ok"
    assert shop.ledger() == ["200 'bank'"]


def test_an_edited_file_call_shows_its_diff_before_it_counts(page, server):
    run, file = server.start(), server.shop.workspace / "other.txt"
    file.write_text("precious\n")
    call = server.call(run, "write_file", path="new.txt", content="new\n")
    show(page, call)
    page.keyboard.press("e")
    page.locator("#edit").get_by_label("path").fill("other.txt")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#preview .removed")).to_have_text("-precious")
    file.write_text("more precious\n")
    confirm_the_diff(page, call)
    expect(page.locator("#preview .removed")).to_have_text("-more precious")
    assert server.proceed(run, call)["status"] == "pending"
    confirm_the_diff(page, call)
    answered(page, "Edited and approved")
    assert server.proceed(run, call)["status"] == "ok"
    assert file.read_text() == "new\n"


def test_a_replys_requests_are_shown_and_answered_together(page, server):
    run = server.start()
    calls = [tool_call("pay", {"amount": 501 + n}, f"c{n}") for n in range(3)]
    first, second, _ = server.post(run, *calls, key="k").json()["results"]
    unrelated = server.call(run, "pay", amount=900)
    show(page, first)
    expect(page.locator(".arguments pre")).to_have_text(
        ["501", "shop", "502", "shop", "503", "shop"]
    )
    page.get_by_role("link", name="this one alone").nth(1).click()
    ready(page, second)
    page.keyboard.type("r\n")
    answered(page, "Rejected")
    show(page, first)
    expect(page.get_by_role("button", name="Approve all 2")).to_be_visible()
    page.keyboard.press("a")
    ready(page, unrelated)
    expect(page.locator(".answered.done")).to_have_count(2)
    results = server.post(run, *calls, key="k").json()["results"]
    assert [each["status"] for each in results] == ["ok", "rejected", "ok"]


def test_an_allowance_is_narrow_unless_widened_and_is_confirmed(page, server):
    run = server.start()
    show(page, server.call(run, "write_file", path="docs/a.txt", content=""))
    page.keyboard.press("s")
    expect(page.locator(".choice:has(:checked)")).to_contain_text("docs")
    page.keyboard.press("Control+Enter")
    expect(page.locator(".answered")).to_contain_text("allowed for this run")
    assert server.call(run, "write_file", path="docs/b.txt", content="")["status"] == "ok"
    assert server.call(run, "write_file", path="b.txt", content="")["status"] == "pending"


def test_two_people_approve_and_one_takes_it_back(browser, page, server):
    one, other = (server.shop.token(name, "approver", ["treasury"]) for name in ("one", "other"))
    run = server.start(user="somebody")
    call = server.call(run, "refund", amount=5000)
    ready(page, call)
    expect(page.locator(".why").first).to_contain_text("2 different approvers from treasury")
    page.keyboard.press("a")
    expect(page.locator("#complaint")).to_contain_text("finance is not in")
    with signed_in(browser, server.url, one) as theirs:
        ready(theirs, call)
        theirs.keyboard.press("a")
        expect(theirs.locator(".answered")).to_contain_text("still needs another approver")
        expect(theirs.get_by_text("Nothing is waiting for you")).to_be_visible()
        expect(page.locator(".why").first).to_contain_text("So far: one.")
        assert server.answer(call, token=other).json()["status"] == "approved"
        theirs.get_by_role("button", name="Withdraw").click()
        ready(theirs, call)
        assert server.proceed(run, call)["status"] == "pending"
        expect(theirs.locator(".why").first).to_contain_text("So far: other.")
        theirs.keyboard.press("a")
        expect(theirs.locator(".answered.done")).to_be_visible()
    assert server.proceed(run, call)["status"] == "ok"


def test_an_approval_holds_only_for_the_arguments_that_were_on_the_page(browser, server):
    one, other = (server.shop.token(name, "approver", ["treasury"]) for name in ("uno", "otro"))
    run = server.start(user="somebody")
    call = server.call(run, "refund", amount=2000)
    with signed_in(browser, server.url, one) as page:
        ready(page, call)
        page.route("**/pulse?*", lambda route: route.abort())
        server.answer(call, "edit", other, arguments={"amount": 9000}).raise_for_status()
        assert server.answer(call, token=one).is_client_error
        page.keyboard.press("a")
        expect(page.locator("#complaint")).to_contain_text("has changed")
        expect(page.locator(".arguments pre").first).to_have_text("9000")
        assert server.proceed(run, call)["status"] == "pending"
