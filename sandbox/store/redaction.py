"""Keeps secrets and sensitive arguments out of what is stored."""

import json
from collections.abc import Callable, Iterator, Sequence

from sandbox.models import Json, JsonObject

REDACTED = "[redacted]"
_SHORTEST = 3  # characters: anything shorter turns up in all text by chance
_MOST = 200  # spellings to look for; past that, text is redacted whole
_GAP = "\ud800"  # no argument holds it, so a gap is never redacted again


def map_text(value: Json, change: Callable[[str], str]) -> Json:
    """A number whose digits change becomes text."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_text(key, change): map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(item, change) for item in value]
    if type(value) in (int, float) and (changed := change(str(value))) != str(value):
        return changed
    return value


class Redaction:
    """Hides some of a call's arguments, also where a result or a message repeats them."""

    def __init__(self, names: Sequence[str], arguments: JsonObject) -> None:
        self._names = names
        texts = (text for name in names for text in _texts(arguments.get(name)))
        found = {each for text in texts if len(text) >= _SHORTEST for each in _spellings(text)}
        self._spellings = sorted(found, key=len, reverse=True)

    def arguments(self, arguments: JsonObject) -> JsonObject:
        """The others stay whole. Else a model could hide one, by repeating it as sensitive."""
        if not self._names:
            return arguments
        return {name: REDACTED if name in self._names else v for name, v in arguments.items()}

    def text(self, text: str) -> str:
        if not (self._spellings and text):
            return text
        if len(self._spellings) > _MOST:
            return REDACTED
        for spelling in self._spellings:
            text = text.replace(spelling, _GAP)
        return text.replace(_GAP, REDACTED)

    def value(self, value: Json) -> Json:
        return map_text(value, self.text) if self._spellings else value


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _spellings(text: str) -> set[str]:
    quoted = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
    return {text, text.casefold(), *(spelling[1:-1] for spelling in quoted)}
