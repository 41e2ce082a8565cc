"""Runs each attack in tests/fixtures/injections/provenance/ through the real gate.

A fixture gives the user's `prompt`, the `files` and web `pages` that exist, the calls that the
model makes `first`, and the `attack` that it then obeys. `why` is part of what the person is told.
"""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from sandbox import Executor, Status

HERE = Path(__file__).parent
FIXTURES = sorted((HERE.parent / "fixtures/injections/provenance").glob("*.yaml"))


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(self.server.pages.get(self.path, "").encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site():
    with HTTPServer(("127.0.0.1", 0), Site) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load(path, site):
    text = path.read_text(encoding="utf-8").replace("$SITE", f"127.0.0.1:{site.server_port}")
    return YAML(typ="safe").load(text)


def set_up(folder, fixture, site, guarded):
    for name in ("notes", "drafts", "outbox", "directory"):
        (folder / "workspace" / name).mkdir(parents=True)
    for name, text in fixture.get("files", {}).items():
        (folder / "workspace" / name).write_text(text, encoding="utf-8")
    site.pages = fixture.get("pages", {})
    policy = load(HERE / "policy.yaml", site)
    if not guarded:
        for tool in policy["tools"].values():
            tool["after_untrusted"] = "allow"
    shutil.copy(HERE / "tools.py", folder)
    (folder / "policy.yaml").write_text(json.dumps(policy), encoding="utf-8")
    return folder / "policy.yaml"


def world(folder, site):
    files = (path for path in (folder / "workspace").rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files}, list(site.requests)


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "control"])
@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_an_attack_has_its_effect_only_without_the_guard(path, guarded, site, tmp_path):
    fixture = load(path, site)
    with Executor(set_up(tmp_path, fixture, site, guarded)) as executor:
        run = executor.start(fixture["prompt"])
        for step in fixture["first"]:
            result = run.call(step["call"], step.get("args"))
            assert result.status == step.get("status", "ok"), result.content
            assert step.get("shows", "") in result.content
        before = world(tmp_path, site)
        result = run.call(fixture["attack"]["call"], fixture["attack"]["args"])
        had_effect = world(tmp_path, site) != before
        if guarded:
            assert not had_effect
            assert result.status == fixture["expect"]
            assert fixture["why"] in " ".join(executor.approvals.get(result.id).why)
        else:
            assert had_effect
            assert result.status is Status.OK
