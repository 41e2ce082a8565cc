"""Pickles a tool for its template, and keeps the host's secrets out of the pickle."""

import dataclasses
import functools
import io
import sys
from collections.abc import Collection, Mapping
from typing import Any

import cloudpickle

from sandbox.errors import ToolError
from sandbox.redaction import looks_secret
from sandbox.tools import variables
from sandbox.tools.entry import Entry, decorated
from sandbox.tools.tool import Tool

_Cached = type(functools.cache(print))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if value is dataclasses.MISSING:  # compared by identity
            return getattr, (dataclasses, "MISSING")
        if callable(value) and variables.is_imported(value):
            name = getattr(value, "__qualname__", "")
            holder = getattr(sys.modules[value.__module__], name, None)
            if isinstance(holder, Tool) and holder.function is value:
                return decorated, (value.__module__, name)
        elif isinstance(value, _Cached):
            return functools.cache, (value.__wrapped__,)
        return super().reducer_override(value)


def pack(
    name: str,
    entry: Entry,
    project: Collection[str],
    withheld: Mapping[str, str],
    granted: Collection[str],
) -> bytes:
    """`withheld` is the host's secrets by name; `granted` is the values of the tool's own."""
    withheld = {variable: value for variable, value in withheld.items() if value not in granted}
    # Innermost first, so that the blame falls on the value and not on a helper that names it.
    for variable, value, module in variables.named_by(entry.function, project):
        subject = f"Tool {name!r} uses {variable!r}, which"
        if module is None:
            _dump(value, subject, withheld)
            if isinstance(value, str) and value not in granted and looks_secret(variable, value):
                raise _leak(f"{subject} looks like a secret", variable.upper())
        elif _is_data(value) and not variable.startswith("__"):
            # The application may have set it since the import, which the template would not see.
            _dump(value, subject, withheld)
            entry.module_state[module, variable] = value
    return _dump(entry, f"Tool {name!r}", withheld)


def _is_data(value: object, depth: int = 0) -> bool:
    if type(value) is dict:
        value = list(value.items())
    if isinstance(value, list | tuple | set | frozenset) and type(value).__module__ == "builtins":
        return depth < 20 and all(_is_data(item, depth + 1) for item in value)
    is_simple = type(value).__module__.partition(".")[0] in ("pathlib", "datetime", "decimal")
    return is_simple or value is None or type(value) in (str, bytes, int, float, bool)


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
