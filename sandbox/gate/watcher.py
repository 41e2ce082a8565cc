"""A thread that ends the work which a stop concerns, and closes replaced pipelines."""

import logging
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from sandbox.approvals import Stop, Stops
from sandbox.gate.states import Judged, Received
from sandbox.isolation.backend import Runner
from sandbox.isolation.per_run import IDLE_SECONDS
from sandbox.models import JsonObject
from sandbox.store import Store

if TYPE_CHECKING:
    from sandbox.gate.pipeline import Pipeline

PERIOD = 0.4  # seconds

log = logging.getLogger("sandbox.gate")


class _Lasting(NamedTuple):
    """The sessions, servers and background commands that a run's calls may have left running."""

    runners: dict[str, Runner]  # by tool
    context: JsonObject
    until: float  # by when they have ended for being idle


class Watcher:
    def __init__(self, store: Store) -> None:
        self.calls: dict[int, tuple[Pipeline, Received]] = {}  # that are within the six steps
        self.replaced: list[Pipeline] = []
        self._lasting: dict[str, _Lasting] = {}  # by run
        self._lock = threading.Lock()
        self._store = store
        self._stops = Stops(store)
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="sandbox-watcher", daemon=True).start()

    def keep_watching(self, state: Judged) -> None:
        """For a call whose processes may outlive it."""
        run, runners = state.run, {state.call.tool: state.offer.runner}
        until = time.monotonic() + state.offer.grants.limits.timeout + 2 * IDLE_SECONDS
        with self._lock:
            if known := self._lasting.get(run.id):
                runners = known.runners | runners
            self._lasting[run.id] = _Lasting(runners, run.context, until)

    def close(self) -> None:
        self._closed.set()
        while self.replaced:
            self.replaced.pop().close()

    def _watch(self) -> None:
        is_failing = False
        while not (self._closed.wait(PERIOD) or self._store.database.closed):
            try:
                self._close_replaced()
                if self.calls or self._lasting:
                    self._end_stopped(self._stops.list())
                is_failing = False
            except Exception as error:  # the thread must live on until the store is back
                if not (is_failing or self._closed.is_set()):
                    log.warning("Stops cannot be checked just now: %s", error)
                is_failing = True

    def _close_replaced(self) -> None:
        replaced = set(self.replaced)  # first, so that every call of these is seen below
        for pipeline in replaced - {pipeline for pipeline, _ in self.calls.copy().values()}:
            with suppress(ValueError):  # `close` has taken it
                self.replaced.remove(pipeline)
                pipeline.close()

    def _end_stopped(self, stops: list[Stop]) -> None:
        for _, state in self.calls.copy().values():
            for stop in stops:
                if stop.concerns(state.run.id, state.sent.name, state.run.context):
                    state.scope.stopped_by = stop.by
                    state.scope.cancel()
        with self._lock:
            now = time.monotonic()
            self._lasting = {run: each for run, each in self._lasting.items() if each.until > now}
            lasting = list(self._lasting.items()) if stops else []
        for run_id, (runners, context, _) in lasting:
            for tool, runner in runners.items():
                if any(stop.concerns(run_id, tool, context) for stop in stops):
                    runner.end_run(run_id)
