"""Sums over any number of calls, in fixed memory."""

import math
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime

from sandbox.audit.views import CallView
from sandbox.models import JsonObject

_STEP = 1.02  # durations are counted in classes 2% apart


@dataclass
class Tally:
    calls: int = 0
    statuses: Counter[str] = field(default_factory=Counter)
    verdicts: Counter[str] = field(default_factory=Counter)
    _durations: Counter[int] = field(default_factory=Counter)

    def add(self, call: CallView) -> None:
        self.calls += 1
        self.statuses[call.status] += 1
        if call.verdict:
            self.verdicts[call.verdict] += 1
        if call.seconds is not None:
            self._durations[round(math.log(max(call.seconds, 1e-6), _STEP))] += 1

    def seconds(self, quantile: float) -> float | None:
        """How long the tools ran, to within 1%. None if none ran."""
        rank = quantile * self._durations.total()
        for duration, count in sorted(self._durations.items()):
            rank -= count
            if rank <= 0:
                return float(f"{_STEP**duration:.3g}")
        return None

    def as_json(self) -> JsonObject:
        return {
            "calls": self.calls,
            "statuses": dict(self.statuses),
            "verdicts": dict(self.verdicts),
            "median_seconds": self.seconds(0.5),
            "p95_seconds": self.seconds(0.95),
        }


@dataclass
class Stats:
    total: Tally = field(default_factory=Tally)
    tools: dict[str, Tally] = field(default_factory=dict)
    first: datetime | None = None
    last: datetime | None = None

    def add(self, call: CallView) -> None:
        # A model can make up any number of names.
        name = call.tool if call.definition else "(no such tool)"
        self.total.add(call)
        if name not in self.tools:
            self.tools[name] = Tally()
        self.tools[name].add(call)
        self.first = min(self.first or call.updated, call.updated)
        self.last = max(self.last or call.updated, call.updated)

    def as_json(self) -> JsonObject:
        return {
            **self.total.as_json(),
            "first": self.first and self.first.isoformat(),
            "last": self.last and self.last.isoformat(),
            "tools": {name: tally.as_json() for name, tally in sorted(self.tools.items())},
        }
