"""Keeps secrets and sensitive values out of text, in the spellings that honest code gives them.

Hostile code can always find another spelling.
"""

import base64
import html
import json
import os
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from urllib.parse import quote, quote_plus, unquote

from sandbox.models import Json, JsonObject

REDACTED = "[redacted]"
RESULT = "result"  # in `sensitive`, a path that starts so is in the result
_PASSWORD_IN_URL = re.compile(r"://[^/@\s:]*:([^/@\s]+)@")

_FRAGMENT = 12  # characters of a value that are too many to be there by chance
_BESIDE_A_CUT = 4  # and that many next to an ellipsis
_PROBE = _FRAGMENT // 2  # so that each fragment holds a whole probe
_ENDS = 600  # a longer value is probed only at its ends, which is what shortening keeps
_ELLIPSES = ("...", "…")
# A URL, a key file or a connection string is mostly common words. Only its keys are telling.
_STRUCTURED = re.compile(r"://|\n|^\{|;\w+=")
_KEYS = re.compile(
    r"^[\w+/=]{16,}(?=\r?$)|\b(?=[a-zA-Z]*\d)[a-zA-Z\d]{16,}", re.ASCII | re.MULTILINE
)

_SHORTEST = 3  # characters: anything shorter turns up in all text by chance
_MOST_SENSITIVE = 100  # values to look for; past that, text is redacted whole

_SURELY = re.compile(r"(API|ACCESS|PRIVATE)_?KEY|SECRET|PASSW(OR)?D|(^|_)PASS$", re.IGNORECASE)
# SORT_KEY and EOS_TOKEN are no secrets, so with these names the value must look like one too.
_PERHAPS = re.compile(r"(^|_)(KEY|TOKEN)$", re.IGNORECASE)
_RANDOM = re.compile(r"(?=.*\d|.{20})[\w./+=:~-]+", re.ASCII)
_SHORTEST_UNDECLARED = 8  # a shorter value would turn up in a pickle by chance


def looks_secret(name: str, value: str) -> bool:
    """Recognises a secret that nobody declared, by its variable's name and its shape."""
    if len(value) < _SHORTEST_UNDECLARED or os.path.exists(value):
        return False
    if _SURELY.search(name) or _PASSWORD_IN_URL.search(value[:2000]):
        return True
    return bool(_PERHAPS.search(name) and _RANDOM.fullmatch(value))


def masked(text: str, masks: Mapping[str, str]) -> str:
    """With each value that `masks` names replaced by its placeholder."""
    for value, stand_in in masks.items():
        text = text.replace(value, stand_in)
    return text


