"""`isolation: process`: a spawned process for each call, on any system, with no wall."""

import os
import pickle  # nosec B403  # only written here
import queue
import signal
import subprocess  # nosec B404
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

import psutil

from sandbox.errors import IsolationError
from sandbox.grants import Grants
from sandbox.isolation import job, scratch
from sandbox.isolation.job import Code, Ending, Runner
from sandbox.models import Call, Json, Usage
from sandbox.scope import Scope

_LOADED = b'{"loaded":true'


class ProcessRunner(Runner):
    def __init__(self, code: Code, grants: Grants) -> None:
        self._code = code
        self._grants = grants
        self._running: set[_Process] = set()

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        try:
            folder = scratch.make()
            windows = {"TEMP": folder, "TMP": folder, "USERPROFILE": folder}
            setup = job.setup(self._code, self._grants, folder, windows if os.name == "nt" else {})
            setup["disk"] = self._grants.limits.disk
            process = _Process(self._grants, pickle.dumps((setup, job.request(call, context))))
        except OSError as error:
            raise IsolationError(str(error)) from None
        self._running.add(process)
        try:
            with scope.on_cancel(process.cancel):
                return process.wait()
        finally:
            self._running.discard(process)
            process.end()
            with suppress(OSError):  # Windows keeps a file that a dying process has open
                scratch.remove(folder)

    def close(self) -> None:
        for process in list(self._running):
            process.cancel()


class _Process:
    def __init__(self, grants: Grants, message: bytes) -> None:
        self._limits = grants.limits
        self._popen = subprocess.Popen(  # nosec B603  # our own interpreter
            job.command("spawned"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Python does not start on Windows without this one.
            env={name: os.environ[name] for name in ["SYSTEMROOT"] if name in os.environ},
            start_new_session=True,
        )
        self._root = psutil.Process(self._popen.pid)
        self._tree = {self._root}
        self._cpu = 0.0
        self._peak = 0
        self._events: queue.SimpleQueue[bytes | Ending] = queue.SimpleQueue()
        pipes = (self._popen.stdin, self._popen.stdout, message, job.longest_reply(grants))
        threading.Thread(target=self._converse, args=pipes, daemon=True).start()

    def cancel(self) -> None:
        self._events.put(Ending(problem=job.CANCELLED))

    def wait(self) -> Ending:
        started = time.monotonic()
        ending = self._next(started + job.START_SECONDS, None)
        if ending.reply and ending.reply.startswith(_LOADED):
            started = time.monotonic()
            ending = self._next(started + self._limits.timeout, self._measure())
        self._measure()
        ending.usage = Usage(time.monotonic() - started, self._cpu, self._peak)
        return ending

    def end(self) -> None:
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self._popen.pid, signal.SIGKILL)
        for process in self._tree:
            with suppress(psutil.Error):
                process.kill()
        self._popen.wait()
        with suppress(OSError):
            self._popen.stdin.close()  # type: ignore[union-attr]

    def _next(self, deadline: float, before: tuple[float, int, int] | None) -> Ending:
        """`before` is what loading the tool took, which does not count against the call."""
        while time.monotonic() < deadline:
            with suppress(queue.Empty):
                event = self._events.get(timeout=job.SAMPLE_SECONDS)
                return event if isinstance(event, Ending) else Ending(event)
            if before:
                used = [now - then for now, then in zip(self._measure(), before, strict=True)]
                for name, amount in zip(("cpu", "memory", "processes"), used, strict=True):
                    if amount > getattr(self._limits, name):
                        return Ending(limit=name)
        return Ending(limit="timeout")

    def _measure(self) -> tuple[float, int, int]:
        with suppress(psutil.Error):
            self._tree.update(self._root.children(recursive=True))
        cpu, memory = 0.0, 0
        for process in list(self._tree):
            try:
                cpu += sum(process.cpu_times()[:4])
                memory += process.memory_info().rss
            except psutil.Error:
                self._tree.discard(process)
        self._cpu, self._peak = max(self._cpu, cpu), max(self._peak, memory)
        return cpu, memory, len(self._tree)

    def _converse(self, to: IO[bytes], replies: IO[bytes], message: bytes, longest: int) -> None:
        with replies, suppress(OSError, ValueError):
            to.write(message)
            to.flush()
            for _ in ("loaded", "answered"):
                length = int.from_bytes(replies.read(8))
                if length > longest:
                    self._events.put(Ending(problem=job.GARBLED))
                    return
                if not length:
                    break
                self._events.put(replies.read(length))
        self._events.put(Ending(problem=job.crashed(None)))
