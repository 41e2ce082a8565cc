"""Runs a tool and writes down what came of it, as JSON of a bounded size."""

import errno
import sys
from types import CoroutineType

from sandbox.errors import LimitReached
from sandbox.isolation.child import messages
from sandbox.output import CUT, plain, to_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_LIMIT_OF_ERRNO = {errno.ENOMEM: "memory", errno.EFBIG: "disk"}
_WALL_ERRNOS = (errno.EPERM, errno.EACCES)


class MetWall(dict[str, object]):
    """The value of a built-in tool that ran a program which the wall seems to have refused."""


def perform(
    call: Callable[[], Any],
    finish: Callable[[Any], Any],
    output: int,
    printed: Callable[[], str] = str,
) -> bytes:
    """The JSON of a `ToolReply`. `finish` awaits a coroutine."""
    try:
        value = call()
        if isinstance(value, CoroutineType):
            value = finish(value)
        members = _members(value, output)
        if type(value) is MetWall:
            members += ',"refused":true'
    except LimitReached as stop:
        members = f'"limit":"{stop.limit}",{_members(stop.value, output)}'
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if limit := _limit_behind(error) or _limit_behind(error.__cause__):
            members = f'"limit":"{limit}"'
        else:
            text = _members(describe(error), output)
            members = f'"failed":true,"refused":{to_json(_met_wall(error))},{text}'
    return f'{{{members},"printed":{to_json(printed())}}}'.encode(errors="replace")


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def run_to_end(coroutine: Any) -> Any:
    import asyncio

    return asyncio.run(coroutine)


def _limit_behind(error: BaseException | None) -> str | None:
    if isinstance(error, MemoryError):
        return "memory"
    return _LIMIT_OF_ERRNO.get(error.errno or 0) if isinstance(error, OSError) else None


def _met_wall(error: BaseException | None) -> bool:
    for _ in range(10):  # clients wrap their errors several times over
        if getattr(error, "errno", None) in _WALL_ERRNOS or type(error).__name__ == "gaierror":
            return True
        error = error and (error.__cause__ or error.__context__)
    return False


def _members(value: object, output: int) -> str:
    media: list[Any] = []
    if not isinstance(value, str):
        try:
            text = to_json(value)
        except TypeError:
            models = sys.modules.get("sandbox.models")  # slow to import, and few tools need it
            value = plain(_take_media(value, models.Media, media) if models else value)
            text = to_json(value)
    if isinstance(value, str):
        text = value
    start = f'"media":{to_json([piece.to_json() for piece in media])},' if media else ""
    if len(text) > output:
        return f'{start}"cut":true,"value":{to_json(text[:output] + CUT)}'
    return f'{start}"value":{to_json(text) if isinstance(value, str) else text}'


def _take_media(value: Any, kind: Any, media: list[Any]) -> object:
    """Moves each `Media` to `media`, and leaves its name in its place."""
    if isinstance(value, kind):
        return messages.admit(value, media)
    if isinstance(value, list | tuple):
        return [_take_media(item, kind, media) for item in value]
    if isinstance(value, dict):
        return {key: _take_media(item, kind, media) for key, item in value.items()}
    return value
