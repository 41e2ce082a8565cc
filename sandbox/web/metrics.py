"""`/metrics`, in Prometheus's text format. It counts the whole store, whichever replica answers."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import inf

from fastapi import APIRouter, Request, Response

from sandbox.audit import AuditLog
from sandbox.store import Store
from sandbox.store.records import canonical
from sandbox.store.tokens import Role
from sandbox.web.access import ApproverAccess, is_broken, require
from sandbox.web.problems import Problem

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, inf)  # seconds

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})

Sample = tuple[str, Mapping[str, str], float]  # a suffix to the family's name, labels and a value


@dataclass
class EndedCalls:
    """Counts the calls that end, by following the log."""

    cursor: int
    statuses: Counter[tuple[str, str]] = field(default_factory=Counter)
    buckets: Counter[tuple[str, float]] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def catch_up(self, log: AuditLog) -> None:
        # The cursor moves first: if reading fails midway, no call is counted twice.
        calls, self.cursor = log.ended(self.cursor)
        for call in calls:
            tool = call.tool if call.definition else ""  # a model can make up any number of names
            self.statuses[tool, call.status] += 1
            if call.seconds is not None:
                self.seconds[tool] += call.seconds
                self.buckets.update((tool, bound) for bound in BUCKETS if call.seconds <= bound)

    def counts(self) -> Iterator[Sample]:
        for (tool, status), count in sorted(self.statuses.items()):
            yield "", {"tool": tool, "status": status}, count

    def durations(self) -> Iterator[Sample]:
        for tool, seconds in sorted(self.seconds.items()):
            for bound in BUCKETS:
                labels = {"tool": tool, "le": "+Inf" if bound == inf else str(bound)}
                yield "_bucket", labels, self.buckets[tool, bound]
            yield "_sum", {"tool": tool}, seconds
            yield "_count", {"tool": tool}, self.buckets[tool, inf]


def routes(store: Store) -> APIRouter:
    router, lock, start = APIRouter(), threading.Lock(), AuditLog(store).cursor()
    by_context: dict[str, EndedCalls] = defaultdict(lambda: EndedCalls(start))

    @router.get("/metrics", include_in_schema=False)
    def metrics(request: Request) -> Response:
        access = ApproverAccess(request, require(request, Role.MONITOR, Role.APPROVER))
        if not lock.acquire(timeout=5):
            raise Problem(503, "An earlier request is still counting the calls.")
        try:
            ended = by_context[canonical(access.token.context)]
            ended.catch_up(access.log)
            return Response("".join(_lines(access, ended)), media_type=MEDIA_TYPE)
        finally:
            lock.release()

    return router


def _lines(access: ApproverAccess, ended: EndedCalls) -> Iterator[str]:
    yield from _family("calls_total", "counter", "Calls that have ended.", ended.counts())
    yield from _family("call_seconds", "histogram", "Time in the tool.", ended.durations())
    ages = [datetime.now(UTC) - each.created for each in access.approvals.list(limit=1)]
    state = access.log.verification()
    checked = datetime.fromisoformat(state.last.checked).timestamp() if state.last else 0
    for name, meaning, value in (
        ("waiting_requests", "Requests that wait for an answer.", access.approvals.count()),
        ("oldest_request_seconds", "The longest wait.", ages[0].total_seconds() if ages else 0),
        ("log_broken", "1 if the log has been found not to verify.", int(is_broken(state))),
        ("log_checked_timestamp_seconds", "When all of it was last checked, or 0.", checked),
    ):
        yield from _family(name, "gauge", meaning, [("", {}, value)])


def _family(name: str, kind: str, meaning: str, samples: Iterable[Sample]) -> Iterator[str]:
    yield f"# HELP sandbox_{name} {meaning}\n# TYPE sandbox_{name} {kind}\n"
    for suffix, labels, value in samples:
        pairs = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in labels.items())
        yield f"sandbox_{name}{suffix}{'{' + pairs + '}' if pairs else ''} {value}\n"
