"""Tries the wall for real, on files, listeners and a process of its own."""

import json
import os
import socket
import subprocess  # nosec B404
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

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
  granted:
    {use: run_python, options: {restricted: false}, files: {read: [%s]}, network: ["127.0.0.1:%d"]}
"""
_IMPORTS = "import os, socket, subprocess, sys, tempfile, time\n"
_LISTEN = "s = socket.create_server(('127.0.0.1', 0))\nsocket.create_connection(s.getsockname())"


class Findings(NamedTuple):
    enforced: dict[str, bool]  # for each protection
    works: dict[str, bool]  # for each thing that a policy can grant


def probe(isolation: str) -> Findings:
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(  # nosec B603  # waits until its input closes
            [sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE
        ) as bystander,
    ):
        port = listener.getsockname()[1]
        policy = Path(folder, "policy.yaml")
        policy.write_text(_POLICY % (json.dumps(os.getcwd(), ensure_ascii=False), port), "utf-8")
        with closing(Registry(load_policy(policy), isolation=isolation)) as registry:
            enforced = dict(_protections(registry, str(policy), port, bystander.pid))
            return Findings(enforced, dict(_grants(registry, port)))


def _run(registry: Registry, code: str, tool: str = "run_python") -> Outcome:
    return registry.offers[tool].run(Call("", "", tool, {"code": _IMPORTS + code}), {}, Scope())


def _protections(
    registry: Registry, file: str, port: int, bystander: int
) -> Iterator[tuple[str, bool]]:
    variables = _run(registry, "list(os.environ.values())")
    if variables.status != "ok":
        raise IsolationError(variables.content)
    yield "none of your environment", os.environ["PATH"] not in variables.value["value"]
    for protection, code in {
        "no reading outside the grants": f"open({file!r}).read()",
        "no writing outside the grants": f"open({file!r}, 'a')",
        "no changing of modes and times outside the grants": f"os.utime({file!r})",
        "no TCP": f"socket.create_connection(('127.0.0.1', {port}))",
        "no UDP": "socket.socket(type=socket.SOCK_DGRAM)",
        "no child processes": "subprocess.call([sys.executable, '-S', '-c', ''])",
        "no signals to other processes": f"os.kill({bystander}, 15)",
    }.items():
        said = _run(registry, code).content
        yield protection, "PermissionError" in said or "ConnectionRefusedError" in said
    for limit, code in {
        "memory": "held = b'x' * 100_000_000; time.sleep(1)",
        "cpu": "while time.process_time() < 2: pass",
        "disk": "open('large', 'wb').write(bytes(2_000_000))",
    }.items():
        yield f"{limit} limit", _run(registry, code).limit == limit
    yield "timeout", _run(registry, "time.sleep(2)", "hasty").limit == "timeout"


def _grants(registry: Registry, port: int) -> Iterator[tuple[str, bool]]:
    """Landlock does not work on every file system, so the folder is the user's own."""
    here, files = os.getcwd(), registry.offers["granted"].grants.files
    paths = (os.path.realpath(name) for name in sorted(os.listdir()))
    readable = (p for p in paths if os.path.isfile(p) and os.access(p, os.R_OK))
    file = next(filter(files.can_read, readable), os.devnull)
    for grant, code in {
        "a granted read in this folder": f"os.listdir({here!r}); open({file!r}).close()",
        "chmod of a tool's own file": "os.chmod(tempfile.mkstemp()[1], 0o640)",
        "a connection to a listed host": f"socket.create_connection(('127.0.0.1', {port})).close()",
        "a listener of a program's own": _LISTEN,
        "a file in /tmp": "tempfile.TemporaryFile(dir='/tmp' if os.name == 'posix' else None)",
    }.items():
        yield grant, _run(registry, code, "granted").status == "ok"
