"""What a run has read and who wrote it. Built from the run's events, so it survives a resume."""

import math
import re
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from sandbox.models import Call, Event, Json, Status
from sandbox.output import CUT
from sandbox.policy.provenance.authored import AuthoredText
from sandbox.policy.provenance.values import Source, between_cuts, leaves, split, structured

if TYPE_CHECKING:
    from sandbox.policy.provenance.index import ValueIndex
    from sandbox.policy.provenance.mentions import Mentions

KEPT_TEXT = 2_000_000  # characters of untrusted text, kept only to say where a value was seen

_DID_NOT_RUN = (Status.INVALID, Status.DENIED, Status.PENDING, Status.REJECTED)
_SUBJECTS = ("path", "file_path", "file", "filename", "url")


class Memory:
    """Hold `lock`, call `catch_up`, and then ask."""

    def __init__(
        self,
        trusts_results: bool,
        context: Mapping[str, Json],
        read_events: Callable[[int], Iterable[Event]],
    ) -> None:
        self.lock = threading.Lock()
        self.untrusted: list[str] = []  # every source, described for a person
        self.private: list[str] = []
        self._trusts_results = trusts_results
        self._context = context
        self._read_events = read_events
        self._position = 0
        self._calls = 0
        self._authored = AuthoredText(self._vouched_before)
        self._texts: deque[tuple[str, str]] = deque()
        self._texts_size = 0

    @cached_property
    def _user(self) -> ValueIndex:
        return _new_index()

    @cached_property
    def _results(self) -> ValueIndex:
        return _new_index()

    @cached_property
    def mentions(self) -> Mentions:
        from sandbox.policy.provenance.mentions import Mentions  # slow to import, and often unused

        return Mentions()

    def catch_up(self) -> None:
        if self._context:
            self._user.add_fields(leaves(dict(self._context)), Source(0))
            self._context = {}
        for event in self._read_events(self._position):
            if event.kind == "user":
                self._user.add_fields([event.text.strip()], Source(event.position))
                self._user.add_prose([event.text], Source(event.position))
                self.mentions.add(event.text)
            elif event.call is None:
                self._add_untrusted("text that the application added", event.text)
            else:
                self._calls += 1
                if event.status not in _DID_NOT_RUN:
                    self._add_call(event, event.call)
            self._position = event.position

    def user_vouches(self, value: str) -> bool:
        return any(self._user.sources(value))

    def result_vouches(self, value: str, before: float = math.inf) -> bool:
        sources = (source for source in self._results.sources(value) if source.position < before)
        return any(not self._authored.could_have_made(value, source) for source in sources)

    def seen_in(self, value: str) -> list[str]:
        """The untrusted sources that hold `value`."""
        if len(value) < 5:  # it would turn up by chance
            return []
        return [source for source, text in self._texts if value in text]

    def _add_call(self, event: Event, call: Call) -> None:
        labels = event.labels
        returns = labels.get("returns") if event.status is Status.OK else None
        if self._trusts_results:
            self._index_result(event, call, returns)
        if labels.get("private"):
            self.private.append(self._describe(call))
        trust = returns if isinstance(returns, str) else labels.get("otherwise", "untrusted")
        if trust == "untrusted":
            self._add_untrusted(self._describe(call), event.text)

    def _index_result(self, event: Event, call: Call, returns: Json) -> None:
        if self.untrusted and event.labels.get("redacted"):
            # The log lacks what the model wrote here, so any later result could be its echo.
            self._trusts_results = False
            return
        source = self._authored.add_call(event.position, call.arguments)
        with suppress(RecursionError):  # what is nested that deeply vouches for nothing
            if returns == "trusted":
                self._add_trusted(event, source)
            elif isinstance(returns, list):
                self._results.add_fields(leaves(split(structured(event.value), returns)[0]), source)

    def _add_trusted(self, event: Event, source: Source) -> None:
        result = structured(event.value)
        if isinstance(result, str) and result != event.text:  # the text goes on to say it was cut
            result += CUT
        values = list(leaves(result))
        self._results.add_fields(values, source)
        self._results.add_prose(between_cuts("\0".join(values)), source)

    def _vouched_before(self, value: str, position: int) -> bool:
        by_user = any(source.position < position for source in self._user.sources(value))
        return by_user or self.result_vouches(value, position)

    def _add_untrusted(self, source: str, text: str) -> None:
        self.untrusted.append(source)
        self._texts.append((source, text))
        self._texts_size += len(source) + len(text)
        while self._texts_size > KEPT_TEXT and len(self._texts) > 1:
            self._texts_size -= sum(map(len, self._texts.popleft()))

    def _describe(self, call: Call) -> str:
        for name in _SUBJECTS:
            subject = call.arguments.get(name)
            # The model chose it, so it must not be able to pass for a sentence of ours.
            if isinstance(subject, str) and len(subject) <= 200:
                shown = subject if re.fullmatch(r"[\w./:-]{2,}", subject) else repr(subject)
                return f"{shown}, read in call {self._calls}"
        return f"the result of {call.tool}, read in call {self._calls}"


def _new_index() -> ValueIndex:
    from sandbox.policy.provenance.index import ValueIndex  # slow to import, and often unused

    return ValueIndex()
