"""A thread that ends the running calls which a stop concerns, and closes replaced pipelines."""

import logging
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from sandbox.approvals import Stops
from sandbox.gate.states import Received
from sandbox.store import Store, stops

if TYPE_CHECKING:
    from sandbox.gate.pipeline import Pipeline

PERIOD = 0.4  # seconds

log = logging.getLogger("sandbox.gate")


class Watcher:
    def __init__(self, store: Store) -> None:
        self.calls: dict[int, tuple[Pipeline, Received]] = {}  # that are within the six steps
        self.replaced: list[Pipeline] = []
        self._store = store
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="sandbox-watcher", daemon=True).start()

    def look(self) -> None:
        replaced = self.replaced.copy()  # first, so that every call of these is seen below
        under_way = self.calls.copy().values()
        for pipeline in set(replaced) - {pipeline for pipeline, _ in under_way}:
            with suppress(ValueError):  # `close` has taken it
                self.replaced.remove(pipeline)
                pipeline.close()
        if under_way and stops.ids(self._store.read):
            for _, state in under_way:
                self._end_if_stopped(state)

    def close(self) -> None:
        self._closed.set()
        while self.replaced:
            self.replaced.pop().close()

    def _end_if_stopped(self, state: Received) -> None:
        run, tool = state.run, state.sent.name
        for stop in Stops(self._store).on(run.id, tool):
            if stop.concerns(run.id, tool, run.context):
                state.scope.stopped_by = stop.by
                state.scope.cancel()

    def _watch(self) -> None:
        while not (self._closed.wait(PERIOD) or self._store.database.closed):
            try:
                self.look()
            except Exception as error:  # the thread must live on until the store is back
                log.warning("Stops cannot be checked just now: %s", error)
