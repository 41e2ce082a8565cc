"""How a tool's function is entered. This travels to the template, so it imports little."""

from __future__ import annotations

import json
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Entry:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.leading: tuple[object, ...] = ()  # a dispatcher's tool name, a built-in's setup
        self.passes = "keywords"  # or all the arguments as one "dict", or as JSON "text"
        self.info_parameter: str | None = None
        self.types: dict[str, Any] = {}  # the parameters whose type is not plain JSON
        self.fields: dict[str, Any] = {}  # the parameters whose default is a pydantic Field
        self.module_state: dict[tuple[str, str], object] = {}  # plain globals, as the host has them
        self.preload: tuple[str, ...] = ()
        # A built-in tool's own steps, which get `leading`: once, and before each worker's call.
        self.preparation: Callable[..., object] | None = None
        self.warm_up: Callable[..., object] | None = None
        self._converters: dict[str, Callable[[Any], Any]] = {}

    def prepare(self) -> None:
        """Do the work that every call would otherwise repeat."""
        for module in self.preload:
            __import__(module)
        for (module, name), value in self.module_state.items():
            __import__(module)
            scope = vars(sys.modules[module])
            if type(scope.get(name)) is not type(value) or scope.get(name) != value:
                scope[name] = value
        if self.preparation:
            self.preparation(*self.leading)
        if self.info_parameter:
            __import__("sandbox.models")
        if self.types:
            from pydantic import TypeAdapter

            self._converters = {n: TypeAdapter(t).validate_python for n, t in self.types.items()}

    def dummy(self) -> Entry:
        """Goes through the motions of a call, with no effect. A user's function is never tried."""
        dummy = Entry(self.warm_up or (lambda *_: [1, "text"]))
        dummy.leading = self.leading
        return dummy

    def __call__(self, arguments: dict[str, Any], info: list[Any]) -> Any:
        value = self._call(arguments, info)
        return (
            _settled(value)
            if hasattr(type(value), "__await__") or hasattr(type(value), "__aiter__")
            else value
        )

    def _call(self, arguments: dict[str, Any], info: list[Any]) -> Any:
        keywords = {}
        if self.info_parameter:
            from sandbox.models import CallInfo

            keywords[self.info_parameter] = CallInfo(*info[:4])
        if self.passes != "keywords":
            whole = arguments if self.passes == "dict" else json.dumps(arguments)
            return self.function(*self.leading, whole, **keywords)
        for name, convert in self._converters.items():
            if arguments.get(name) is not None:
                arguments[name] = convert(arguments[name])
        for name in self.fields.keys() - arguments.keys():
            arguments[name] = self.fields[name].get_default(call_default_factory=True)
        return self.function(*self.leading, **arguments, **keywords)


async def _settled(value: Any) -> Any:
    """Awaits until there is a result. What an async generator yields becomes a list."""
    while hasattr(type(value), "__await__"):
        value = await value
    return [item async for item in value] if hasattr(type(value), "__aiter__") else value


def decorated(module: str, name: str) -> Any:
    """The function behind `@tool`, which took over its name in the module."""
    __import__(module)
    return getattr(sys.modules[module], name).function
