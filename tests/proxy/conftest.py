import sys
import textwrap

import pytest

from tests.proxy.services import KEY, Service
from tests.tls import server_context

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture(autouse=True)
def loopback_names(monkeypatch):
    """Stands in for DNS, so that every name leads to this machine and no packet is sent."""
    from sandbox.isolation.linux import egress

    monkeypatch.setattr(egress, "resolve", lambda name: ["127.0.0.1"])


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Starts a service. Over TLS, its certificate is good for every name under api.test."""
    tls = server_context("*.api.test", tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    services = []

    def start(secure=True):
        services.append(Service(tls if secure is True else secure or None))
        return services[-1]

    yield start
    for service in services:
        service.close()


@pytest.fixture
def api(serve):
    return serve()


@pytest.fixture
def confined(make_executor, monkeypatch):
    """Makes an executor in which `holder` and `command` may use API_KEY, and `other` may not."""
    monkeypatch.setenv("API_KEY", KEY)

    def make(service, *, entry="", hosts=("pay",), imports="[]", bound="pay.api.test", **start):
        network = ", ".join(
            f'{{host: "{host}.api.test:{service.port}", private: true, {entry}}}' for host in hosts
        )
        keys = f"default: allow, after_untrusted: allow, network: [{network}]"
        python = f"use: run_python, options: {{restricted: false, imports: {imports}}}, {keys}"
        executor = make_executor(f"""
            workdir: workspace
            credentials: {{API_KEY: {bound}, USER_TOKEN: {bound}}}
            tools:
              holder: {{{python}, secrets: [API_KEY, USER_TOKEN]}}
              other: {{{python}}}
              command: {{use: run_command, {keys}, secrets: [API_KEY]}}
        """)
        return Confined(executor, executor.start(**start), service)

    return make


class Confined:
    def __init__(self, executor, run, service):
        self.executor, self.run = executor, run
        self.url = f"{'https' if service.tls else 'http'}://pay.api.test:{service.port}"
        self._start = f"url, port = {self.url!r}, {service.port}\n"
        self._start += "import os; key = os.environ.get('API_KEY')\n"

    def call(self, code, tool="holder", run=None):
        return (run or self.run).call(tool, {"code": self._start + textwrap.dedent(code)})

    def value(self, code, tool="holder", run=None):
        result = self.call(code, tool, run)
        assert result.status == "ok", result.content
        return result.value["value"]

    def shell(self, script):
        argv = ["sh", "-c", script.replace("URL", self.url)]
        result = self.run.call("command", {"argv": argv})
        assert result.status == "ok" and result.value["exit_code"] == 0, result.content
        return result.value["stdout"]
