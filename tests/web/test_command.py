import json
import os
import re
import socket
import ssl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pexpect
import pytest

from sandbox import Executor
from sandbox.audit import AuditLog
from sandbox.store import open_store
from tests.programs import need
from tests.web.shop import tool_call, until

ROOT = Path(__file__).parents[2]


def test_it_listens_on_loopback(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert server.http.get("/healthz").json() == {"ok": True}


def test_without_the_extra_it_says_what_to_install():
    code = "import sys; sys.modules['fastapi'] = None; from sandbox.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "serve"], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r'pip install ".+\[server\]"', done.stderr)


def test_a_port_in_use_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("serve", "--port", taken.getsockname()[1])
    assert done.returncode == 1 and "Change --host or --port" in done.stderr


@pytest.mark.slow
def test_first_tokens_go_to_a_terminal_and_never_to_a_file(shop):
    shop.store = str(shop.folder / "new.db")
    output = shop.serve().output.read_text()
    assert "sandbox tokens create" in output and "sbx_" not in output

    arguments = ["-m", "sandbox", "serve", "--port", "0", "--console-only", "--store", shop.store]
    with pexpect.spawn(sys.executable, arguments, encoding="utf-8") as terminal:
        terminal.expect(r"(sbx_approver_\S+)\s")
        secret = terminal.match[1]
        terminal.expect("Serving on")
        assert shop.servers[0].page("/runs", token=secret).status_code == 200
        terminal.sendintr()
        assert "Traceback" not in terminal.read()


def test_the_console_alone_answers_for_a_library_user(shop):
    server = shop.serve("--console-only", "--policy", "missing.yaml")
    with Executor(shop.folder / "policy.yaml", store=shop.store) as executor:
        run = executor.start()
        call = run.call("pay", {"amount": 500})
        server.page(f"/inbox/{call.id}", {"answer": "approve"})
        assert run.proceed(call.id).status == "ok"
    assert server.api("GET", "/v1/tools").status_code == 404


@pytest.mark.slow
def test_stopping_lets_calls_end_and_signs_the_log(shop):
    server = shop.serve()
    run = server.start()
    with ThreadPoolExecutor(2) as threads:
        waiting = threads.submit(server.call, run, "pay", wait=50, amount=500)
        until(lambda: server.api("GET", f"/v1/runs/{run}").json()["pending"])
        running = threads.submit(server.call, run, "slow_pay", amount=1)
        until(shop.ledger)
        server.process.terminate()
        assert waiting.result(20)["status"] == "pending"
        (shop.workspace / "go").touch()
    assert running.result()["status"] == "ok"
    assert server.process.wait(20) == 0
    with open_store(shop.store) as store:
        report = AuditLog(store).verify()
    assert report.ok and report.signed == report.records


@pytest.mark.slow
def test_https_under_an_allowed_name(shop):
    certificate, key = shop.folder / "cert.pem", shop.folder / "key.pem"
    options = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    make = [need("openssl"), *options.split(), "-out", certificate, "-keyout", key]
    subprocess.run(make, check=True, capture_output=True)
    server = shop.serve("--tls-cert", certificate, "--tls-key", key, "--allow-host", "Gate.test")
    trusting = ssl.create_default_context(cafile=certificate)
    with httpx.Client(base_url=server.url, verify=trusting, trust_env=False) as client:
        headers = {"Host": "gate.test", "Origin": "https://gate.test"}
        response = client.post("/login", data={"token": shop.approver}, headers=headers)
    assert "Secure" in response.headers["set-cookie"]


class Model(BaseHTTPRequestHandler):
    """Asks for one payment, and then repeats what it was told."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        last = request["messages"][-1]
        message = {"role": "assistant", "content": last["content"]}
        if last["role"] == "user" and "pay" in [t["function"]["name"] for t in request["tools"]]:
            message["tool_calls"] = [tool_call("pay", '{"amount": 500}')]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())


@pytest.mark.slow
def test_the_node_example(server):
    command = [need("node"), ROOT / "examples/node/agent.mjs", "Pay the shop."]
    with HTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        env = {
            **os.environ,
            "SANDBOX_URL": server.url,
            "SANDBOX_TOKEN": server.shop.caller,
            "OPENAI_BASE_URL": f"http://127.0.0.1:{model.server_port}",
            "OPENAI_API_KEY": "unused",
        }
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as agent:
            try:
                [request] = until(server.inbox)
                server.answer(request).raise_for_status()
                assert agent.communicate(timeout=30)[0] == '"paid 500"\n'
            finally:
                agent.kill()
                model.shutdown()
    assert server.shop.ledger() == ["500 'shop'"]
