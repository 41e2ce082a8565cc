"""Step 1 of the gate: read a call's arguments, strictly and once."""

import json
import math
from collections.abc import Mapping, Sequence

from pydantic_core import from_json, to_json

from sandbox.errors import InvalidArguments
from sandbox.models import Json, JsonObject
from sandbox.text import NOT_TEXT
from sandbox.tools.leaves import Leaves, leaves_of

MAX_SIZE = 1_000_000  # characters
MAX_DEPTH = 32

Location = tuple[str | int, ...]

_LARGE, _MANY = 2_000, 50  # characters and items, from which the quick ways pay
_SCALARS = (int, float, type(None))
_INTEGERS = range(-(2**63), 2**63)  # what a rule can compare
_TOO_LARGE = f"The arguments are longer than {MAX_SIZE:,} characters. Send less at a time."
_TOO_DEEP = f"The arguments are nested deeper than {MAX_DEPTH} levels. Flatten them."


class _Pairs(list[tuple[str, Json]]):
    """An object as it was written, with any repeated keys still in it."""


_DECODER = json.JSONDecoder(object_pairs_hook=_Pairs)


def parse(raw: object) -> JsonObject:
    """Give a private copy of `raw`, which is JSON text or a mapping."""
    if raw is None:
        return {}
    if isinstance(raw, str) and _LARGE < len(raw) <= MAX_SIZE and (quick := _quickly(raw)):
        return quick
    value = _decode(raw) if isinstance(raw, str) else raw
    if not isinstance(value, (_Pairs, dict, Mapping)):
        raise InvalidArguments('The arguments must be one JSON object, such as {"name": "value"}.')
    arguments: JsonObject = _Copier().copy(value, ())
    return arguments


def _quickly(text: str) -> JsonObject | None:
    """None at any doubt, since only the slow way can say what is wrong."""
    try:
        value = from_json(text)
    except ValueError, TypeError:
        return None
    if not (type(value) is dict and (leaves := _checked(value))):
        return None
    # A key that is given twice leaves more strings in the text than in the value.
    quotes = text.count('"') - text.replace("\\\\", "").count('\\"')
    return value if quotes == 2 * len(leaves.texts) else None


def _checked(value: object, depth: int = MAX_DEPTH) -> Leaves | None:
    if not (leaves := leaves_of(value, depth, MAX_SIZE)):
        return None
    ends = (min(leaves.integers, default=0), max(leaves.integers, default=0))
    if leaves.total + sum(map(len, leaves.texts)) > MAX_SIZE or not all(
        n in _INTEGERS for n in ends
    ):
        return None
    return leaves if _is_text("".join(leaves.texts)) else None


def _is_text(text: str) -> bool:
    return "\0" not in text and (text.isascii() or not NOT_TEXT.search(text))


def field_name(location: Sequence[str | int]) -> str:
    """Spell a location as a model would: `items[2].name`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in location)
    name = "".join(steps).removeprefix(".")
    return f"`{NOT_TEXT.sub('?', name)}`" if location else "arguments"


def _decode(text: str) -> Json:
    if len(text) > MAX_SIZE:
        raise InvalidArguments(_TOO_LARGE)
    if not text.strip():
        return {}
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise InvalidArguments(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            problem = "they are cut off before the end"
        else:
            problem = f"{error.msg.removesuffix(' at')} at character {error.pos}"
        raise InvalidArguments(
            f"The arguments are not valid JSON: {problem}. Send one complete JSON object."
        ) from None
    except ValueError:
        raise InvalidArguments("A number has too many digits. Send it as a string.") from None


class _Copier:
    def __init__(self) -> None:
        self.room = MAX_SIZE

    def copy(self, value: object, at: Location) -> Json:
        """The conversions turn subclasses, such as enums, into the plain value that is logged."""
        if isinstance(value, str):
            return self._text(value, at)
        self.room -= 1
        if self.room < 0:
            raise InvalidArguments(_TOO_LARGE)
        if type(value) is int and value in _INTEGERS:
            return value
        if isinstance(value, _SCALARS):
            return _scalar(value, at)
        if len(at) >= MAX_DEPTH:
            raise InvalidArguments(_TOO_DEEP)
        if isinstance(value, _Pairs):
            return self._object(value, at)
        if (
            type(value) is list
            and len(value) > _MANY
            and (leaves := _checked(value, MAX_DEPTH - len(at)))
        ):
            self.room -= leaves.total - 1 + sum(map(len, leaves.texts))
            if self.room < 0:
                raise InvalidArguments(_TOO_LARGE)
            return from_json(to_json(value))
        if isinstance(value, list | tuple):
            return [self.copy(item, (*at, index)) for index, item in enumerate(value)]
        if isinstance(value, Mapping):
            return self._object(list(value.items()), at)
        raise _invalid(at, f"expected a JSON value, not {type(value).__name__}")

    def _object(self, pairs: list[tuple[str, Json]], at: Location) -> JsonObject:
        copied: JsonObject = {}
        for key, value in pairs:
            if not isinstance(key, str):
                raise _invalid(at, "every key must be a string")
            here = (*at, key)
            if key in copied:
                raise _invalid(here, "given twice; send each key once")
            copied[self._text(key, here)] = self.copy(value, here)
        return copied

    def _text(self, value: str, at: Location) -> str:
        self.room -= 1 + len(value)
        if self.room < 0:
            raise InvalidArguments(_TOO_LARGE)
        if not _is_text(value):
            raise _invalid(at, "expected text without NUL characters or lone surrogates")
        return value if type(value) is str else str.__str__(value)


def _scalar(value: int | float | None, at: Location) -> Json:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        if int(value) not in _INTEGERS:
            raise _invalid(at, "expected an integer that fits in 64 bits")
        return int(value)
    if not math.isfinite(value):
        raise _invalid(at, "expected a finite number, not NaN or infinity")
    return float(value)


def _invalid(at: Location, problem: str) -> InvalidArguments:
    return InvalidArguments(f"{field_name(at)}: {problem}.")
