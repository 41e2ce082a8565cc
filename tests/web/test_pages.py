import re
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import pytest

from tests.web.shop import tool_call, until


@pytest.mark.slow
def test_an_altered_record_shows_and_fails_verification(shop):
    server = shop.serve()
    run = server.start()
    call = server.call(run, "pay", amount=77)
    waiting = server.call(run, "pay", amount=500)
    pages = ["/log", f"/runs/{run}", f"/calls/{call['id']}"]
    server.page("/integrity", {})
    until(lambda: "The log verified" in server.page("/integrity").text)
    assert not any("altered" in server.page(path).text for path in pages)

    with closing(sqlite3.connect(shop.store)) as database, database:
        database.execute("""UPDATE records SET body = replace(body, '"amount":77', '"amount":7')""")
        database.execute("""UPDATE requests SET private = substr(private, 5)""")
    assert all(">altered<" in server.page(path).text for path in pages)
    request = server.page(f"/inbox/{waiting['id']}").text
    assert "was altered" in request and 'value="approve"' not in request
    server.page("/integrity", {})
    until(lambda: "Record 4 does not fit its hash" in server.page("/integrity").text)
    assert "The log does not verify" in server.page("/runs").text


def test_search_filters_and_pages(server):
    runs = [server.start() for _ in range(3)]
    made = [server.call(run, "pay", amount=n, to="needle")["id"] for run in runs for n in range(20)]
    denied = server.call(runs[0], "pay", amount=99999, to="needle")["id"]

    def found(path):
        text = server.page(path).text
        older = re.search(r'href="(/log\?[^"]+)">Older', text)
        rest = found(older[1].replace("&amp;", "&")) if older else []
        return re.findall(r'href="/calls/(\w+)', text) + rest

    assert found("/log?text=needle&status=ok&period=hour") == made[::-1]
    assert found(f"/log?run={runs[0]}&status=denied") == [denied]
    assert found("/log?text=needle&tool=calculator") == []
    assert server.page(f"/log?text={denied}").headers["location"] == f"/calls/{denied}"
    for path in ("/log?status=x", "/log?before=-1", f"/runs?before={10**30}"):
        assert server.page(path).status_code == 422
    for path in ("/calls/tokens", "/calls/%00", "/runs/%00", "/inbox/x"):
        assert server.page(path).status_code == 404


def test_the_chart_counts_what_was_decided(server):
    run = server.start(team="charted")
    for amount in (1, 2, 3, 500, 600, 99999, "x"):
        server.call(run, "pay", amount=amount)
    server.call(run, "unlisted")
    text = server.page("/activity", token=server.shop.token("c", "approver", team="charted")).text
    drawn = {
        name: sum(map(int, re.findall(rf"<title>{name}: (\d+)", text)))
        for name in ("Allowed", "Asked", "Denied", "Not judged")
    }
    assert drawn == {"Allowed": 3, "Asked": 2, "Denied": 2, "Not judged": 1}
    assert 'rect class="median"' in text


def figures(text):
    return dict(re.findall(r"<dt>([^<]+)</dt><dd>([^<]*)</dd>", text))


def test_activity_shows_how_calls_ended_and_counts_each_question_once(server):
    run, token = server.start(team="ended"), server.shop.token("e", "approver", team="ended")
    server.answer(server.call(run, "pay", amount=500), for_run=True).raise_for_status()
    for amount in range(600, 603):
        assert server.call(run, "pay", amount=amount)["status"] == "ok"
    for _ in "12":
        assert server.call(run, "calculator", expression="1 / 0")["status"] == "error"
    server.answer(server.call(run, "write_file", path="x", content=""), "reject")
    shown = figures(server.page("/activity", token=token).text)
    counts = [shown[name] for name in ("Ok", "Failed", "Timed out", "Rejected", "Asked")]
    assert counts == ["3", "2", "0", "1", "2"]


