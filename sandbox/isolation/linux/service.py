"""A program that stays running behind the wall, such as a tool server."""

import json
import os
import pickle  # nosec B403  # only written here
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from sandbox.errors import IsolationError
from sandbox.grants import Grants
from sandbox.isolation.child import program
from sandbox.isolation.job import Code
from sandbox.isolation.linux.meter import Meter
from sandbox.isolation.linux.template import Template

_SAMPLE_SECONDS = 0.1
_NO_CPU_LIMIT = 10**9  # it serves many calls, each with a timeout of its own


class Service:
    """`stream` is its standard input and output. Memory, process and disk limits span its life."""

    def __init__(self, argv: Sequence[str], grants: Grants, libraries: tuple[str, ...]) -> None:
        # Only a worker that may have children may start a program at all.
        limits = replace(grants.limits, cpu=_NO_CPU_LIMIT, processes=grants.limits.processes or 1)
        grants = replace(grants, limits=limits)
        code = Code(pickle.dumps(program.Program()), libraries)
        self._template = Template(code, grants, spare=0)
        worker = self._template.take()
        if worker is None:
            raise IsolationError(self._template.problem)
        self.group = worker  # with its `connections`, and the `limit` that it was killed for
        self.stream = worker.channel
        self._closing = threading.Event()
        self._meter = Meter(worker, grants, 0)
        self._watcher = threading.Thread(target=self._watch, name="sandbox-service", daemon=True)
        self._watcher.start()
        request = json.dumps([list(argv), None]).encode()
        with suppress(OSError):  # the caller finds the stream closed
            self.stream.sendall(len(request).to_bytes(8) + request)
            self.stream.recv(len(program.STARTING))

    def is_current(self) -> bool:
        """False once its granted paths have changed. It must then be started anew."""
        return self._template.snapshot.is_current()

    def last_errors(self) -> str:
        """The end of its standard error, which is hostile text in a hostile folder."""
        path = os.path.join(self.group.scratch, program.ERRORS)
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        with suppress(OSError), open(os.open(path, flags), "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2000))
            return file.read(2000).decode(errors="replace")
        return ""

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self._template.join()

    def _watch(self) -> None:
        while not self._closing.wait(_SAMPLE_SECONDS):
            if limit := self._meter.passed_limit():
                self.group.stop_at(limit)
        self._template.finish(self.group)
        self._template.stop("it was closed")
