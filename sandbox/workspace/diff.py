"""A unified diff, in time near the texts' length whatever they hold.

`difflib` can take cubic time, and a model chooses the text. Here, lines that occur once on each
side anchor the comparison, and matches grow outward from them.
"""

import operator
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from difflib import Match, SequenceMatcher
from itertools import takewhile


def unified(path: str, old: str | None, new: str | None) -> str:
    """None stands for a file that does not exist."""
    if old == new:
        return "No change."
    names = ["/dev/null" if text is None else path.replace("\n", "\\n") for text in (old, new)]
    lines = [f"--- {names[0]}\n", f"+++ {names[1]}\n", *_hunks(_lines(old), _lines(new))]
    ending = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + ending for line in lines)


class _Anchored(SequenceMatcher[str]):
    def __init__(self, old: list[str], new: list[str]) -> None:
        super().__init__()
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[Match]:
        old, new = self._old, self._new
        blocks: list[Match] = []
        i = j = 0
        for next_i, next_j in (*_anchors(old, new), (len(old), len(new))):
            ahead = _alike(old[i:next_i], new[j:next_j])
            behind = _alike(old[i + ahead : next_i][::-1], new[j + ahead : next_j][::-1])
            _extend(blocks, i, j, ahead)
            _extend(blocks, next_i - behind, next_j - behind, behind)
            i, j = next_i, next_j
        return [*blocks, Match(len(old), len(new), 0)]


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The longest series of lines that are unique in both texts, and in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: j for j, line in enumerate(new) if in_new[line] == in_old[line] == 1}
    ends: list[tuple[int, int]] = []  # the best last anchor for a series of each length
    before: dict[tuple[int, int], tuple[int, int] | None] = {}
    for anchor in ((i, places[line]) for i, line in enumerate(old) if line in places):
        length = bisect(ends, anchor[1], key=operator.itemgetter(1))
        before[anchor] = ends[length - 1] if length else None
        ends[length : length + 1] = [anchor]
    series, last = [], ends[-1] if ends else None
    while last:
        series.append(last)
        last = before[last]
    return series[::-1]


def _extend(blocks: list[Match], i: int, j: int, size: int) -> None:
    if blocks and (blocks[-1].a + blocks[-1].size, blocks[-1].b + blocks[-1].size) == (i, j):
        blocks[-1] = blocks[-1]._replace(size=blocks[-1].size + size)
    elif size:
        blocks.append(Match(i, j, size))


def _alike(old: list[str], new: list[str]) -> int:
    """How many lines the two begin with in common."""
    return sum(takewhile(bool, map(operator.eq, old, new, strict=False)))


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _Anchored(old, new).get_grouped_opcodes():
        first, last = group[0], group[-1]
        yield f"@@ -{_span(first[1], last[2])} +{_span(first[3], last[4])} @@\n"
        for kind, old_from, old_to, new_from, new_to in group:
            yield from ((" " if kind == "equal" else "-") + line for line in old[old_from:old_to])
            if kind != "equal":
                yield from ("+" + line for line in new[new_from:new_to])


def _span(first: int, end: int) -> str:
    return f"{first + (end > first)},{end - first}"


def _lines(text: str | None) -> list[str]:
    *whole, rest = (text or "").split("\n")
    return [line + "\n" for line in whole] + ([rest] if rest else [])
