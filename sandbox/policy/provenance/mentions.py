"""What the user's words say beyond whole values: numbers that name things, days, and titles."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from sandbox.policy.provenance.links import CJK

_MARK = r"(?:[#№]|(?:no|nr|n°|nº|num|number|id)\b[.:]?|编号|番号|号)"
_NUMBER = r"\d{1,4}(?![0-9a-z%]|[.,:/-]\d|-[a-z])"
_NAMED = re.compile(
    rf"""(?<![^\W\d_]) (?P<word>(?:pull|merge)[ ]request|[^\W\d_]{{1,30}}?)?
         (?:[ ]?(?P<mark>(?:(?<![a-z])|(?=[#])){_MARK}(?:[ ]?[#])?)[ ]?|[ ])
         (?P<numbers>{_NUMBER}(?:(?:,[ ]|,?[ ](?:and|or|&)[ ])[#]?{_NUMBER}){{0,50}})""",
    re.VERBOSE,
)
# In "order 13 chairs", the number counts things.
_COUNTED = re.compile(
    r" (?!(?:is|was|has|as|needs|says|asks|looks|seems|keeps|this)\b)(?:[a-z]+s|more|of)\b"
)
# A phone or account number, which people type in groups.
_GROUPED = re.compile(r"(?<![\w.+-])(?:[a-z]{2}|\+|\()?\d(?:[ ()-]{0,2}\d){6,33}+(?![\w]|[.,]\d)")
_NAME_PARTS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")
_NO_KIND = {"id", "number", "num", "no", "nr", "key", "ref"}
# After these, "#12" is of whatever kind the sentence is about.
_BEFORE_ANY_KIND = {"", "to", "at", "on", "in", "for", "about", "with", "into"}
_SAME_KIND = {"pr": "pull", "pull request": "pull", "mr": "merge", "merge request": "merge"}

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_MONTH = rf"\b({'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b\.?"
_DAY = r"\b(\d\d?)(?:st|nd|rd|th)?\b"
_YEAR = r"(?:,? (\d{4})\b)?"
_IN_DIGITS = re.compile(r"(?<!\d)(\d{4})[-/年](\d\d?)[-/月](\d\d?)(?!\d)")
_MONTH_FIRST = re.compile(rf"{_MONTH} (?:the )?{_DAY}{_YEAR}")
_DAY_FIRST = re.compile(rf"{_DAY} (?:of )?{_MONTH}{_YEAR}")
_ISO_TIME = re.compile(r"(\d{4})-(\d\d)-(\d\d)(?:[T ][\d:.+Z-]{1,30})?")
_WORDS = re.compile(r"\w+")
_LONGEST_TITLE = 200  # characters


class Mentions:
    def __init__(self) -> None:
        # For each number, the words that stood before it, and whether a mark such as "#" did.
        self._numbers: defaultdict[str, set[tuple[str, bool]]] = defaultdict(set)
        self._days: set[tuple[str, int, int]] = set()  # the year may be empty
        self._grouped: set[str] = set()
        self._messages: list[str] = []

    def add(self, text: str) -> None:
        text = text.lower()
        for match in _NAMED.finditer(text):
            numbers = re.findall(r"\d+", match["numbers"])
            if (len(numbers) > 1 or not match["mark"]) and _COUNTED.match(text, match.end()):
                numbers.pop()
            for number in numbers:
                self._numbers[number].add((match["word"] or "", bool(match["mark"])))
        self._grouped.update(map(_ungrouped, _GROUPED.findall(text)))
        self._days.update(_days(text))
        self._messages.append(_spaced(text))

    def names(self, value: str, tool: str, argument: str, description: str) -> bool:
        """Whether the user gave this number as the name of what the argument stands for."""
        if _ungrouped(value.lower()) in self._grouped:
            return True
        verb, *rest = _parts(tool) or [""]
        kinds = set(_parts(argument)) - _NO_KIND or set(rest[-1:])
        kinds = {kind.removesuffix("s") for kind in kinds - _NO_KIND - _BEFORE_ANY_KIND}
        for word, is_marked in self._numbers.get(value.removeprefix("#"), ()):
            noun = _SAME_KIND.get(word) or _SAME_KIND.get(word[:-1]) or word.removesuffix("s")
            if any(noun == kind or (len(noun) > 2 and kind.startswith(noun)) for kind in kinds):
                return True
            if is_marked and (
                word in (verb, *_BEFORE_ANY_KIND) or _is_described(word, description)
            ):
                return True
        return False

    def asked_for(self, values: Sequence[str], is_vouched: Callable[[str], bool]) -> bool:
        """Whether the user gave these titles and days. With a title alone, any day will do."""
        days = [day for value in values if (day := _ISO_TIME.fullmatch(value))]
        titles = [value for value in values if not _ISO_TIME.fullmatch(value)]
        if self._days or not titles:
            for day in days:
                if self._days.isdisjoint((year, int(day[2]), int(day[3])) for year in ("", day[1])):
                    return False
        return bool(values) and all(self._gave_title(title, is_vouched) for title in titles)

    def _gave_title(self, title: str, is_vouched: Callable[[str], bool]) -> bool:
        """It starts with two or more words of the user's, and may end in a vouched name."""
        words = title.split(" ") if len(title) <= _LONGEST_TITLE else []
        for count in range(len(words), 0, -1):
            start, end = _spaced(" ".join(words[:count]).lower()), " ".join(words[count:])
            if len(start.split()) > 1 and any(start in message for message in self._messages):
                return not end or is_vouched(end)
        return False


def _parts(name: str) -> list[str]:
    return [part.lower() for part in _NAME_PARTS.findall(name)]


def _is_described(word: str, description: str) -> bool:
    """A description can give the noun in the user's language, which may have no spaces."""
    if unspaced := re.search(f"[{CJK}]{{2}}$", word):
        return unspaced[0] in description
    return len(word) > 3 and word in _parts(description)


def _ungrouped(number: str) -> str:
    return re.sub("[ ()-]", "", number)


def _spaced(text: str) -> str:
    return f" {' '.join(_WORDS.findall(text))} "


def _days(text: str) -> Iterator[tuple[str, int, int]]:
    for year, month, day in _IN_DIGITS.findall(text):
        yield year, int(month), int(day)
    day_first = ((month, day, year) for day, month, year in _DAY_FIRST.findall(text))
    for month, day, year in (*_MONTH_FIRST.findall(text), *day_first):
        yield year, _MONTHS.index(month) + 1, int(day)
