"""What the model itself has written, so that no tool can hand it back as trusted."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from urllib.parse import unquote

from sandbox.models import JsonObject
from sandbox.policy.provenance.values import Source, leaves

_LETTERS = re.compile(r"[^\W_]+")
_HOST = re.compile(r"(?:@|://|^www\.)([^\s/:?#@]+)")
_LOCAL_DIGITS = 8  # a tool may put a country's code before a phone number


class AuthoredText:
    """A value in a call is the model's own unless something vouched for it before that call."""

    def __init__(self, vouched_before: Callable[[str, int], bool]) -> None:
        self._vouched_before = cache(vouched_before)
        # For each word, the values that held it, with the positions of their calls, in order.
        self._uses: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)

    def add_call(self, position: int, arguments: JsonObject) -> Source:
        """Gives the source of whatever this call returned."""
        asked_with: set[str] = set()
        for value in set(leaves(arguments, with_keys=True)):
            words, use = _words(value), (value, position)
            marks = {*words, _joined(words)}
            asked_with |= marks
            for mark in marks:
                self._uses[mark].append(use)
        return Source(position, frozenset(asked_with))

    def could_have_made(self, value: str, source: Source) -> bool:
        """Whether a tool could have put `value`, or its site, together from the model's words."""

        def written(word: str) -> bool:
            uses = (use for use in self._uses.get(word, ()) if use[1] <= source.position)
            return any(not self._vouched_before(*use) for use in uses)

        def given(word: str) -> bool:
            return word in source.asked_with or written(word)

        words = _words(value)
        if all(map(given, words)) or given(_joined(words)):
            return True
        sites = (_words(".".join(host.split(".")[-2:])) for host in _HOST.findall(value))
        return any(
            written(_joined(site)) or all(w in source.asked_with and written(w) for w in site)
            for site in sites
        )


def _words(text: str) -> list[str]:
    """Without the case, escapes and accents that a tool might tidy away."""
    text = unquote(text)
    if not text.isascii():
        text = text.translate({ord(character): _bare(character) for character in set(text)})
    return _LETTERS.findall(text.casefold())


def _bare(character: str) -> str:
    parts = unicodedata.normalize("NFKD", character)
    return "".join(part for part in parts if unicodedata.category(part) not in ("Cf", "Mn"))


def _joined(words: list[str]) -> str:
    """The same however a tool groups it, as in an IBAN or a phone number."""
    joined = "".join(words)
    return joined[-_LOCAL_DIGITS:] if joined.isdigit() else joined