def spellings(value: str) -> set[str]:
    """The value as it is, stripped, escaped and encoded. Of a URL, also its password."""
    texts = {value, value.strip() if len(value.strip()) >= _BESIDE_A_CUT else value}
    if (password := _PASSWORD_IN_URL.search(value[:2000])) and len(password[1]) >= _FRAGMENT:
        texts |= {password[1], unquote(password[1])}
    found = set(texts)
    for text in texts:
        data = text.encode(errors="replace")
        quoted = (
            json.dumps(text),
            json.dumps(text).replace("/", "\\/"),  # as PHP writes it
            json.dumps(text, ensure_ascii=False),
            repr(text),
            repr(data)[1:],
        )
        found |= {each[1:-1] for each in quoted}
        found |= {
            quote(data),
            quote(data, safe=""),
            quote_plus(data),
            html.escape(text),
            data.hex(),
        }
        # Base64 spells it in three ways, by what comes before. The ragged ends are left out.
        for start in range(3) if len(data) >= 8 else ():
            whole = data[start : start + (len(data) - start) // 3 * 3]
            for encode in (base64.b64encode, base64.urlsafe_b64encode):
                found |= {encode(whole).decode(), encode(data).decode()}
    return found


class Scrubber:
    """Replaces each value, its spellings and its fragments with the value's label."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self.spellings = {each: label for v, label in labels.items() for each in spellings(v)}
        self._probes: list[tuple[str, int, str, int, str]] = []
        for given, label in labels.items():
            value = given.strip()
            is_structured = _STRUCTURED.search(value)
            self._add_probes(value, len(value) + 1 if is_structured else _FRAGMENT, label)
            for key in _KEYS.findall(value[: 10 * _ENDS]) if is_structured else ():
                self._add_probes(key, _FRAGMENT, label)

    def text(self, text: str) -> str:
        if len(text) < _SHORTEST or not self.spellings:
            return text
        pieces, done = [], 0
        for start, end, label in sorted(self._spans(text), key=lambda span: (span[0], -span[1])):
            if start >= done:
                pieces += [text[done:start], label]
            done = max(done, end)
        return "".join([*pieces, text[done:]]) if pieces else text

    def without_halves(self, before: str, after: str) -> tuple[str, str]:
        """The two sides of a cut, less any part of a value that touches it."""
        lost_before = lost_after = 0
        for spelling in self.spellings:
            for length in range(1, len(spelling)):
                if before.endswith(spelling[:length]):
                    lost_before = max(lost_before, length)
                if after.startswith(spelling[-length:]):
                    lost_after = max(lost_after, length)
        return before[: len(before) - lost_before], after[lost_after:]

    def _add_probes(self, value: str, least: int, label: str) -> None:
        """A probe is a short piece of the value, from which a fragment is grown both ways."""
        size = len(value)
        if size < 2 * _BESIDE_A_CUT:
            return
        head = len(value[:20].partition("://")[0]) + 3 if "://" in value[:20] else 0
        places = {value[at : at + _BESIDE_A_CUT]: at for at in (head, size - _BESIDE_A_CUT)}
        for at in range(0, size - _PROBE + 1, _PROBE) if least <= size else ():
            if at < _ENDS or at > size - _ENDS:
                places.setdefault(value[at : at + _PROBE], at)
        self._probes += [(probe, at, value, least, label) for probe, at in places.items() if probe]

    def _spans(self, text: str) -> Iterator[tuple[int, int, str]]:
        covered = bytearray(len(text) + 1)  # or each probe would grow the same fragment again
        for spelling, label in self.spellings.items():
            end = 0
            while (start := text.find(spelling, end)) >= 0:
                yield start, (end := start + len(spelling)), label
                covered[start:end] = b"\1" * (end - start)
        for probe, at, value, least, label in self._probes:
            end = 0
            while (found := text.find(probe, end)) >= 0:
                if covered[found]:
                    end = covered.find(0, found)
                    continue
                before, after = (
                    _shared(text, found, value, at, -1),
                    _shared(text, found, value, at, 1),
                )
                start, end = found - before, found + after
                if (
                    before == at
                    and text[end : end + 1].isalnum()
                    and end - start < min(len(value) / 2, 200)
                ):
                    continue  # another key of the same kind, which starts in the same way
                if (
                    end - start >= least
                    or (before == at and text.startswith(_ELLIPSES, end))
                    or (at + after == len(value) and text.endswith(_ELLIPSES, 0, start))
                ):
                    yield start, end, label
                    covered[start:end] = b"\1" * (end - start)


def _shared(text: str, here: int, value: str, there: int, step: int) -> int:
    """How many characters the two have in common, going on or back from these places."""
    room = min(len(text) - here, len(value) - there) if step > 0 else min(here, there)
    offsets = range(room) if step > 0 else range(-1, -room - 1, -1)
    return next((n for n, at in enumerate(offsets) if text[here + at] != value[there + at]), room)


class Redaction:
    """Hides what the `sensitive` paths name, also where a result or a message repeats it.

    `declared` has the names in the tool's schema, which are the only keys that stay readable inside
    a hidden value. Without it the arguments are taken as unchecked, so a nested name may be
    misspelled, and the argument that a path starts in is hidden whole.
    """

    def __init__(
        self, paths: Sequence[str], arguments: JsonObject, declared: Container[str] | None = None
    ) -> None:
        steps = [path.split(".") for path in paths]
        self._in_result = [path[1:] for path in steps if path[0] == RESULT]
        self._in_arguments = [path[: 1 if declared is None else None] for path in steps]
        self._in_arguments += [[path] for path in paths]  # a name may itself hold a dot
        hidden: list[Json] = []
        _without(arguments, self._in_arguments, hidden)
        self._values = {text for text in _texts(hidden, declared or ()) if len(text) >= _SHORTEST}

    def arguments(self, arguments: JsonObject) -> JsonObject:
        """The others stay whole. Else a model could hide one, by repeating it as sensitive."""
        shown: JsonObject = _without(arguments, self._in_arguments, [])
        return shown

    def result(self, value: Json, content: str) -> tuple[Json, str]:
        """As the log may hold them."""
        if not self._in_result or value is None:
            return self.value(value), self.text(content)
        whole = value
        if isinstance(value, str):  # many tools return JSON as text
            with suppress(ValueError, RecursionError):
                whole = json.loads(value)
        hidden: list[Json] = []
        kept = self.value(_without(whole, self._in_result, hidden))
        repeats = Redaction(["all"], {"all": hidden})
        if len(repeats._values) <= _MOST_SENSITIVE:  # or a long table would be lost whole
            kept = repeats.value(kept)
        text = kept if isinstance(kept, str) else json.dumps(kept, ensure_ascii=False)
        return text if isinstance(value, str) else kept, text

    def printed(self, text: str) -> str:
        """A tool may print sensitive values of a result that it then cuts short or never gives."""
        return REDACTED if text and self._in_result else self.text(text)

    def text(self, text: str) -> str:
        if not (self._values and text):
            return text
        return REDACTED if len(self._values) > _MOST_SENSITIVE else self._scrubber.text(text)

    def value(self, value: Json) -> Json:
        return map_text(value, self.text) if self._values else value

    @cached_property
    def _scrubber(self) -> Scrubber:
        # Tools tidy what they are given: its case, and the gaps in a card or phone number.
        tidied = (
            form
            for text in self._values
            for form in (
                text,
                text.casefold(),
                text.upper(),
                re.sub(r"(?<=\d)[ .-](?=\d)", "", text),
            )
        )
        return Scrubber({form: REDACTED for form in tidied if len(form) >= _SHORTEST})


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


def _without(value: Json, paths: list[list[str]], hidden: list[Json]) -> Json:
    """Lists are passed through. A value that lacks the fields that a path expects goes whole."""
    if not paths or value is None:
        return value
    if isinstance(value, list) and all(paths):
        return [_without(item, paths, hidden) for item in value]
    if isinstance(value, dict) and all(paths):
        return {
            key: _without(item, [path[1:] for path in paths if path[0] in (key, "*")], hidden)
            for key, item in value.items()
        }
    hidden.append(value)
    return REDACTED


def _texts(value: Json, declared: Container[str]) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (key for key in value if key not in declared)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _texts(item, declared)
    elif value is not None and not isinstance(value, bool):
        yield str(value)
