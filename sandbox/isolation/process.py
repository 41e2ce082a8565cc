"""`isolation: process`: a spawned process for each call or program, on any system, with no wall."""

import os
import pickle  # nosec B403  # only written here
import queue
import signal
import subprocess  # nosec B404
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

import psutil

from sandbox.errors import IsolationError
from sandbox.grants import Grants
from sandbox.isolation import job, scratch
from sandbox.isolation.backend import Code, Ending, Runner
from sandbox.isolation.child import messages
from sandbox.models import Call, Json, JsonObject, Usage
from sandbox.scope import Scope


class _Process:
    """A process with its descendants, in a clean environment and with a scratch folder."""

    def __init__(self, argv: Sequence[str], code: Code, grants: Grants, errors: int) -> None:
        self._scratch = scratch.make()
        homes = ("HOME", "TMPDIR", *(("TEMP", "TMP", "USERPROFILE") if os.name == "nt" else ()))
        own = dict.fromkeys(homes, self._scratch)
        # Nothing starts on Windows without this one.
        own |= {name: os.environ[name] for name in ["SYSTEMROOT"] if name in os.environ}
        self._setup = job.setup(code, grants, self._scratch, own)
        try:
            self._root = psutil.Popen(  # our own interpreter, or the policy's own command
                argv,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=self._setup["environment"],
                cwd=self._setup["workdir"] or self._scratch,
                start_new_session=True,
            )
        except OSError:
            scratch.remove(self._scratch)
            raise
        self.output: IO[bytes] = self._root.stdout
        self._limits = grants.limits
        self._tree: set[psutil.Process] = {self._root}
        self._killed = threading.Event()
        self._cpu, self._peak = 0.0, 0

    def write(self, data: bytes) -> None:
        self._root.stdin.write(data)
        self._root.stdin.flush()

    def kill(self) -> None:
        if self._killed.is_set():
            return
        self._killed.set()
        self._measure()
        if sys.platform != "win32":
            with suppress(OSError):
                os.killpg(self._root.pid, signal.SIGKILL)
        for process in list(self._tree):
            with suppress(psutil.Error):
                process.kill()

    def close(self) -> None:
        self.kill()
        self._root.wait()
        with suppress(OSError):
            self._root.stdin.close()
        with suppress(OSError):  # Windows keeps a file that a dying process has open
            scratch.remove(self._scratch)

    def _passed_limit(self, uncounted: Mapping[str, float]) -> str | None:
        """Checks the limits that `uncounted` names."""
        used = self._measure()
        passed = (n for n, free in uncounted.items() if used[n] - free > getattr(self._limits, n))
        return next(passed, None)

    def _measure(self) -> dict[str, float]:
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
        return {"cpu": cpu, "memory": memory, "processes": len(self._tree)}


class UnconfinedProgram(_Process):
    def __init__(self, argv: Sequence[str], grants: Grants) -> None:
        super().__init__(argv, Code(b"", ()), grants, subprocess.PIPE)
        self.limit: str | None = None
        self._errors = b""
        self._listener = threading.Thread(target=self._keep_errors, daemon=True)
        self._listener.start()
        threading.Thread(target=self._watch, daemon=True).start()

    def is_current(self) -> bool:
        return True

    def take_connections(self) -> tuple[JsonObject, ...]:
        return ()

    def last_errors(self) -> str:
        self._listener.join(job.WATCH_SECONDS)
        return self._errors.decode(errors="replace")

    def _keep_errors(self) -> None:
        with self._root.stderr as errors:
            while chunk := errors.read1():
                self._errors = (self._errors + chunk)[-job.KEPT_ERRORS :]

    def _watch(self) -> None:
        while not self._killed.wait(job.WATCH_SECONDS):
            if limit := self._passed_limit({"memory": 0, "processes": 1}):
                self.limit = limit
                self.kill()


class _UnconfinedWorker(_Process):
    def __init__(self, code: Code, grants: Grants) -> None:
        super().__init__(job.command("spawned"), code, grants, subprocess.DEVNULL)
        self._events: queue.SimpleQueue[Ending] = queue.SimpleQueue()

    def cancel(self) -> None:
        self._events.put(Ending(problem=job.CANCELLED))

    def exchange(self, request: bytes) -> Ending:
        """The worker replies twice: when it has loaded the tool, and when it has run it."""
        message = pickle.dumps(self._setup | {"disk": self._limits.disk}) + request
        threading.Thread(target=self._converse, args=[message], daemon=True).start()
        started = time.monotonic()
        ending = self._next(started + job.START_SECONDS, {})
        if ending.reply and not ending.reply.failed:
            started = time.monotonic()
            ending = self._next(started + self._limits.timeout, self._measure())
        self._measure()
        ending.usage = Usage(time.monotonic() - started, self._cpu, self._peak)
        return ending

    def _next(self, deadline: float, uncounted: Mapping[str, float]) -> Ending:
        while time.monotonic() < deadline:
            with suppress(queue.Empty):
                return self._events.get(timeout=job.SAMPLE_SECONDS)
            if uncounted and (limit := self._passed_limit(uncounted)):
                return Ending(limit=limit)
        return Ending(limit="timeout")

    def _converse(self, message: bytes) -> None:
        with self.output, suppress(OSError, ValueError):
            self.write(message)
            for _ in ("loaded", "answered"):
                length = int.from_bytes(self.output.read(messages.HEADER))
                if length > messages.longest_reply(self._limits.output):
                    self._events.put(Ending(problem=messages.GARBLED))
                    return
                if not length:
                    break
                self._events.put(Ending(messages.read_reply(self.output.read(length))))
        self._events.put(Ending(problem=job.crashed(None)))


class ProcessRunner(Runner):
    def __init__(self, code: Code, grants: Grants) -> None:
        self._code = code
        self._grants = grants
        self._running: set[_UnconfinedWorker] = set()

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        try:
            worker = _UnconfinedWorker(self._code, self._grants)
        except OSError as error:
            raise IsolationError(str(error)) from None
        self._running.add(worker)
        try:
            with scope.on_cancel(worker.cancel):
                return worker.exchange(messages.request(call, context))
        finally:
            self._running.discard(worker)
            worker.close()

    def close(self) -> None:
        for worker in list(self._running):
            worker.cancel()
