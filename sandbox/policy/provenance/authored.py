"""What the model itself has written, so that no tool can hand it back as trusted."""

import re
import unicodedata
from collections.abc import Callable
from urllib.parse import unquote

from sandbox.models import JsonObject
from sandbox.policy.provenance.values import Source, leaves

_LETTERS = re.compile(r"[^\W_]+")
_HOST = re.compile(r"(?:@|://|^www\.)([^\s/:?#@]+)")
_LOCAL_DIGITS = 8  # a tool may put a country's code before a phone number


class AuthoredText:
    def __init__(self) -> None:
        self._written: dict[str, int] = {}  # each word of the model's own, and its first position

    def add_call(
        self, position: int, arguments: JsonObject, is_vouched: Callable[[str], bool]
    ) -> Source:
        """Gives the source of whatever this call returned."""
        asked_with: set[str] = set()
        for value in leaves(arguments, with_keys=True):
            words = _words(value)
            marks = {*words, _joined(words)}
            asked_with |= marks
            if not is_vouched(value):
                self._written.update(dict.fromkeys(marks.difference(self._written), position))
        return Source(position, frozenset(asked_with))

    def could_have_made(self, value: str, source: Source) -> bool:
        """Whether a tool could have put `value`, or its site, together from the model's words."""

        def written(word: str) -> bool:
            return self._written.get(word, source.position + 1) <= source.position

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
