"""A local server's process: behind the wall, or under `isolation: process` with none."""

import os
import signal
import socket
import subprocess  # nosec B404
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from typing import IO, Protocol

import psutil

from sandbox.grants import Grants
from sandbox.isolation import job, scratch
from sandbox.mcp.installation import Installation
from sandbox.models import JsonObject

_SAMPLE_SECONDS = 0.1
_KEPT_ERRORS = 2_000  # bytes
# git stops if it may not read the system's settings, so it gets those of run_command.
_GIT_CONFIG = os.path.join(job.PACKAGE, "tools", "builtin", "gitconfig")


class Program(Protocol):
    output: IO[bytes]

    @property
    def limit(self) -> str | None:
        """The one that it was killed for."""

    def write(self, data: bytes) -> None: ...

    def is_current(self) -> bool: ...

    def take_connections(self) -> tuple[JsonObject, ...]: ...

    def last_errors(self) -> str: ...

    def kill(self) -> None:
        """Also ends any read or write that is under way."""

    def close(self) -> None: ...


class Confined:
    def __init__(self, found: Installation, grants: Grants, code: tuple[str, ...]) -> None:
        from sandbox.isolation.linux.service import Service

        grants = _with_defaults(grants, found, GIT_CONFIG_SYSTEM=_GIT_CONFIG)
        self._service = Service(found.argv, grants, code)
        # A copy, since the service closes its own whenever the process has been collected.
        self._stream = self._service.stream.dup()
        self._stream.setblocking(True)
        self.output: IO[bytes] = self._stream.makefile("rb")
        self.is_current = self._service.is_current
        self.last_errors = self._service.last_errors

    @property
    def limit(self) -> str | None:
        return self._service.group.limit

    def write(self, data: bytes) -> None:
        self._stream.sendall(data, socket.MSG_NOSIGNAL)

    def take_connections(self) -> tuple[JsonObject, ...]:
        recorded = self._service.group.connections
        taken = tuple(recorded)
        del recorded[: len(taken)]
        return taken

    def kill(self) -> None:
        self._service.group.lifeline.kill()
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._service.close()
        self._stream.close()


class Unconfined:
    """A clean environment, and sampled limits on memory and processes."""

    def __init__(self, found: Installation, grants: Grants) -> None:
        self._scratch = scratch.make()
        own = dict.fromkeys(("HOME", "TMPDIR", "TEMP", "TMP", "USERPROFILE"), self._scratch)
        own |= {name: os.environ[name] for name in ["SYSTEMROOT"] if name in os.environ}
        setup = job.setup(job.Code(b"", ()), _with_defaults(grants, found), self._scratch, own)
        try:
            self._process = psutil.Popen(  # the policy's own command
                found.argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=setup["environment"],
                cwd=setup["workdir"] or self._scratch,
                start_new_session=True,
            )
        except OSError:
            scratch.remove(self._scratch)
            raise
        self.output: IO[bytes] = self._process.stdout
        self.limit: str | None = None
        self._limits = grants.limits
        self._tree: set[psutil.Process] = {self._process}
        self._errors = b""
        self._killed = threading.Event()
        self._listener = threading.Thread(target=self._keep_errors, daemon=True)
        self._listener.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def write(self, data: bytes) -> None:
        self._process.stdin.write(data)
        self._process.stdin.flush()

    def is_current(self) -> bool:
        return True

    def take_connections(self) -> tuple[JsonObject, ...]:
        return ()

    def last_errors(self) -> str:
        self._listener.join(_SAMPLE_SECONDS)
        return self._errors.decode(errors="replace")

    def kill(self) -> None:
        if self._killed.is_set():
            return
        self._killed.set()
        self._measure()
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        for process in list(self._tree):
            with suppress(psutil.Error):
                process.kill()

    def close(self) -> None:
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(OSError):
            scratch.remove(self._scratch)

    def _keep_errors(self) -> None:
        with self._process.stderr as errors:
            while chunk := errors.read1():
                self._errors = (self._errors + chunk)[-_KEPT_ERRORS:]

    def _watch(self) -> None:
        while not self._killed.wait(_SAMPLE_SECONDS):
            if self._measure() > self._limits.memory:
                self.limit = "memory"
            elif len(self._tree) - 1 > self._limits.processes:
                self.limit = "processes"
            if self.limit:
                self.kill()

    def _measure(self) -> int:
        with suppress(psutil.Error):
            self._tree.update(self._process.children(recursive=True))
        memory = 0
        for process in list(self._tree):
            try:
                memory += process.memory_info().rss
            except psutil.Error:
                self._tree.discard(process)
        return memory


def _with_defaults(grants: Grants, found: Installation, **more: str) -> Grants:
    return replace(grants, env={**found.env, **more, **grants.env})
