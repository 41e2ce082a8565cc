"""What a run has read and who wrote it. Built from the run's events, so it survives a resume."""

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
        self.first_untrusted: str | None = None
        self.first_private: str | None = None
        self._trusts_results = trusts_results
        self._context = context
        self._read_events = read_events
        self._position = 0
        self._calls = 0
        self._authored = AuthoredText()
        self._untrusted: deque[tuple[str, str]] = deque()
        self._untrusted_size = 0

    @cached_property
    def _user(self) -> "ValueIndex":
        return _new_index()

    @cached_property
    def _results(self) -> "ValueIndex":
        return _new_index()

    def catch_up(self) -> None:
        for value in leaves(dict(self._context)):
            self._user.add_field(value, Source(0))
        self._context = {}
        for event in self._read_events(self._position):
            if event.kind == "user":
                self._user.add_field(event.text.strip(), Source(event.position))
                self._user.add_prose(event.text, Source(event.position))
            elif event.call is None:
                self._add_untrusted("text that the application added", event.text)
            else:
                self._calls += 1
                if event.status not in _DID_NOT_RUN:
                    self._add_call(event, event.call)
            self._position = event.position

    def user_vouches(self, value: str) -> bool:
        return any(self._user.sources(value))

    def result_vouches(self, value: str) -> bool:
        sources = self._results.sources(value)
        return any(not self._authored.could_have_made(value, source) for source in sources)

    def seen_in(self, value: str) -> list[str]:
        """The untrusted sources that hold `value`."""
        if len(value) < 5:  # it would turn up by chance
            return []
        return [source for source, text in self._untrusted if value in text]

    def _add_call(self, event: Event, call: Call) -> None:
        labels = event.labels
        returns = labels.get("returns") if event.status is Status.OK else None
        if self._trusts_results:
            self._index_result(event, call, returns)
        if labels.get("private"):
            self.first_private = self.first_private or self._describe(call)
        trust = returns if isinstance(returns, str) else labels.get("otherwise", "untrusted")
        if trust == "untrusted":
            self._add_untrusted(self._describe(call), event.text)

    def _index_result(self, event: Event, call: Call, returns: Json) -> None:
        if self.first_untrusted and event.labels.get("redacted"):
            # The log lacks what the model wrote here, so any later result could be its echo.
            self._trusts_results = False
            return
        source = self._authored.add_call(event.position, call.arguments, self._anything_vouches)
        with suppress(RecursionError):  # what is nested that deeply vouches for nothing
            if returns == "trusted":
                self._add_trusted(event, source)
            elif isinstance(returns, list):
                for value in leaves(split(structured(event.value), returns)[0]):
                    self._results.add_field(value, source)

    def _add_trusted(self, event: Event, source: Source) -> None:
        result = structured(event.value)
        if isinstance(result, str) and result != event.text:  # the text goes on to say it was cut
            result += CUT
        for value in leaves(result):
            self._results.add_field(value, source)
            for piece in between_cuts(value):
                self._results.add_prose(piece, source)

    def _anything_vouches(self, value: str) -> bool:
        return self.user_vouches(value) or self.result_vouches(value)

    def _add_untrusted(self, source: str, text: str) -> None:
        self.first_untrusted = self.first_untrusted or source
        self._untrusted.append((source, text))
        self._untrusted_size += len(source) + len(text)
        while self._untrusted_size > KEPT_TEXT and len(self._untrusted) > 1:
            self._untrusted_size -= sum(map(len, self._untrusted.popleft()))

    def _describe(self, call: Call) -> str:
        for name in _SUBJECTS:
            subject = call.arguments.get(name)
            # The model chose it, so it must not be able to pass for a sentence of ours.
            if isinstance(subject, str) and len(subject) <= 200:
                shown = subject if re.fullmatch(r"[\w./:-]{2,}", subject) else repr(subject)
                return f"{shown}, read in call {self._calls}"
        return f"the result of {call.tool}, read in call {self._calls}"


def _new_index() -> "ValueIndex":
    from sandbox.policy.provenance.index import (
        ValueIndex,  # slow to import, and many runs never need it
    )

    return ValueIndex()
