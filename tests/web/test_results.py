"""What a run brings and leaves: its own secrets, pictures, and changes in a private copy."""

import base64
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.proxy.services import Service
from tests.web.browsing import signed_in
from tests.web.shop import Shop, tool_call

pytestmark = pytest.mark.slow

GIF = b"GIF89a\x01\0\x01\0\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x01\0\x01\0\0\x02\x02D\x01\0;"
SVG = b'<svg xmlns="http://www.w3.org/2000/svg"><script>document.title="ran"</script></svg>'
TOOLS = f'''
import os, urllib.error, urllib.request
from sandbox import Media, tool

@tool
def draw() -> list:
    """Draw."""
    return ["drawn", Media({GIF!r}, "image/gif"), Media({SVG!r}, "image/svg+xml")]

@tool
def get(url: str) -> int:
    """Ask the service."""
    request = urllib.request.Request(url, headers={{"X-Key": os.environ["USER_TOKEN"]}})
    try:
        return urllib.request.urlopen(request).status
    except urllib.error.HTTPError as error:
        return error.code
'''
POLICY = """
version: 1
import: [tools.py]
workdir: workspace
workspace: copy
credentials: {USER_TOKEN: 127.0.0.1}
tools:
  draw: allow
  write_file: {default: allow, files: {write: [.]}}
  get:
    default: allow
    after_untrusted: allow
    secrets: [USER_TOKEN]
    network: [{host: "127.0.0.1:PORT", private: true, requests: ["GET /orders/*"]}]
"""


@pytest.fixture(scope="module")
def service():
    made = Service()
    yield made
    made.close()


@pytest.fixture(scope="module")
def server(tmp_path_factory, service):
    shop = Shop(tmp_path_factory.mktemp("shop"))
    (shop.folder / "tools.py").write_text(TOOLS)
    (shop.folder / "policy.yaml").write_text(POLICY.replace("PORT", str(service.port)))
    yield shop.serve()
    shop.close()


def test_a_runs_secret_reaches_its_host_and_nothing_else(server, service):
    def get(path, token=None, **secrets):
        call = tool_call("get", {"url": f"http://127.0.0.1:{service.port}{path}"})
        body, key = {"tool_calls": [call], "secrets": secrets}, {"Idempotency-Key": path}
        return server.api("POST", f"/v1/runs/{run}/tool-calls", body, token, **key)

    first, second = "first-secret-value-1", "second-secret-value-2"
    run = server.api("POST", "/v1/runs", {"secrets": {"USER_TOKEN": first}}).json()["id"]
    [sent] = get("/orders/1").json()["results"]
    get("/orders/2", USER_TOKEN=second)
    get("/orders/3", server.shop.token("another", "caller"))
    [refused] = get("/admin").json()["results"]
    assert get("/orders/4", OTHER=second).status_code == 422
    assert server.api("POST", f"/v1/runs/{run}/close").status_code == 204
    get("/orders/5")
    keys = {each.path: each.headers["X-Key"] for each in service.heard}
    assert {path: key for path, key in keys.items() if key in (first, second)} == {
        "/orders/1": first,
        "/orders/2": second,
    }
    for file in (*Path(server.shop.store).parent.glob("store.db*"), server.output):
        assert file.is_dir() or b"secret-value" not in file.read_bytes()

    network = server.page(f"/calls/{sent['id']}").text.split("Network")[1]
    assert f"GET 127.0.0.1:{service.port}/orders/1" in network
    assert "Sent with USER_TOKEN" in network and ">200<" in network
    assert ">refused<" in server.page(f"/calls/{refused['id']}").text


def test_pictures_reach_the_model_and_the_console_and_no_file_runs_there(browser, server):
    run = server.start(tenant="a")
    reply, again = (server.post(run, tool_call("draw", {}), key="k").json() for _ in "12")
    [result], gif = reply["results"], base64.b64encode(GIF).decode()
    assert again == reply and result["media"][0] == {"mime": "image/gif", "data": gif}
    assert gif in str(reply["messages"][1])
    with signed_in(browser, server.url, server.shop.approver) as page:
        page.goto(f"/calls/{result['id']}")
        expect(page.locator(".media img")).to_have_js_property("naturalWidth", 1)
        with page.expect_download() as download:
            page.get_by_role("link", name="Download image/svg+xml").click()
        assert download.value.path().read_bytes() == SVG
    stranger = server.shop.token("b", "approver", tenant="b")
    assert server.page(f"/calls/{result['id']}/media/0", token=stranger).status_code == 404
    assert server.page(f"/calls/{result['id']}/media/2").status_code == 404


def test_changes_over_http(server):
    run, file, approver = server.start(), server.shop.workspace / "api.txt", server.shop.approver
    path, stranger = f"/v1/runs/{run}/changes", server.shop.token("c", "approver", tenant="c")
    server.call(run, "write_file", path="api.txt", content="one\n")
    stale = server.api("GET", path).json()
    assert [(each["path"], each["kind"]) for each in stale["changes"]] == [("api.txt", "added")]
    server.call(run, "write_file", path="api.txt", content="two\n")
    seen = {"digest": server.api("GET", path).json()["digest"]}
    assert server.api("GET", path, token=stranger).status_code == 404
    for body, token, status in (
        (seen, None, 403),
        (seen, stranger, 404),
        ({"digest": ""}, approver, 422),
        ({"digest": stale["digest"]}, approver, 409),
    ):
        assert server.api("POST", f"{path}/apply", body, token).status_code == status
    assert not file.exists()
    assert server.api("POST", f"{path}/apply", seen, approver).json() == {"paths": ["api.txt"]}
    assert file.read_text() == "two\n"
    assert server.api("POST", f"{path}/undo", token=approver).json() == {"paths": ["api.txt"]}
    assert server.api("POST", f"{path}/discard").status_code == 204
    assert not file.exists() and server.api("GET", path).json()["changes"] == []


def test_changes_in_the_console(browser, server):
    kept, clashing = (server.shop.workspace / name for name in ("<b>kept.txt", "clash.txt"))
    for file in (kept, clashing):
        file.write_text("old\n")
    run = server.start()
    for file in (kept, clashing):
        server.call(run, "write_file", path=file.name, content="new\n")
    clashing.write_text("the owner's\n")
    with signed_in(browser, server.url, server.shop.approver) as page:
        page.goto(f"/runs/{run}")
        page.get_by_role("link", name="Review its changes").click()
        expect(page.locator(".diff .added")).to_have_text(["+new"] * 2)
        expect(page.locator(".change").first).to_contain_text("<b>kept.txt")
        server.call(run, "write_file", path=kept.name, content="newer\n")
        page.get_by_role("button", name="Apply 1").click()
        expect(page.get_by_role("alert")).to_contain_text("nothing was applied")
        assert kept.read_text() == "old\n"
        page.get_by_role("button", name="Apply 1").click()
        expect(page.locator(".notice.done")).to_be_visible()
        assert (kept.read_text(), clashing.read_text()) == ("newer\n", "the owner's\n")
        page.get_by_role("button", name="Undo").click()
        expect(page.locator(".notice.done")).to_contain_text("taken back")
        page.get_by_role("button", name="Discard…").click()
        page.get_by_role("button", name="Discard", exact=True).click()
        expect(page.get_by_text("no copy")).to_be_visible()
    assert kept.read_text() == "old\n"
