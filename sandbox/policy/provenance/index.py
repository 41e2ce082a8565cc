"""An index of whole values, in fields and in prose. Look-ups do not slow down as it grows."""

import re
from collections.abc import Iterator

from sandbox.policy.provenance.links import CJK, WIDE_PUNCTUATION, could_be_file
from sandbox.policy.provenance.values import Source

_MOST_PLACES = 32  # for one word; a phrase that is missed costs a question, never safety

_BREAKS = rf'\s,;<>()\[\]{{}}"`‘’„—…{WIDE_PUNCTUATION}'
_TAIL = ".:!?'*"
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(rf"[{CJK}]|[^{_BREAKS}{CJK}'*][^{_BREAKS}{CJK}]*")
_WORD_END = re.compile(rf"(?<=[{CJK}])|[{_TAIL}]{{0,8}}(?:[{_BREAKS}{CJK}]|\Z)")
_ADDRESS = re.compile(r"[\w.+-]+@[\w.-]+", re.ASCII)
_URL = re.compile(r"(?:https://)?([\w-]+(?:\.[\w-]+)+)([:/?#].*)?", re.ASCII | re.IGNORECASE)
# The value in #general, @ann, #123456 and To:ann@example.com.
_MARKED = re.compile(rf"[#@]([\w-]+)|[\w-]+:({_ADDRESS.pattern})", re.ASCII)
_SHORT = re.compile(r"[\W_]*+(?:\d[\W_]*+){0,4}|.")


class ValueIndex:
    def __init__(self) -> None:
        self._fields: dict[str, Source] = {}
        self._words: dict[str, Source] = {}
        self._pairs: dict[tuple[str, str], list[tuple[str, int, Source]]] = {}

    def add_field(self, value: str, source: Source) -> None:
        self._fields.setdefault(_spelling(value), source)

    def add_prose(self, text: str, source: Source) -> None:
        previous, start = "", 0
        for match in _WORD.finditer(text):
            word = match[0].rstrip(_TAIL)
            self._words.setdefault(_spelling(word), source)
            if marked := _MARKED.fullmatch(word):
                self._words.setdefault(_spelling(marked[1] or marked[2]), source)
            places = self._pairs.setdefault((previous, word), [])
            if len(places) < _MOST_PLACES:
                places.append((text, start, source))
            previous, start = word, match.start()

    def sources(self, value: str) -> Iterator[Source]:
        """Where `value` stands whole: never as a part of a longer address, path or word."""
        spelling = _spelling(value)
        if spelling in self._fields:
            yield self._fields[spelling]
        if is_short(value):
            return
        if spelling in self._words:
            yield self._words[spelling]
        if (first := _WORD.match(value)) and (second := _WORD.search(value, first.end())):
            pair = first[0].rstrip(_TAIL), second[0].rstrip(_TAIL)
            for text, start, source in self._pairs.get(pair, ()):
                if text.startswith(value, start) and _WORD_END.match(text, start + len(value)):
                    yield source


def is_short(value: str) -> bool:
    """Too short to look for in prose: "June 13" says nothing about file 13."""
    return bool(_SHORT.fullmatch(value))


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
