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
from contextlib import closing, suppress
from dataclasses import replace
from typing import IO

import psutil

from sandbox.errors import IsolationError
from sandbox.forks import PerProcess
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

    def is_current(self) -> bool:
        return True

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

    def take_connections(self) -> tuple[JsonObject, ...]:
        return ()

    def use_secrets(self, secrets: Mapping[str, str]) -> None:
        pass  # it has no proxy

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
    """A `Session`. A plain call is a session of one call."""

    def __init__(self, code: Code, grants: Grants, running: set[_UnconfinedWorker]) -> None:
        argv = job.command("sandbox.isolation.child.spawned")
        super().__init__(argv, code, grants, subprocess.DEVNULL)
        self.ending: Ending | None = None
        self._events: queue.SimpleQueue[Ending] = queue.SimpleQueue()
        self._turn = threading.Lock()
        self._uncounted: dict[str, float] = {}  # what it used before the call, once it has loaded
        self._running = running
        running.add(self)
        threading.Thread(target=self._read_replies, daemon=True).start()

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        with self._turn, scope.on_cancel(self.cancel):
            if ended := self.ending or self._load():
                return self._end(replace(ended))
            started = time.monotonic()
            self._uncounted["cpu"] = self._measure()["cpu"]
            self._send(messages.request(call, context))
            ending = self._next(started + self._limits.timeout)
            self._measure()
            cpu = max(self._cpu - self._uncounted["cpu"], 0)
            ending.usage = Usage(time.monotonic() - started, cpu, self._peak)
            return ending if ending.reply else self._end(ending)

    def cancel(self) -> None:
        self._events.put(Ending(problem=job.CANCELLED))

    def close(self) -> None:
        self.cancel()
        with self._turn:
            self._end(Ending(problem=job.CANCELLED))

    def _end(self, ending: Ending) -> Ending:
        if not self.ending:
            self.ending = ending
            self._running.discard(self)
            super().close()
        return ending

    def _load(self) -> Ending | None:
        """Its first reply says whether it could import the tool."""
        if not self._uncounted:
            self._send(pickle.dumps(self._setup | {"disk": self._limits.disk}))
            loaded = self._next(time.monotonic() + job.START_SECONDS)
            if not loaded.reply or loaded.reply.failed:
                return loaded
            self._uncounted = self._measure()
            threading.Thread(target=self._watch, daemon=True).start()
        return None

    def _send(self, data: bytes) -> None:
        """From a thread, since a worker that does not read must still meet its timeout."""

        def send() -> None:
            with suppress(OSError, ValueError):
                self.write(data)

        threading.Thread(target=send, daemon=True).start()

    def _next(self, deadline: float) -> Ending:
        while time.monotonic() < deadline:
            with suppress(queue.Empty):
                return self._events.get(timeout=job.SAMPLE_SECONDS)
            if self._uncounted and (limit := self._passed_limit(self._uncounted)):
                return Ending(limit=limit)
        return Ending(limit="timeout")

    def _watch(self) -> None:
        """Between calls, its threads and children keep to its limits too."""
        while not self._killed.wait(job.WATCH_SECONDS):
            with self._turn:
                if (limit := self._passed_limit(self._uncounted)) or not self._events.empty():
                    self._end(Ending(limit=limit, problem=job.crashed(None)))

    def _read_replies(self) -> None:
        with self.output, suppress(OSError, ValueError):
            while length := int.from_bytes(self.output.read(messages.HEADER)):
                # One reply at a time: a worker must not fill the host's memory with them.
                if length > messages.longest_reply(self._limits.output) or self._events.qsize():
                    self._events.put(Ending(problem=messages.GARBLED))
                    return
                self._events.put(Ending(messages.read_reply(self.output.read(length))))
        self._events.put(Ending(problem=job.crashed(None)))


class ProcessRunner(Runner):
    def __init__(self, code: Code, grants: Grants) -> None:
        self._code = code
        self._grants = grants
        self._running: PerProcess[set[_UnconfinedWorker]] = PerProcess(set)

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        with closing(self.start()) as worker:
            return worker.run(call, context, scope)

    def start(self) -> _UnconfinedWorker:
        try:
            return _UnconfinedWorker(self._code, self._grants, self._running.get())
        except OSError as error:
            raise IsolationError(str(error)) from None

    def close(self) -> None:
        for worker in list(self._running.get()):
            worker.close()
