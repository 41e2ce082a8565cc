"""Finds whole values in fields and in prose.

The text is kept as it came and searched for each value. That takes far less time and memory than
an index of every word, since a run reads much and asks about few values.
"""

import re
from collections.abc import Iterable, Iterator

from sandbox.policy.provenance.links import CJK, WIDE_PUNCTUATION, could_be_file
from sandbox.policy.provenance.values import MAX_VALUE, Source

_MOST_PLACES = 200  # in one text; a value that is missed costs a question, never safety
_MARGIN = 64  # characters of a word that may stand around a value, as "To:" and "?!" do

_BREAKS = rf'\s\0,;<>()\[\]{{}}"`‘’„—…{WIDE_PUNCTUATION}'
_TAIL = ".:!?'*"
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(rf"[{CJK}]|[^{_BREAKS}{CJK}'*][^{_BREAKS}{CJK}]*")
_UNBROKEN = re.compile(rf"(?![{CJK}]).[^{_BREAKS}{CJK}]*|.", re.DOTALL)
_WORD_END = re.compile(rf"(?<=[{CJK}])|[{_TAIL}]{{0,8}}(?:[{_BREAKS}{CJK}]|\Z)")
_ADDRESS = re.compile(r"[\w.+-]+@[\w.-]+", re.ASCII)
_URL = re.compile(r"(?:https://)?([\w-]+(?:\.[\w-]+)+)([:/?#].*)?", re.ASCII | re.IGNORECASE)
# The value in #general, @ann, #123456 and To:ann@example.com.
_MARKED = re.compile(rf"[#@]([\w-]+)|[\w-]+:({_ADDRESS.pattern})", re.ASCII)
_SHORT = re.compile(r"[\W_]*+(?:\d[\W_]*+){0,4}|.")


class ValueIndex:
    """A NUL, which no argument can hold, keeps the values of one source apart."""

    def __init__(self) -> None:
        self._fields: list[tuple[str, Source]] = []
        self._prose: list[tuple[str, str, Source]] = []

    def add_fields(self, values: Iterable[str], source: Source) -> None:
        spellings = (_spelling(v) for v in values if len(v) <= MAX_VALUE and "\0" not in v)
        self._fields.append(("\0".join(["", *spellings, ""]), source))

    def add_prose(self, texts: Iterable[str], source: Source) -> None:
        text = "\0".join(texts)
        self._prose.append((text, _lower(text), source))

    def sources(self, value: str) -> Iterator[Source]:
        """Where `value` first stands whole: never as a part of a longer address, path or word."""
        spelling = _spelling(value)
        field = f"\0{spelling}\0"
        if source := next((source for text, source in self._fields if field in text), None):
            yield source
        if is_short(value):
            return
        sought = _lower(spelling).removeprefix("https://")
        for text, lowered, source in self._prose:
            if any(_stands_at(text, at, value, spelling) for at in _places(lowered, sought)):
                yield source
                return


def is_short(value: str) -> bool:
    """Too short to look for in prose: "June 13" says nothing about file 13."""
    return bool(_SHORT.fullmatch(value))


def _lower(text: str) -> str:
    """Only ASCII letters change, so that every character keeps its position."""
    return text.encode(errors="surrogatepass").lower().decode(errors="surrogatepass")


def _places(text: str, sought: str) -> Iterator[int]:
    at = -1
    for _ in range(_MOST_PLACES):
        if (at := text.find(sought, at + 1)) < 0:
            return
        yield at


def _stands_at(text: str, at: int, value: str, spelling: str) -> bool:
    backwards = _UNBROKEN.match(text[max(0, at - _MARGIN) : at + 1][::-1])
    end = at + len(value) + _MARGIN
    if not backwards or backwards.end() > _MARGIN:
        return False
    match = _WORD.search(text, at + 1 - backwards.end(), end)
    if not match or match.end() == end:
        return False
    word = match[0].rstrip(_TAIL)
    marked = _MARKED.fullmatch(word)
    if spelling in (_spelling(word), marked and _spelling(marked[1] or marked[2])):
        return True
    stop = match.start() + len(value)
    is_phrase = stop > match.end() and text.startswith(value, match.start())
    return is_phrase and bool(_WORD_END.match(text, stop))


def _spelling(value: str) -> str:
    """One form for the ways of writing an address or URL that lead to the same place."""
    if "." not in value:
        return value
    if _ADDRESS.fullmatch(value):
        return value.lower()
    if url := _URL.fullmatch(value):
        host, rest = url[1], "" if url[2] in (None, "/") else url[2]
        if url.start(1):  # without a scheme it may be a file, whose case matters
            host = host.lower()
            return f"https://{host}{rest}" if could_be_file(host) else host + rest
        return host + rest
    return value
