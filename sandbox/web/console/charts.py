"""Calls over time, as numbers for the charts."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from sandbox.audit import CallView, Stats
from sandbox.audit.stats import Tally

FEWEST_COLUMNS, MOST_COLUMNS = 12, 48
DECISIONS = ("allow", "ask", "deny", "invalid")

_OUTCOMES = {
    "ok": "ok",
    "timeout": "timeout",
    "rejected": "rejected",
    **dict.fromkeys(("error", "limit", "unknown"), "failed"),
}
_STEPS = {
    1: "second",
    5: "5 seconds",
    15: "15 seconds",
    60: "minute",
    300: "5 minutes",
    900: "15 minutes",
    3_600: "hour",
    21_600: "6 hours",
    86_400: "day",
    604_800: "week",
    2_592_000: "30 days",
    31_536_000: "365 days",
}


@dataclass(frozen=True, slots=True)
class Column:
    start: datetime
    tally: Tally

    @property
    def decisions(self) -> dict[str, int]:
        """A call with no verdict never reached the policy."""
        counts = {name: self.tally.verdicts[name] for name in DECISIONS}
        return {**counts, "invalid": self.tally.calls - self.tally.verdicts.total()}


@dataclass(frozen=True, slots=True)
class Chart:
    stats: Stats
    columns: list[Column]
    step: str
    most_calls: float  # the tops of the two plots
    most_seconds: float


def chart(calls: Iterable[CallView]) -> Chart | None:
    stats, slim = Stats(), []
    for call in calls:
        call = replace(call, verdict=_decision(call), status=_outcome(call))
        stats.add(call)
        # Arguments and results can be large, and are not drawn.
        bare = CallView("", "", "", call.status, call.started, call.updated, call.seq, ())
        slim.append(replace(bare, verdict=call.verdict, seconds=call.seconds))
    if stats.first is None or stats.last is None:
        return None
    first, last = int(stats.first.timestamp()), int(stats.last.timestamp())
    step = next((s for s in _STEPS if last // s - first // s < MOST_COLUMNS), max(_STEPS))
    tallies: dict[int, Tally] = defaultdict(Tally)
    for call in slim:
        tallies[int(call.updated.timestamp()) // step].add(call)
    end = last // step + 1
    places = range(min(first // step, end - FEWEST_COLUMNS), end)
    columns = [Column(datetime.fromtimestamp(p * step, UTC), tallies[p]) for p in places]
    most_calls = max(column.tally.calls for column in columns)
    most_seconds = max(column.tally.seconds(0.95) or 0.001 for column in columns)
    return Chart(stats, columns, _STEPS[step], _round_up(most_calls), _round_up(most_seconds))


def _decision(call: CallView) -> str | None:
    """What happened, which the policy's verdict alone does not say."""
    if call.asked:
        return "ask"
    if call.status == "denied":  # also by a budget, or as a tool that is not listed
        return "deny"
    return call.verdict and "allow"  # also through an allowance


def _outcome(call: CallView) -> str:
    return "expired" if call.expired else _OUTCOMES.get(call.status, "other")


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    unit: float = 10 ** math.floor(math.log10(value))
    return next(unit * factor for factor in (2, 4, 6, 8, 10) if unit * factor >= value)
