import base64
import hmac
import json
import queue
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sandbox import Status
from sandbox.approvals import Approvals, webhook
from sandbox.errors import PolicyError
from tests.gate.bank import POLICY

KEY = b"a key of thirty-two bytes, fully"


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        self.server.heard.put((self.path, self.headers, body))
        self.server.may_answer.wait(20)
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 204)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setenv("HOOK_SECRET", "whsec_" + base64.b64encode(KEY).decode())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(webhook, "PAUSES", (0, 0.01, 0.01))
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.heard, server.statuses, server.may_answer = queue.Queue(), [], threading.Event()
        url = f"http://127.0.0.1:{server.server_port}/hook"
        server.policy = f"approvals: {{webhook: {{url: '{url}', secret: HOOK_SECRET}}}}{POLICY}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def test_a_new_request_is_announced_once_signed_and_without_arguments(hook, bank):
    run = bank.start(hook.policy)
    waiting = run.call("pay", {"amount": 200, "to": "zebra"})  # while the hook does not answer
    run.call("pay", {"amount": 200, "to": "zebra"})
    hook.may_answer.set()
    bank.executor.close()
    _, headers, body = hook.heard.get_nowait()
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    signature = base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
    assert headers["webhook-signature"] == f"v1,{signature}"
    assert json.loads(body)["data"]["id"] == waiting.id and b"zebra" not in body
    assert hook.heard.empty()


def test_a_failure_is_tried_again_and_no_redirect_is_followed(hook, bank):
    hook.statuses += [500, 302]
    hook.may_answer.set()
    assert bank.start(hook.policy).call("pay", {"amount": 200}).status is Status.PENDING
    assert [hook.heard.get(timeout=20)[0] for _ in range(3)] == ["/hook"] * 3


def test_a_missing_secret_fails_at_start_up(hook, bank, monkeypatch):
    monkeypatch.delenv("HOOK_SECRET")
    with pytest.raises(PolicyError, match=r"policy.yaml:2: .*HOOK_SECRET"):
        bank.open(hook.policy)


def test_it_says_why_and_announces_a_request_that_comes_back(hook, bank):
    hook.may_answer.set()
    run = bank.start(hook.policy)
    waiting = run.call("pay", {"amount": 200})
    Approvals(bank.executor.store).edit(waiting.id, {"amount": 20000})
    run.proceed(waiting.id)
    (_, first, body), (_, second, _) = (hook.heard.get(timeout=20) for _ in range(2))
    assert "args.amount > 100" in json.loads(body)["data"]["why"][0]
    assert first["webhook-id"] != second["webhook-id"]
