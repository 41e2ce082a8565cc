"""Text for people and models."""

import re
import unicodedata
from collections.abc import Iterable

NOT_TEXT = re.compile("[\0\ud800-\udfff]")

_NOT_PLAIN = re.compile(r"[^\n\t -~]")
# Letters and marks by category, but drawn as nothing.
_BLANK = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0\U000e0100-\U000e01ef]")


def visible(text: str) -> str:
    """Spell out control, bidirectional and invisible characters. Every script stays readable."""
    return _NOT_PLAIN.sub(_spell, text)


def one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def _spell(match: re.Match[str]) -> str:
    character = match[0]
    category = unicodedata.category(character)
    if category[0] == "C" or category in ("Zl", "Zp") or _BLANK.match(character):
        return character.encode("unicode_escape").decode()
    return character


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no choice is close."""
    from difflib import get_close_matches

    close = get_close_matches(word[:100], list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def size(count: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.4g} {unit}"
    return f"{count:.0f} bytes"
