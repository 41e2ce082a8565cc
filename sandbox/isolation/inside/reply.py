"""Runs a tool and writes down what came of it, as JSON of a bounded size."""

from __future__ import annotations

import errno
import json
from enum import Enum
from types import CoroutineType, GeneratorType

from sandbox.errors import LimitReached

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SLACK = 4_096  # sent beyond the output limit, so that the host sees a secret at the cut whole

_LIMIT_OF_ERRNO = {errno.ENOMEM: "memory", errno.EFBIG: "disk"}


def perform(call: Callable[[], Any], finish: Callable[[Any], Any], output: int) -> str:
    """The reply's members. `finish` awaits what an async tool returned."""
    try:
        value = call()
        if isinstance(value, CoroutineType):
            value = finish(value)
        return _members(value, output)
    except LimitReached as stop:
        return f'"limit":"{stop.limit}",{_members(stop.value, output)}'
    except (Exception, SystemExit) as error:
        if limit := _limit_behind(error) or _limit_behind(error.__cause__):
            return f'"limit":"{limit}"'
        return '"failed":true,' + _members(describe(error), output)


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def run_to_end(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


def frame(members: str, printed: str) -> bytes:
    data = f'{{{members},"printed":{_encode(printed)}}}'.encode(errors="replace")
    return len(data).to_bytes(8) + data


def _limit_behind(error: BaseException | None) -> str | None:
    if isinstance(error, MemoryError):
        return "memory"
    return _LIMIT_OF_ERRNO.get(error.errno or 0) if isinstance(error, OSError) else None


def _members(value: object, output: int) -> str:
    text = value if isinstance(value, str) else _encode(value)
    if len(text) > output + SLACK:
        return f'"cut":true,"value":{_encode(text[: output + SLACK])}'
    return f'"value":{_encode(text) if isinstance(value, str) else text}'


def _plain(value: Any) -> object:
    """The JSON form of the kinds of value that tools commonly return."""
    if isinstance(value, set | frozenset | range | GeneratorType):
        return list(value)
    if isinstance(value, bytes):
        return value.decode()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name) for name in value.__dataclass_fields__}
    if isinstance(value, Enum):
        return value.value
    for method in ("isoformat", "tolist", "to_dict"):
        if hasattr(value, method):
            return getattr(value, method)()
    if hasattr(value, "keys"):
        return dict(value)
    if str(value) == object.__repr__(value):
        raise TypeError(f"the tool returned a {type(value).__name__}, which has no JSON form")
    return str(value)


_encode = json.JSONEncoder(ensure_ascii=False, default=_plain).encode