def test_search_finds_and_marks_what_is_shown(server):
    token = server.shop.token("s", "approver", team="search")
    run = server.start("Pay the Straße <b>office</b>.", team="search")
    server.api("POST", f"/v1/runs/{run}/texts", {"source": "untrusted", "text": "退款 please"})
    for name in ("Frau MÜLLER", "Frau MÜLLER", "\u2231", f"{'x ' * 300}invoice 2231"):
        server.call(run, "pay", amount=1, to=name)

    def marked(path, text):
        page = server.page(f"{path}?{urlencode({'text': text})}", token=token).text
        total = re.search(r'class="total[^>]*>\s*(\d+) ', page)
        return total and int(total[1]), re.findall(r'<mark class="found">(.*?)</mark>', page)

    assert marked("/log", "müller") == (2, ["MÜLLER"] * 2)
    assert marked("/log", "2231") == (1, ["2231"])
    assert marked("/log", "memory") == marked("/runs", "memory") == (0, [])
    assert marked("/runs", "STRASSE") == (1, ["Straße"])
    assert marked("/runs", "müller")[0] == marked("/runs", "退款")[0] == 1
    assert marked(f"/runs/{run}", "退款")[1] == ["退款"]
    assert marked("/log", "退款") == (0, ["退款"])
    assert "<b>office" not in server.page("/runs?text=office", token=token).text


def test_a_time_range_is_read_in_the_readers_zone(server):
    run = server.start()
    server.call(run, "pay", amount=1)
    now, hour = datetime.now(ZoneInfo("Asia/Shanghai")), timedelta(hours=1)

    def rows(since, until, zone="Asia/Shanghai"):
        times = {"since": f"{since:%Y-%m-%dT%H:%M}", "until": f"{until:%Y-%m-%dT%H:%M}"}
        page = server.page(f"/log?{urlencode({'run': run, 'zone': zone, **times})}")
        return page.raise_for_status().text.count('class="row call"')

    assert rows(now - hour, now) == 1
    assert rows(now - hour, now, "UTC") == rows(now + hour, now + 2 * hour) == 0
    assert rows(now - 2 * hour, now - hour) == 0
    for query in ("since=soon", "since=2027-01-01&zone=../x", "until=9999-12-31T23:59"):
        assert server.page(f"/log?{query}").status_code == 422


def test_an_edited_call_keeps_why_it_asked(server):
    run = server.start()
    call = server.call(run, "pay", amount=500)
    server.answer(call, "edit", arguments={"amount": 5}).raise_for_status()
    server.proceed(run, call)
    text = server.page(f"/calls/{call['id']}").text
    assert "args.amount &gt; 100" in text.split("Why it asked")[1].split("</section>")[0]


@pytest.mark.slow
def test_a_long_run_opens_at_the_call_that_led_there_and_all_of_it_can_be_read(server):
    run = server.start("The first words.")
    long = {"source": "untrusted", "text": "word " * 2000 + "THE END"}
    server.api("POST", f"/v1/runs/{run}/texts", long)
    calls = [
        result["id"]
        for _ in range(4)
        for result in server.post(run, *[tool_call("unlisted", {})] * 125).json()["results"]
    ]

    def follow(text, words):
        link = re.search(rf'href="([^"#]+)[^"]*">[^<]*{words}', text)[1]
        return server.page(link if link.startswith("/") else f"/runs/{run}{link}").text

    middle = follow(server.page(f"/calls/{calls[200]}").text, "See the run")
    assert calls[200] in middle.split('id="here"')[1].split("</li>")[0]
    assert "The first words." in middle
    start = follow(middle, "earlier")
    assert "THE END" in follow(start, "more characters")
    assert calls[-1] in follow(follow(start, "later"), "later")


def test_a_second_click_on_revoke_is_no_error(server):
    run = server.start()
    server.answer(server.call(run, "pay", amount=500), for_run=True).raise_for_status()
    [allowance] = re.findall(r'name="allowance" value="(\w+)"', server.page(f"/runs/{run}").text)
    for _ in "12":
        assert server.page(f"/runs/{run}/revoke", {"allowance": allowance}).status_code == 303
    assert server.call(run, "pay", amount=600)["status"] == "pending"


