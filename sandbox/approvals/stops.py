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
from sandbox.store.stops import ANY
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
        self._known: dict[str, Stop] = {}  # a stop never changes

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
        stops.add(self._store, Entry("stop", "", body, stop_id))
        return self._read(stop_id)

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
        return map(self._read, stops.ids(self._store.read, run_id, tool))

    def list(self) -> list[Stop]:
        ids = stops.ids(self._store.read)
        self._known = known = {each: self._known.get(each) or self._read(each) for each in ids}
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

    def _read(self, stop_id: str) -> Stop:
        record = calls.history(self._store.read, stop_id)[0]
        names = ("run_id", "tool", "context", "approver", "reason")
        run_id, tool, context, by, reason = (record.body[name] for name in names)
        return Stop(stop_id, run_id, tool, context, by, reason, record.when)
