"""The order of a reply's calls, whether they come as one batch or one by one from a framework.

Calls that only read run side by side. Any other runs alone: it waits for all before it, and all
after it wait for it. It is held if one before it is pending.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait

from sandbox.models import Result, Status

# A framework may withhold a call, so one that has not started by now is not waited for.
GRACE = 2.0
MOST_TOGETHER = 25  # calls of one reply that are asked about at once


class Turn:
    def __init__(self) -> None:
        self.alone = False
        self.pending: list[str] = []  # this call and those that it waits behind, if it is pending
        self.after: list[Turn] = []
        self.started: Future[None] = Future()
        self.ended: Future[None] = Future()

    def waits(self) -> Iterator[tuple[Future[None], float | None]]:
        """What to wait for, and for how long, before this call may go."""
        deadline = time.monotonic() + GRACE
        for other in self.after:
            if not other.started.done():
                yield other.started, max(0, deadline - time.monotonic())
            if other.started.done() and not other.ended.done():
                yield other.ended, None

    def wait(self) -> None:
        for future, timeout in self.waits():
            wait([future], timeout)

    @property
    def held(self) -> bool:
        return self.alone and any(other.pending for other in self.after)

    @property
    def behind(self) -> list[str]:
        """The ids of the pending calls that it waits behind."""
        return list(dict.fromkeys(each for other in self.after for each in other.pending))

    def end(self, result: Result | None) -> None:
        if self.held or (result is not None and result.status is Status.PENDING):
            self.pending = [*self.behind, *([result.id] if result else [])][:MOST_TOGETHER]
        self.ended.set_result(None)


class Order:
    def __init__(self) -> None:
        self._by_position: defaultdict[int, Turn] = defaultdict(Turn)
        self._recent: list[Turn] = []  # the last call that runs alone, and all that came since
        self._lock = threading.Lock()

    def turn(
        self, alone: bool, position: int | None = None, earlier: Mapping[int, bool] | None = None
    ) -> Turn:
        """With a `position`, `earlier` says which of the calls before it run alone.

        Without one, the order is that of arrival.
        """
        with self._lock:
            if position is None:
                turn = Turn()
                turn.after = self._recent if alone else [t for t in self._recent[:1] if t.alone]
                if alone:
                    self._recent = []
                self._recent.append(turn)
            else:
                if self._by_position[position].started.done():  # the framework tries it again
                    del self._by_position[position]
                turn = self._by_position[position]
                places = (place for place, its in (earlier or {}).items() if its or alone)
                turn.after = [self._by_position[place] for place in places]
            turn.alone = alone
            turn.started.set_result(None)
        return turn
