"""A program that stays running behind the wall, such as a tool server."""

import json
import os
import pickle  # nosec B403  # only written here
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import IO

from sandbox.errors import IsolationError
from sandbox.grants import Grants
from sandbox.isolation import job
from sandbox.isolation.backend import Code
from sandbox.isolation.child import messages, program
from sandbox.isolation.linux.meter import Meter
from sandbox.isolation.linux.runner import Pool
from sandbox.models import JsonObject

_NO_CPU_LIMIT = 10**9  # it serves many calls, each with a timeout of its own


class Service:
    """A `Program`. Its limits on memory, processes and disk span its life."""

    def __init__(self, argv: Sequence[str], grants: Grants, libraries: Sequence[str]) -> None:
        # Only a worker that may have children may start a program at all.
        limits = replace(grants.limits, cpu=_NO_CPU_LIMIT, processes=grants.limits.processes or 1)
        grants = replace(grants, limits=limits)
        code = Code(pickle.dumps(program.Launcher()), tuple(libraries))
        self._pool = Pool(code, grants, spare=0)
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
        self._meter = Meter(worker, grants, 0)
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
        taken = tuple(self._worker.connections)
        del self._worker.connections[: len(taken)]
        return taken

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
