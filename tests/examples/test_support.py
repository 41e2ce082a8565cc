"""examples/support gives the same results and makes the same requests, confined or not."""

import base64
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "examples/support"
HOSTS = {
    "CRM": "crm.example.com",
    "STRIPE": "api.stripe.com",
    "SHIPPING": "shipping.example.com",
    "MAIL": "mail.example.com",
    "S3": "s3.eu-west-1.amazonaws.com",
}
KEYS = {
    "CRM_TOKEN": "canary7crm0123456789",
    "STRIPE_API_KEY": "sk_test_canary7stripe0123456789",
    "SHIPPING_API_KEY": "canary7shipping0123456789",
    "MAIL_API_KEY": "canary7mail0123456789",
    "AWS_ACCESS_KEY_ID": "AKIAEXAMPLE012345678",
    "AWS_SECRET_ACCESS_KEY": "canary7aws0123456789",
}
# For each service: what a request must carry, and its answers.
SERVICES = {
    "CRM": (KEYS["CRM_TOKEN"], {"GET": [{"id": 7}], "POST": {"note": 1}}),
    "STRIPE": (
        KEYS["STRIPE_API_KEY"],
        {
            "GET": {"object": "list", "data": [{"object": "charge", "id": "ch_1", "amount": 900}]},
            "POST": {"object": "refund", "id": "re_1"},
        },
    ),
    "SHIPPING": (KEYS["SHIPPING_API_KEY"], {"GET": {"status": "On the van."}}),
    "MAIL": (base64.b64encode(f"api:{KEYS['MAIL_API_KEY']}".encode()).decode(), {"POST": {}}),
    "S3": (KEYS["AWS_ACCESS_KEY_ID"], {"GET": "Tea: 9.00", "PUT": ""}),
}
CALLS = {
    "find_customer": ({"email": "ann@example.com"}, [{"id": 7}]),
    "add_note": ({"customer_id": 7, "text": "Called."}, {"note": 1}),
    "change_address": ({"order_id": 1, "address": {"street": "New", "city": "Oslo"}}, "Changed."),
    "get_order": ({"order_id": 1}, {"id": 1, "placed": "2030-01-02", "address": "New, Oslo"}),
    "list_charges": ({"customer": "cus_1"}, [{"id": "ch_1", "amount": 900}]),
    "refund": ({"charge": "ch_1", "amount": 900}, "Refunded: re_1"),
    "read_invoice": ({"order_id": 1}, "Tea: 9.00"),
    "save_summary": ({"ticket": 3, "summary": "Refunded."}, "Saved."),
    "send_email": ({"to": "ann@example.com", "template": "password_reset", "name": "Ann"}, "Sent."),
    "track_parcel": ({"number": "P1"}, "On the van."),
    "search_help": ({"query": "parcels"}, "Parcels arrive within three working days."),
    "return_deadline": ({"delivered": "2030-01-05"}, "2030-02-04"),
}

UNCONFINED = """
import asyncio, json, sys
from pydantic import validate_call
from support import tools
def call(name, arguments):
    if name == "search_help":
        return tools.search_help.invoke(arguments)
    if name == "track_parcel":
        return asyncio.run(tools.track_parcel.__wrapped__(**arguments))
    function = getattr(tools.crm, name, None) or getattr(tools, name)
    return validate_call(function.__call__ if name == "return_deadline" else function)(**arguments)
print(json.dumps([call(*pair) for pair in json.load(sys.stdin)], default=str))
"""
CONFINED = """
import json, sys
from sandbox import Answer, Executor
with Executor("policy.yaml", approver=lambda request: Answer.approve()) as executor:
    results = [executor.start().call(*pair) for pair in json.load(sys.stdin)]
print(json.dumps([r.value if r.status == "ok" else r.content for r in results]))
"""


def serve(name, received):
    key, answers = SERVICES[name]

    class Service(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            received.append((name, self.command, self.path, body))
            answer = answers[self.command]
            data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
            self.send_response(200 if key in f"{self.path} {self.headers}" else 401)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Service)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return server


@pytest.fixture
def shop(tmp_path):
    """A copy of the example whose services are on loopback. Gives results and requests."""
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    received = []
    servers = {name: serve(name, received) for name in SERVICES}
    places = {name: f"127.0.0.1:{server.server_port}" for name, server in servers.items()}
    policy = (tmp_path / "policy.yaml").read_text()
    for name, host in HOSTS.items():
        policy = policy.replace(host, f"'{places[name]}'")
    (tmp_path / "policy.yaml").write_text(policy)
    variables = KEYS | {f"{name}_URL": f"http://{place}" for name, place in places.items()}
    (tmp_path / ".env").write_text("".join(f"{n}={v}\n" for n, v in variables.items()))

    def run(program, names=CALLS, **more):
        received.clear()
        with closing(sqlite3.connect(tmp_path / "data/shop.db")) as database:
            database.executescript("""
                DROP TABLE IF EXISTS orders;
                CREATE TABLE orders (id INTEGER PRIMARY KEY, placed, address);
                INSERT INTO orders VALUES (1, '2030-01-02', 'Old, Rome');
            """)
        own = {n: v for n, v in os.environ.items() if not re.match(r"(?i)AWS_|\w+_proxy$", n)}
        done = subprocess.run(
            [sys.executable, "-c", program],
            input=json.dumps([[name, CALLS[name][0]] for name in names]),
            cwd=tmp_path,
            env=own | more,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout), list(received)

    yield run
    for server in servers.values():
        server.shutdown()
        server.server_close()


@pytest.mark.timeout(600)
def test_all_twelve_tools_do_the_same_confined(shop):
    results, requests = shop(UNCONFINED)
    assert results == [expected for _, expected in CALLS.values()]
    assert shop(CONFINED) == (results, requests)


def test_a_dry_run_stays_one(shop):
    assert shop(CONFINED, ["refund"], DRY_RUN="true") == (["Would refund 900 of ch_1."], [])


def test_the_package_knows_nothing_of_the_sandbox():
    assert not [p for p in (EXAMPLE / "support").rglob("*.py") if "sandbox" in p.read_text()]


def test_the_drafted_policy_runs_the_package(shop, cli, tmp_path):
    (tmp_path / "policy.yaml").unlink()
    assert cli("init", "support").returncode == 0
    checked = cli("policy", "check")
    assert checked.returncode == 0, checked.stdout + checked.stderr
    draft = (tmp_path / "policy.yaml").read_text()
    assert all(f"\n  {name}:" in draft for name in CALLS)
    assert "canary" not in draft
    names = ["find_customer", "refund", "read_invoice"]
    assert shop(CONFINED, names)[0] == [CALLS[name][1] for name in names]
