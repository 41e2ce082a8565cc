"""A real `sandbox serve`, with tools whose effects land in files."""

import os
import re
import subprocess
import sys
import time
import uuid

import httpx

from sandbox.store import open_store
from sandbox.store.tokens import Role, Tokens

TOOLS = '''
import time
from sandbox import tool

def _book(text):
    with open("ledger", "a") as file:
        file.write(text + "\\n")

@tool
def pay(amount: int, to: str = "shop") -> str:
    """Pay money."""
    _book(f"{amount} {to!a}")
    return f"paid {amount}"

@tool
def slow_pay(amount: int) -> str:
    """Pay, and stay until a file named `go` exists."""
    import os
    _book(f"{amount} 'slow'")
    while not os.path.exists("go"):
        time.sleep(0.02)
    return "paid"
'''
POLICY = """
version: 1
import: [tools.py]
workdir: workspace
files: {write: [.]}
budget: {calls: 30}
limits: {timeout: 60s}
tools:
  calculator: allow
  write_file: ask
  pay:
    default: allow
    files: {write: [.]}
    after_untrusted: allow
    rules:
      - ask: 'args.amount > 100'
      - deny: 'args.amount > 10000'
  refund:
    use: pay
    default: allow
    files: {write: [.]}
    after_untrusted: allow
    rules:
      - ask: 'args.amount > 100'
      - ask: 'args.amount > 1000'
        approvers: {count: 2, group: treasury, except: context.user}
  tip: {use: pay, default: allow, files: {write: [.]}}
  send: {use: pay, default: allow, files: {write: [.]}, destinations: [to]}
  slow_pay:
    default: allow
    files: {write: [.]}
    after_untrusted: allow
"""


def until(condition):
    deadline = time.monotonic() + 30
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def tool_call(name, arguments, id="c1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


class Shop:
    """A project and its store, with any number of servers."""

    def __init__(self, folder, store=None):
        self.folder = folder
        self.store = store or str(folder / "state" / "store.db")
        self.workspace = folder / "workspace"
        self.workspace.mkdir()
        (folder / "tools.py").write_text(TOOLS)
        (folder / "policy.yaml").write_text(POLICY)
        self.servers = []
        self.caller = self.token("agent", "caller")
        self.approver = self.token("finance", "approver")

    def token(self, name, role, groups=(), relays_for=(), **context):
        with open_store(self.store) as store:
            return Tokens(store).create(name, Role(role), context, groups, relays_for)

    def ledger(self):
        path = self.workspace / "ledger"
        return path.read_text().splitlines() if path.exists() else []

    def serve(self, *options, env=None):
        self.servers.append(Server(self, options, env or {}))
        return self.servers[-1].ready()

    def close(self):
        (self.workspace / "go").touch()
        for server in self.servers:
            server.stop()
        for server in self.servers:
            assert "Traceback" not in server.output.read_text()


class Server:
    def __init__(self, shop, options, env):
        self.shop = shop
        self.sessions = {}
        self.output = shop.folder / f"server{len(shop.servers)}.log"
        self.http = httpx.Client(timeout=60, trust_env=False)
        command = [sys.executable, "-P", "-m", "sandbox", "serve", "--port", "0"]
        with self.output.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "--store", shop.store, *map(str, options)],
                cwd=shop.folder,
                env={**os.environ, "XDG_STATE_HOME": str(shop.folder / "state"), **env},
                stderr=output,
            )

    def ready(self):
        def address():
            assert self.process.poll() is None, self.output.read_text()
            return re.search(r"Serving on (\S+)\n", self.output.read_text())

        self.url = self.http.base_url = until(address)[1]
        return self

    def stop(self):
        self.http.close()
        self.process.terminate()
        return self.process.wait(60)

    def api(self, method, path, body=None, token=None, **headers):
        headers["Authorization"] = f"Bearer {token or self.shop.caller}"
        return self.http.request(method, path, json=body, headers=headers)

    def start(self, prompt="", token=None, **context):
        body = {"prompt": prompt, "context": context}
        return self.api("POST", "/v1/runs", body, token).raise_for_status().json()["id"]

    def post(self, run, *calls, key=None, wait=0, token=None):
        body = {"tool_calls": list(calls), "wait": wait}
        headers = {"Idempotency-Key": key or uuid.uuid4().hex}
        return self.api("POST", f"/v1/runs/{run}/tool-calls", body, token, **headers)

    def call(self, run, name, key=None, wait=0, **arguments):
        response = self.post(run, tool_call(name, arguments), key=key, wait=wait)
        return response.raise_for_status().json()["results"][0]

    def proceed(self, run, call):
        return self.api("POST", f"/v1/runs/{run}/calls/{call['id']}/proceed").json()

    def inbox(self):
        return self.api("GET", "/v1/approvals", token=self.shop.approver).json()["requests"]

    def answer(self, call, action="approve", token=None, **body):
        path, body = f"/v1/approvals/{call['id']}", {"action": action, **body}
        return self.api("POST", path, body, token or self.shop.approver)

    def sign_in(self, token):
        """The cookie's value. A token that cannot sign in is tried as the cookie itself."""
        response = self.http.post("/login", data={"token": token}, headers={"Origin": self.url})
        self.http.cookies.clear()
        return response.cookies.get(f"sandbox_{self.http.base_url.port}", token)

    def page(self, path, form=None, token=None, session=None, **headers):
        token = token or self.shop.approver
        if not session and token not in self.sessions:
            self.sessions[token] = self.sign_in(token)
        cookie = f"sandbox_{self.http.base_url.port}={session or self.sessions[token]}"
        if form is None:
            return self.http.get(path, headers={"Cookie": cookie, **headers})
        headers = {"Cookie": cookie, "Origin": self.url, **headers}
        return self.http.post(path, data=form, headers={k: v for k, v in headers.items() if v})
