"""The example's own tools and policy, with its hosts pointed at servers on loopback."""

import json
import shutil
import socket
import sqlite3
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from sandbox import Executor
from tests.store.postgres import postgres_url  # noqa: F401
from tests.tls import server_context

EXAMPLE = Path(__file__).parents[2] / "examples/office"
PASSWORD = "canary-password"


class Weather(BaseHTTPRequestHandler):
    def do_GET(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        place = {"name": "Oslo", "latitude": 59.9, "longitude": 10.7}
        if self.path.startswith("/v1/search"):
            body = {"results": [place]} if query["name"] == "Oslo" else {}
        else:
            degrees = {"celsius": 5, "fahrenheit": 41}[query["temperature_unit"]]
            body = {"current": {query["current"]: degrees}}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Mailbox(list):
    async def handle_DATA(self, server, session, envelope):
        self.append(envelope)
        return "250 OK"


@pytest.fixture
def mailbox():
    return Mailbox()


@pytest.fixture
def office(tmp_path, mailbox):
    folder = Path(shutil.copytree(EXAMPLE, tmp_path / "office"))
    (folder / ".env").write_text(f"SMTP_PASSWORD={PASSWORD}")
    with closing(sqlite3.connect(folder / "workspace/data/shop.db")) as database:
        database.executescript("create table stock(item, count); insert into stock values('a', 3)")
    with ExitStack() as running:
        weather = running.enter_context(HTTPServer(("127.0.0.1", 0), Weather))
        threading.Thread(target=weather.serve_forever, args=[0.01], daemon=True).start()
        running.callback(weather.shutdown)
        with socket.create_server(("127.0.0.1", 0)) as free:
            mail_port = free.getsockname()[1]
        mail = Controller(
            mailbox,
            "127.0.0.1",
            mail_port,
            server_hostname="localhost",
            tls_context=server_context("localhost", folder / "workspace/ca.pem"),
            authenticator=lambda *given: AuthResult(
                success=given[-1].password == PASSWORD.encode()
            ),
        )
        mail.start()
        running.callback(mail.stop)

        text, here = (folder / "policy.yaml").read_text(), f"localhost:{weather.server_port}"
        # This comes first, since the weather's port may hold the same digits.
        text = text.replace("smtp.example.com", "localhost").replace("587", str(mail_port))
        for host in ("geocoding-api.open-meteo.com", "api.open-meteo.com"):
            text = text.replace(f"{host}:443", here).replace(f"https://{host}", f"http://{here}")
        text = text.replace(
            "env: {SMTP", "files: {read: [ca.pem]}\n    env: {SSL_CERT_FILE: ca.pem, SMTP"
        )
        assert "open-meteo" not in text
        (folder / "policy.yaml").write_text(text)
        yield running.enter_context(Executor(folder / "policy.yaml"))


def test_weather(office):
    run = office.start()
    assert (
        run.call("get_weather", {"city": "Oslo", "unit": "fahrenheit"}).value["temperature"] == 41
    )
    assert "No city" in run.call("get_weather", {"city": "Nowhere"}).content


def test_notes(office):
    [found] = office.start().call("search_notes", {"query": "oslo MEETING"}).value
    assert (found["file"], found["line"]) == ("notes/office.md", 4)


def test_mail_waits_for_approval(office, mailbox):
    run = office.start()
    waiting = run.call("send_email", {"to": "team@example.com", "subject": "你好", "body": "Hi"})
    assert (waiting.status, mailbox) == ("pending", [])
    office.approvals.approve(waiting.id)
    assert run.proceed(waiting.id).status == "ok"
    [sent] = mailbox
    assert sent.rcpt_tos == ["team@example.com"]
    assert waiting.id.encode() in sent.content


def test_the_database_is_read_only(office, tmp_path):
    run = office.start()
    for sql in ("delete from stock", f"vacuum into '{tmp_path}/copy.db'"):
        assert run.call("query_database", {"sql": sql}).status == "error"
    assert not (tmp_path / "copy.db").exists()
    assert run.call("query_database", {"sql": "select * from stock"}).value == [
        {"item": "a", "count": 3}
    ]


def test_the_policy_passes_its_own_checks(cli):
    for command in (["check", "--strict"], ["test"]):
        done = cli("policy", *command, "--policy", EXAMPLE / "policy.yaml")
        assert done.returncode == 0, done.stdout + done.stderr


def test_psycopg_reaches_a_listed_database(make_executor, postgres_url, monkeypatch):  # noqa: F811
    def ask():
        import os

        import psycopg

        with psycopg.connect(os.environ["DATABASE_URL"]) as database:
            return database.execute("select 6 * 7").fetchone()

    monkeypatch.setenv("DATABASE_URL", postgres_url.replace("127.0.0.1", "localhost"))
    grant = f'network: ["localhost:{urlsplit(postgres_url).port}"]'
    for network, value in ((grant, [42]), ("", None)):
        policy = f"tools: {{ask: {{default: allow, secrets: [DATABASE_URL], {network}}}}}"
        assert make_executor(policy, ask).start().call("ask", {}).value == value
