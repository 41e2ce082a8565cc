"""Tries each layer of the wall for real, on a file, a listener and a process of its own."""

import os
import socket
import subprocess  # nosec B404
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sandbox.errors import IsolationError
from sandbox.models import Call, Outcome
from sandbox.policy import load_policy
from sandbox.registry import Registry
from sandbox.scope import Scope

_POLICY = """
version: 1
tools:
  run_python: {options: {restricted: false}, limits: {memory: 50MB, disk: 1MB, cpu: 0.3s}}
  hasty: {use: run_python, options: {restricted: false}, limits: {timeout: 0.2s}}
"""
_IMPORTS = "import os, socket, subprocess, sys, time\n"


@dataclass(frozen=True)
class Finding:
    protection: str
    enforced: bool


def probe(isolation: str) -> list[Finding]:
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(  # nosec B603  # waits until its input closes
            [sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE
        ) as bystander,
    ):
        policy = Path(folder, "policy.yaml")
        policy.write_text(_POLICY)
        registry = Registry(load_policy(policy), isolation=isolation)
        try:
            port = listener.getsockname()[1]
            return list(_findings(registry, str(policy), port, bystander.pid))
        finally:
            registry.close()


def _findings(registry: Registry, file: str, port: int, bystander: int) -> Iterator[Finding]:
    def run(code: str, tool: str = "run_python") -> Outcome:
        return registry.offers[tool].run(Call("", "", tool, {"code": _IMPORTS + code}), {}, Scope())

    variables = run("list(os.environ.values())")
    if variables.status != "ok":
        raise IsolationError(variables.content)
    yield Finding("none of your environment", os.environ["PATH"] not in variables.value["value"])
    for protection, code in {
        "no reading outside the grants": f"open({file!r}).read()",
        "no writing outside the grants": f"open({file!r}, 'a')",
        "no changing of modes and times outside the grants": f"os.utime({file!r})",
        "no TCP": f"socket.create_connection(('127.0.0.1', {port}))",
        "no UDP": "socket.socket(type=socket.SOCK_DGRAM)",
        "no child processes": "subprocess.call([sys.executable, '-S', '-c', ''])",
        "no signals to other processes": f"os.kill({bystander}, 15)",
    }.items():
        yield Finding(protection, "PermissionError" in run(code).content)
    for limit, code in {
        "memory": "held = b'x' * 100_000_000; time.sleep(1)",
        "cpu": "while time.process_time() < 2: pass",
        "disk": "open('large', 'wb').write(bytes(2_000_000))",
    }.items():
        yield Finding(f"{limit} limit", run(code).limit == limit)
    yield Finding("timeout", run("time.sleep(2)", "hasty").limit == "timeout")
