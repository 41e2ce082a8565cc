"""Keeps the order of a batch whose calls a framework starts one by one, all at once."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field

# A framework may withhold a call, so one that has not started by now is not waited for.
GRACE = 2.0


@dataclass
class Turn:
    effects: bool = False
    pending: bool = False
    started: Future[None] = field(default_factory=Future)
    ended: Future[None] = field(default_factory=Future)
    after: list["Turn"] = field(default_factory=list)

    def waits(self) -> Iterator[tuple[Future[None], float | None]]:
        """What to wait for, and for how long, before this call may go."""
        deadline = time.monotonic() + GRACE
        for other in self.after:
            if not other.started.done():
                yield other.started, max(0, deadline - time.monotonic())
            if other.started.done() and not other.ended.done():
                yield other.ended, None

    @property
    def held(self) -> bool:
        return self.effects and any(other.pending for other in self.after)


class Batch:
    """A call with effects waits for all before it, and holds all after it."""

    def __init__(self) -> None:
        self._turns: defaultdict[int, Turn] = defaultdict(Turn)
        self._lock = threading.Lock()

    @contextmanager
    def turn(
        self, effects: bool, position: int | None, earlier: Mapping[int, bool]
    ) -> Iterator[Turn]:
        """`earlier` says which of the calls before this one have effects.

        With no `position`, the order is that of arrival.
        """
        with self._lock:
            if position is None:
                position = len(self._turns)
                earlier = {place: turn.effects for place, turn in self._turns.items()}
            if self._turns[position].started.done():  # the framework tries the call again
                del self._turns[position]
            turn = self._turns[position]
            turn.effects = effects
            turn.after = [self._turns[place] for place, its in earlier.items() if its or effects]
            turn.started.set_result(None)
        try:
            yield turn
        finally:
            turn.ended.set_result(None)
