"""Looks over a large JSON value quickly, by leaving the loops to the interpreter's C code."""

from itertools import chain
from math import isfinite
from typing import Any, NamedTuple

_PLAIN = {dict, list, str, int, float, bool, type(None)}


class Leaves(NamedTuple):
    texts: list[str]  # keys too
    integers: list[int]
    total: int  # of all values and keys


def leaves_of(value: object, depth: int, room: int) -> Leaves | None:
    """None unless it is plain, finite JSON of at most `depth` levels and `room` values."""
    texts: list[str] = []
    integers: list[int] = []
    level: list[Any] = [value]
    count = 1
    for _ in range(depth + 1):
        kinds = set(map(type, level))
        if not kinds <= _PLAIN:
            return None
        objects, lists, words, whole, real = (
            _only(kind, level) if kind in kinds else [] for kind in (dict, list, str, int, float)
        )
        count += 2 * sum(map(len, objects)) + sum(map(len, lists))
        if count > room or not all(map(isfinite, real)):
            return None
        keys = list(chain.from_iterable(objects))
        if not set(map(type, keys)) <= {str}:
            return None
        texts += keys + words
        integers += whole
        if not (objects or lists):
            return Leaves(texts, integers, count)
        level = [*chain.from_iterable(map(dict.values, objects)), *chain.from_iterable(lists)]
    return None


def _only(kind: type, values: list[Any]) -> list[Any]:
    return [value for value in values if type(value) is kind]
