"""Stopping calls on every replica that shares a store. Needs no policy."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime

from sandbox.approvals import people
from sandbox.approvals.values import as_json
from sandbox.errors import SandboxError
from sandbox.models import Json, JsonObject
from sandbox.store import Entry, Store, calls, runs, stops
from sandbox.store.records import as_datetime
from sandbox.store.stops import ANY, StopRow
from sandbox.store.tokens import Token
from sandbox.text import one_line


@dataclass(frozen=True, slots=True)
class Stop:
    """Concerns the calls that match all of `run_id`, `tool` and `context`."""

    id: str
    run_id: str  # or "*", for any
    tool: str  # likewise
    context: JsonObject
    by: str
    reason: str
    created: datetime

    def concerns(self, run_id: str, tool: str, context: Mapping[str, Json]) -> bool:
        is_named = self.run_id in (ANY, run_id) and self.tool in (ANY, tool)
        return is_named and runs.pairs(self.context) <= runs.pairs(context)

    def __str__(self) -> str:
        text = "all calls" if self.tool == ANY else f"calls of {self.tool}"
        text += "" if self.run_id == ANY else f" in {self.run_id}"
        return text + (f" with the context {json.dumps(self.context)}" if self.context else "")

    def as_json(self) -> JsonObject:
        return as_json(self)


class Stops:
    """With `context`, this object makes and sees only stops within that context."""

    def __init__(self, store: Store, context: Mapping[str, Json] | None = None) -> None:
        self._store = store
        self._context = dict(context or {})
        self._known: dict[StopRow, Stop] = {}  # a stop never changes

    def stop(
        self,
        *,
        run_id: str = ANY,
        tool: str = ANY,
        context: Mapping[str, Json] | str = ANY,
        reason: str = "",
        by: str | None = None,
        token: Token | None = None,
        typed: bool = False,
    ) -> Stop:
        """With none of `run_id`, `tool` and `context`, it stops everything."""
        body = self._selection(run_id, tool, context)
        if run_id != ANY:
            runs.opening(self._store.read, run_id, self._context)
        stop_id = f"stop_{os.urandom(6).hex()}"
        body |= {"id": stop_id, "reason": reason[:1000], **people.person(by, token, typed)}
        return self._read(stops.add(self._store, Entry("stop", "", body, stop_id)))

    def lift(
        self,
        stop_id: str | None = None,
        *,
        run_id: str = ANY,
        tool: str = ANY,
        context: Mapping[str, Json] | str = ANY,
        by: str | None = None,
        token: Token | None = None,
        typed: bool = False,
    ) -> list[Stop]:
        """Lift the stop with this id, or else those that were made with exactly these words."""
        wanted = self._selection(run_id, tool, context)
        found = [
            each
            for each in self.list()
            if each.id == stop_id
            or (stop_id is None and wanted == {name: getattr(each, name) for name in wanted})
        ]
        if not found:
            raise SandboxError("No such stop is in force. See `sandbox stop --list`.")
        for each in found:
            body = {"id": each.id, **people.person(by, token, typed)}
            stops.remove(self._store, Entry("lift", "", body, each.id))
        return found

    def on(self, run_id: str, tool: str) -> Iterator[Stop]:
        """Those that concern this run and tool, if the run's context matches too."""
        return map(self._read, stops.in_force(self._store.read, run_id, tool))

    def list(self) -> list[Stop]:
        rows = stops.in_force(self._store.read)
        self._known = known = {row: self._known.get(row) or self._read(row) for row in rows}
        found = sorted(known.values(), key=lambda stop: stop.created)
        return [each for each in found if runs.pairs(self._context) <= runs.pairs(each.context)]

    def _selection(self, run_id: str, tool: str, context: Mapping[str, Json] | str) -> JsonObject:
        # A value that is missing by mistake must not come to mean "everything".
        names_fit = all(isinstance(n, str) and n and n == one_line(n) for n in (run_id, tool))
        if not (names_fit and (context == ANY or (isinstance(context, Mapping) and context))):
            raise SandboxError("A run, tool or context to stop must not be empty. Leave it out.")
        entries = dict(context) if isinstance(context, Mapping) else {}
        if not runs.pairs(self._context) <= runs.pairs(self._context | entries):
            raise SandboxError("That context is outside the one that you may act on.")
        return {"run_id": run_id, "tool": tool, "context": self._context | entries}

    def _read(self, row: StopRow) -> Stop:
        """The row says what is stopped, so damage to the record lifts nothing."""
        by, reason, created = "an altered record", "", as_datetime(0)
        for record in calls.history(self._store.read, row.id)[:1]:
            if self._store.is_intact(record):
                by, reason, created = record.body["approver"], record.body["reason"], record.when
        return Stop(row.id, row.run_id, row.tool, json.loads(row.context), by, reason, created)
