"""What a run has read, rebuilt from its events."""

import threading
from collections.abc import Callable, Iterable, Mapping

from sandbox.calls import Event, Json, Status

_DID_NOT_RUN = (Status.INVALID, Status.DENIED, Status.PENDING, Status.REJECTED)


class Memory:
    def __init__(
        self, context: Mapping[str, Json], read_events: Callable[[int], Iterable[Event]]
    ) -> None:
        self.lock = threading.Lock()
        self.first_untrusted: str | None = None
        self._read_events = read_events
        self._position = 0

    def catch_up(self) -> None:
        for event in self._read_events(self._position):
            label = event.labels.get("returns" if event.status is Status.OK else "otherwise")
            ran = event.kind != "user" and event.status not in _DID_NOT_RUN
            if ran and label not in ("trusted", "neutral") and not self.first_untrusted:
                self.first_untrusted = event.call.tool if event.call else "outside text"
            self._position = event.position
