"""Looks over a large JSON value quickly, one level at a time."""

from itertools import chain
from math import isfinite
from typing import Any, NamedTuple

_PLAIN = (dict, list, str, int, float, bool, type(None))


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
        by_type: dict[type, list[Any]] = {kind: [] for kind in _PLAIN}
        try:
            for item in level:
                by_type[type(item)].append(item)
        except KeyError:
            return None
        objects, lists = by_type[dict], by_type[list]
        count += 2 * sum(map(len, objects)) + sum(map(len, lists))
        if count > room or not all(map(isfinite, by_type[float])):
            return None
        keys: list[str] = []
        level = list(chain.from_iterable(lists))
        for each in objects:
            keys += each
            level += each.values()
        if not set(map(type, keys)) <= {str}:
            return None
        texts += keys + by_type[str]
        integers += by_type[int]
        if not (objects or lists):
            return Leaves(texts, integers, count)
    return None
