"""Pickles a tool for its template, and keeps the host's secrets out of the pickle."""

import inspect
import io
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import cloudpickle

from sandbox.errors import ToolError
from sandbox.tools.entry import Entry, decorated
from sandbox.tools.tool import Tool

SECRET_NAME = re.compile(
    r"(API|ACCESS|PRIVATE)_?KEY|SECRET|PASSW(OR)?D|(^|_)(TOKEN|PASS)$", re.IGNORECASE
)
SHORTEST_SECRET = 8  # a shorter value would turn up in a pickle by chance


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, FunctionType) and _is_imported(value):
            holder = getattr(sys.modules[value.__module__], value.__qualname__, None)
            if isinstance(holder, Tool) and holder.function is value:
                return decorated, (value.__module__, value.__qualname__)
        return super().reducer_override(value)


def pack(name: str, entry: Entry, withheld: Mapping[str, str], granted: Collection[str]) -> bytes:
    """`withheld` is the host's secrets by name; `granted` is the values of the tool's own."""
    withheld = {variable: value for variable, value in withheld.items() if value not in granted}
    # Innermost first, so that the blame falls on the value and not on a helper that names it.
    for variable, value in _carried(entry.function, set()):
        subject = f"Tool {name!r} uses {variable!r}, which"
        if _is_written_secret(variable, value) and value not in granted:
            raise _leak(f"{subject} looks like a secret", variable.upper())
        _dump(value, subject, withheld)
    return _dump(entry, f"Tool {name!r}", withheld)


def _dump(value: object, subject: str, withheld: Mapping[str, str]) -> bytes:
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(value)
    except Exception as error:
        raise ToolError(
            f"{subject} cannot be sent to a confined process ({error}). Create the object inside "
            "the function, or give the tool `runs_in: host` in the policy."
        ) from None
    data = buffer.getvalue()
    for variable, secret in withheld.items():
        if secret.encode(errors="surrogatepass") in data:
            raise _leak(f"{subject} holds the secret {variable}", variable)
    return data


def _leak(problem: str, variable: str) -> ToolError:
    return ToolError(
        f"{problem}. If the tool needs it, put it in the environment or .env and add "
        f"`secrets: [{variable}]` to the tool in the policy. If not, keep it out of the function."
    )


def _is_written_secret(variable: str, value: object) -> bool:
    is_token = isinstance(value, str) and len(value) >= SHORTEST_SECRET and value.isprintable()
    return is_token and not set(" /") & set(str(value)) and bool(SECRET_NAME.search(variable))


def _carried(value: object, seen: set[int]) -> Iterator[tuple[str, object]]:
    """The variables that pickling `value` drags along."""
    if id(value) in seen:
        return
    seen.add(id(value))
    for variable, held in _variables(value):
        yield from _carried(held, seen)
        if variable:
            yield variable, held


def _variables(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, Tool):
        yield "", value.function
    elif isinstance(value, partial):
        yield from [("", value.func), *value.keywords.items()]
    elif isinstance(value, MethodType):
        yield from [("", value.__func__), *getattr(value.__self__, "__dict__", {}).items()]
    elif isinstance(value, dict):
        yield from (("", held) for held in value.values() if callable(held))
    elif isinstance(value, FunctionType) and not _travels_by_name(value):
        scope = value.__globals__
        yield from ((name, scope[name]) for name in _globals(value.__code__) if name in scope)
        yield from inspect.getclosurevars(value).nonlocals.items()


def _globals(code: CodeType) -> Iterator[str]:
    import dis

    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals(constant)


def _is_imported(function: FunctionType) -> bool:
    return function.__module__ != "__main__" and function.__module__ in sys.modules


def _travels_by_name(function: FunctionType) -> bool:
    return _is_imported(function) and "<" not in function.__qualname__
