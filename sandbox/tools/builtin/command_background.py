"""Runs a program while its worker does other things, on any system."""

import os
import signal
import subprocess  # nosec B404
import threading
import time
from contextlib import suppress
from typing import IO, Any

from sandbox.output import Capture
from sandbox.tools.builtin import command
from sandbox.tools.builtin.setup import Setup

_GRACE_SECONDS = 2  # between SIGTERM and the host's SIGKILL
_DRAIN_SECONDS = 0.2  # for the last output, since a straggler may hold the pipes open
_BUFFER = 4096  # programs write their output in multiples of this, with no regard for words


class Running:
    """`reaps` is for a worker that adopts orphans, which count as processes until collected."""

    def __init__(
        self, program: str, argv: list[str], streams: command.Streams, *, reaps: bool
    ) -> None:
        self.streams = streams
        self.lock = threading.Lock()  # over the streams
        self.code: int | None = None
        self._exited = threading.Event()
        self.process = subprocess.Popen(  # nosec B603  # a list that the policy has judged
            argv, executable=program, stdout=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0
        )
        pipes = zip((self.process.stdout, self.process.stderr), streams, strict=True)
        self._readers = [threading.Thread(target=self._read, args=p, daemon=True) for p in pipes]
        for thread in (*self._readers, threading.Thread(target=self._await, args=[reaps])):
            thread.start()

    def wait(self, seconds: float) -> int | None:
        """The exit code, or None if it still runs."""
        if not self._exited.wait(seconds):
            return None
        deadline = time.monotonic() + _DRAIN_SECONDS
        for reader in self._readers:
            reader.join(deadline - time.monotonic())
        return self.code

    def _await(self, reaps: bool) -> None:
        if not reaps:
            self.code = self.process.wait()
            self._exited.set()
            return
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == self.process.pid:
                    self.code = self.process.returncode = os.waitstatus_to_exitcode(status)
                    self._exited.set()

    def _read(self, pipe: IO[bytes], stream: Capture) -> None:
        """Half a character or half a secret must not end one check's output."""
        unfinished = b""
        while chunk := pipe.read(command.PIPE_CAPACITY):
            data = unfinished + chunk
            end = len(data)
            if len(chunk) % _BUFFER == 0:
                end = data.rfind(b"\n", -_BUFFER) + 1 or end
            with self.lock:
                stream.write(data[:end])
            unfinished = data[end:]
        with self.lock:
            stream.write(unfinished)


class Background:
    """The entry of a worker that stays with one command. Each call names one of its methods."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._timed_out = False

    def prepare(self) -> None:
        command.prepare(self._setup)
        os.environ.setdefault("PYTHONUNBUFFERED", "1")  # or its output would come at its end

    def dummy(self) -> object:
        return lambda *_: None

    def __call__(self, order: dict[str, Any], info: object) -> object:
        return getattr(self, order["action"])(**order["arguments"])

    def start(
        self,
        argv: list[str],
        cwd: str = ".",
        stdin: str | None = None,
        timeout: float | None = None,
        background: bool = True,
    ) -> None:
        setup = self._setup
        program = command.find(setup, argv, cwd, stdin, timeout)
        self._running = Running(program, argv, command.captures(setup), reaps=setup.confined)
        if timeout:
            threading.Timer(min(timeout, threading.TIMEOUT_MAX), self._time_out).start()

    def check(self, id: str, wait: float = 0) -> dict[str, Any]:
        code = self._running.wait(min(wait, self._setup.limits.timeout / 2))
        with self._running.lock:
            result = command.report(self._setup, code, self._running.streams)
        result["running"] = code is None
        if self._timed_out:
            result["timed_out"] = True
        return result

    def stop(self, id: str) -> dict[str, Any]:
        self._signal(signal.SIGTERM)
        result = self.check(id, _GRACE_SECONDS)
        result["running"] = False  # the host ends whatever is left before it answers
        return result

    def _time_out(self) -> None:
        self._timed_out = self._running.code is None
        self._signal(getattr(signal, "SIGKILL", signal.SIGTERM))

    def _signal(self, number: int) -> None:
        if self._setup.confined:
            os.kill(0, number)  # the supervisor sends it to all but this worker
            return
        import psutil

        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                child.send_signal(number)
