import re
import sqlite3
from contextlib import closing

from tests.web.shop import until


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
        return re.findall(r'href="/calls/(\w+)"', text) + rest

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
