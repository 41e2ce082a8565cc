"""Decides the calls in a log again, each with what its run had read by then."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from sandbox.errors import InvalidArguments
from sandbox.models import Call, Event, JsonObject, Status
from sandbox.policy import Judge, Memory
from sandbox.policy.simulation import Validate
from sandbox.redaction import REDACTED
from sandbox.store import runs
from sandbox.store.database import Sql
from sandbox.store.records import Record


@dataclass(frozen=True, slots=True)
class ChangedVerdict:
    run: str
    call: str
    tool: str
    arguments: JsonObject
    was: str
    now: str
    why: tuple[str, ...]

    def shown_arguments(self) -> str:
        text = json.dumps(self.arguments, ensure_ascii=False)
        return text if len(text) <= 300 else text[:300] + "..."


class Replay:
    def __init__(self, judge: Judge, validate: Validate, sql: Sql) -> None:
        self.compared = self.changed = self.skipped = self.other_runs = 0
        self._judge = judge
        self._validate = validate
        self._sql = sql

    def changes(self, run_id: str | None, *, every_run: bool) -> Iterator[ChangedVerdict]:
        for opening in self.openings(run_id, every_run):
            for record, was, memory in self.decisions(opening):
                arguments = record.details.arguments
                if arguments is None or REDACTED in json.dumps(arguments):
                    self.skipped += 1
                    continue
                self.compared += 1
                now, why = self._decide(record, opening.details.context, memory)
                if now != was:
                    self.changed += 1
                    yield ChangedVerdict(
                        record.run_id, record.call_id, record.tool, arguments, was, now, why
                    )

    def openings(self, run_id: str | None, every_run: bool) -> Iterator[Record]:
        """The default store is shared by all of a user's projects."""
        if run_id:
            yield runs.opening(self._sql, run_id)
            return
        folder = self._judge.policy.path.parent.resolve()
        for opening in runs.openings(self._sql):
            if every_run or Path(opening.details.policy_path).parent.resolve() == folder:
                yield opening
            else:
                self.other_runs += 1

    def decisions(self, opening: Record) -> Iterator[tuple[Record, str, Memory]]:
        """Each call's first decision, its verdict, and what the run had read by then."""
        context = opening.details.context
        events = map(self._relabelled, runs.events(self._sql, opening.run_id))
        upcoming = next(events, None)
        due: deque[Event] = deque()
        memory = self._judge.memory(context, lambda _: [due.popleft() for _ in range(len(due))])
        decided: set[str] = set()  # an approved call is decided a second time
        for record in runs.records(self._sql, opening.run_id):
            while upcoming is not None and upcoming.position < record.seq:
                due.append(upcoming)
                memory.catch_up()
                upcoming = next(events, None)
            was = _verdict(record)
            if was is None or record.call_id in decided:
                continue
            decided.add(record.call_id)
            yield record, was, memory

    def _decide(
        self, record: Record, context: JsonObject, memory: Memory
    ) -> tuple[str, tuple[str, ...]]:
        arguments = record.details.arguments or {}
        try:
            if record.tool in self._judge.facts:
                arguments = self._validate(record.tool, arguments)
        except InvalidArguments as error:
            return "invalid", (str(error),)
        call = Call(record.call_id, record.run_id, record.tool, arguments)
        decision = self._judge.decide(call, context, memory)
        return str(decision.verdict), decision.why

    def _relabelled(self, event: Event) -> Event:
        """A result as the new policy would have believed it."""
        if event.call is None or event.call.tool not in self._judge.traits:
            return event
        labels = self._judge.traits[event.call.tool].labels
        return replace(event, labels=labels | {"redacted": event.labels.get("redacted")})


def _verdict(record: Record) -> str | None:
    """None for a record that is no decision of the policy's, such as a held call."""
    if record.kind != "decision":
        return None
    if record.status == Status.INVALID:
        return "invalid"
    is_unlisted = record.status == Status.DENIED and record.details.definition is None
    return "deny" if is_unlisted else record.details.verdict
