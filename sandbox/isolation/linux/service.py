"""Workers that stay running behind the wall: sessions, and programs such as tool servers."""

import json
import math
import os
import pickle  # nosec B403  # only written here
import socket
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import IO

from sandbox.errors import IsolationError
from sandbox.grants import Grants
from sandbox.isolation import job
from sandbox.isolation.backend import Code, Ending
from sandbox.isolation.child import messages, program
from sandbox.isolation.linux.runner import KernelRunner, Pool
from sandbox.isolation.linux.worker import Worker, drain
from sandbox.models import Call, Json, JsonObject
from sandbox.scope import Scope


class KernelSessions(KernelRunner):
    lasting = True

    def start(self) -> KernelSession:
        return KernelSession(*self._take(), self._grants.limits.timeout)


class KernelSession:
    def __init__(self, pool: Pool, worker: Worker, timeout: float) -> None:
        self.ending: Ending | None = None
        self.is_current = pool.template.snapshot.is_current
        self._pool, self._worker = pool, worker
        self._turn = threading.Lock()
        self._ended = threading.Event()
        self._scope: Scope | None = None  # of its latest call
        worker.stays = True
        worker.meter()
        worker.channel.settimeout(timeout)  # unlike a fresh worker, it may not be reading
        threading.Thread(target=self._watch, name="sandbox-session", daemon=True).start()

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Ending:
        with self._turn:
            if self.ending:
                return replace(self.ending)
            self._worker.run_id, self._worker.secrets = call.run_id, scope.secrets
            self._scope, ending = scope, Ending()
            try:
                with scope.on_cancel(self._worker.cancel):
                    ending = self._worker.exchange(messages.request(call, context))
            finally:
                if not ending.reply:
                    self._end(ending)
            return ending

    def close(self) -> None:
        self._worker.cancel()
        with self._turn:
            self._end(Ending())

    def _end(self, ending: Ending) -> None:
        if not self._ended.is_set():
            self._ended.set()
            self.ending = ending  # at once, since clearing it away takes a while
            self._pool.finish(self._worker)
            self._worker.await_end(ending)
            self.ending = Ending(limit=ending.limit, problem=ending.problem)
            self._worker.is_recorded = True
            if (late := drain(self._worker.connections)) and self._scope:
                self._scope.record_late(late)

    def _watch(self) -> None:
        """Between calls, its threads and children keep to its limits too."""
        worker = self._worker
        try:
            while not self._ended.wait(job.WATCH_SECONDS):
                with self._turn:
                    if self._ended.is_set():
                        return
                    limit = worker.limit or worker.meter().passed_limit()
                    if limit or worker.cancelled or worker.has_died():
                        self._end(Ending(limit=limit))
        except Exception:
            self.close()  # nothing may run on unwatched
            raise


class Service:
    """A `Program`. Its limits on memory, processes and disk span its life."""

    def __init__(self, argv: Sequence[str], grants: Grants, libraries: Sequence[str]) -> None:
        # It serves many calls, each with a timeout of its own. And only a worker that may have
        # children may start a program at all.
        limits = replace(grants.limits, cpu=math.inf, processes=grants.limits.processes or 1)
        code = Code(pickle.dumps(program.Launcher()), tuple(libraries))
        self._pool = Pool(code, replace(grants, limits=limits), lasting=True)
        worker = self._pool.take()
        if worker is None:
            raise IsolationError(self._pool.problem)
        self._worker = worker
        # A copy, since the worker's own is closed whenever the process has been collected.
        self._stream = worker.channel.dup()
        self._stream.setblocking(True)
        self.output: IO[bytes] = self._stream.makefile("rb")
        self.is_current = self._pool.template.snapshot.is_current
        self._closing = threading.Event()
        self._meter = worker.meter()
        self._watcher = threading.Thread(target=self._watch, name="sandbox-service", daemon=True)
        self._watcher.start()
        with suppress(OSError):  # the caller finds the stream closed
            self.write(messages.frame(json.dumps([list(argv), None]).encode()))
            self._stream.recv(len(program.STARTING))

    @property
    def limit(self) -> str | None:
        return self._worker.limit

    def write(self, data: bytes) -> None:
        self._stream.sendall(data, socket.MSG_NOSIGNAL)

    def take_connections(self) -> tuple[JsonObject, ...]:
        return drain(self._worker.connections)

    def use_secrets(self, secrets: Mapping[str, str]) -> None:
        self._worker.secrets = secrets

    def last_errors(self) -> str:
        path = os.path.join(self._worker.scratch, program.ERRORS)
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # the folder is hostile too
        with suppress(OSError), open(os.open(path, flags), "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - job.KEPT_ERRORS))
            return file.read(job.KEPT_ERRORS).decode(errors="replace")
        return ""

    def kill(self) -> None:
        self._worker.kill()
        with suppress(OSError):
            self._stream.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self._pool.join()
        self._stream.close()

    def _watch(self) -> None:
        while not self._closing.wait(job.WATCH_SECONDS):
            if limit := self._meter.passed_limit():
                self._worker.stop_at(limit)
        self._pool.finish(self._worker)
        self._pool.stop("it was closed")
