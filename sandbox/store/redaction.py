"""Keeps secrets and sensitive arguments out of what is stored."""

import json
from collections.abc import Callable, Iterator, Sequence

from sandbox.calls import Json, JsonObject

REDACTED = "[redacted]"
_SHORTEST = 3  # characters: anything shorter turns up in all text by chance


def map_text(value: Json, change: Callable[[str], str]) -> Json:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    return value


class Redaction:
    """Hides some of a call's arguments, also where a result or a message repeats them."""

    def __init__(self, names: Sequence[str], *calls: JsonObject) -> None:
        self._names = names
        found = {
            spelling
            for arguments in calls
            for name in names
            for text in _texts(arguments.get(name))
            if len(text) >= _SHORTEST
            for spelling in _spellings(text)
        }
        self._values = sorted(found, key=len, reverse=True)

    def arguments(self, arguments: JsonObject) -> JsonObject:
        """The other arguments stay exactly as they were judged."""
        if not self._names:
            return arguments
        return {name: REDACTED if name in self._names else v for name, v in arguments.items()}

    def text(self, text: str) -> str:
        for value in self._values:
            text = text.replace(value, REDACTED)
        return text

    def value(self, value: Json) -> Json:
        if not self._values:
            return value
        if isinstance(value, dict):
            return {self.text(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.value(item) for item in value]
        if isinstance(value, str):
            return self.text(value)
        return REDACTED if str(value) in self._values else value


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _spellings(text: str) -> set[str]:
    quoted = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
    return {text, *(spelling[1:-1] for spelling in quoted)}