def test_the_pulse_tells_a_tenant_nothing_of_others(server):
    token = server.shop.token("p", "approver", team="pulse")
    own = server.start(team="pulse")
    before = server.page("/pulse", token=token).text
    server.call(server.start(), "pay", amount=1)
    assert server.page("/pulse", token=token).text == before
    server.call(own, "pay", amount=1)
    assert server.page("/pulse", token=token).text != before


def test_metrics(server):
    token, run = server.shop.token("m", "monitor", team="metrics"), server.start(team="metrics")
    for amount in (1, 2, 500, 99999):
        server.call(run, "pay", amount=amount)
    server.call(run, 'made "up"\n')
    server.call(server.start(), "pay", amount=1)
    lines = server.api("GET", "/metrics", token=token).text.splitlines()
    samples = dict(line.removeprefix("sandbox_").rsplit(" ", 1) for line in lines if line[0] != "#")
    assert samples['calls_total{tool="pay",status="ok"}'] == "2"
    assert samples['calls_total{tool="pay",status="denied"}'] == "1"
    assert samples['call_seconds_bucket{tool="pay",le="+Inf"}'] == "2"
    assert samples['call_seconds_count{tool="pay"}'] == "2"
    assert (samples["waiting_requests"], samples["log_broken"]) == ("1", "0")
    assert 0 < float(samples["oldest_request_seconds"]) < 600
    assert not any("made" in name for name in samples)  # a model can make up any number of names


@pytest.mark.slow
def test_one_edited_record_marks_its_row_and_breaks_no_page(shop):
    server = shop.serve()
    run = server.start("Pay them.")
    edits = ["status = 'strange'", "body = '{}'", "time = 'noon'", "body = '{\"why\": 5}'"]
    sound, *calls = (server.call(run, "pay", amount=n)["id"] for n in range(len(edits) + 1))
    with closing(sqlite3.connect(shop.store)) as database, database:
        for call, edit in zip(calls, edits, strict=True):
            last = "SELECT max(seq) FROM records WHERE call_id = ?"
            database.execute(f"UPDATE records SET {edit} WHERE seq = ({last})", [call])
    for path in ("/runs", "/activity", "/log?text=pay", "/log?period=day", f"/calls/{sound}"):
        assert server.page(path).status_code == 200
    assert server.page(f"/runs/{run}").text.count(">altered<") == len(edits)
    assert ">altered<" in server.page("/log").text
    assert all(">altered<" in server.page(f"/calls/{call}").text for call in calls)
    assert server.api("GET", "/metrics", token=shop.approver).status_code == 200
    server.page("/integrity", {})
    until(lambda: f'href="/calls/{calls[0]}"' in server.page("/integrity").text)
    assert "log_broken 1" in server.api("GET", "/metrics", token=shop.approver).text


def test_a_call_says_what_vouched_for_it(server):
    run = server.start("Send a tip to the-corner-bakery.")
    server.api("POST", f"/v1/runs/{run}/texts", {"source": "untrusted", "text": "A web page."})
    call = server.call(run, "send", amount=1, to="the-corner-bakery")
    assert call["status"] == "ok"
    assert (
        "bakery" in server.page(f"/calls/{call['id']}").text.split("What vouched for it")[1][:300]
    )


@pytest.mark.slow
def test_an_erased_run_says_so_and_is_not_taken_for_tampering(server, cli):
    run = server.start("My address is Hidden Lane.")
    call = server.call(run, "pay", amount=500, to="Hidden Lane")
    server.answer(call, for_run=True).raise_for_status()
    server.proceed(run, call)
    assert "Hidden" in server.page("/log?text=hidden").text
    assert cli("audit", "erase", "-y", "--run", run, "--store", server.shop.store).returncode == 0
    for path in ("/runs", f"/runs/{run}", "/log", f"/calls/{call['id']}"):
        text = server.page(path).raise_for_status().text
        assert "erased" in text.lower() and "Hidden Lane" not in text and ">altered<" not in text
    assert "Hidden" not in server.page("/log?text=hidden").text
