"""How a tool's function is entered. This travels to the template, so it imports little."""

import json
import sys
from types import SimpleNamespace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class Entry:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.leading: tuple[object, ...] = ()  # a dispatcher's tool name, a built-in's setup
        self.whole: str | None = None  # the parameter that takes all the arguments as one value
        self.as_text = False  # whether that value is JSON text
        self.positional: list[str] = []  # the parameters that cannot be passed by name
        self.aliases: dict[str, str] = {}  # the parameters that the schema knows by another name
        self.info_parameter: str | None = None
        self.context_parameter: str | None = None  # takes a framework's context
        self.types: dict[str, Any] = {}  # the parameters whose type is not plain JSON
        self.defaults: dict[
            str, Any
        ] = {}  # those that Python would not fill in, as pydantic Fields
        # Globals, and their attributes, as the host has them.
        self.module_state: dict[tuple[str, ...], object] = {}
        self.preload: tuple[str, ...] = ()
        # A built-in tool's own steps, which get `leading`: once, and before each worker's call.
        self.preparation: Callable[..., object] | None = None
        self.warm_up: Callable[..., object] | None = None
        self._converters: dict[str, Callable[[str], Any]] = {}

    def prepare(self) -> None:
        """Do the work that every call would otherwise repeat."""
        for module in self.preload:
            __import__(module)
        for (module, *path, name), value in self.module_state.items():
            scope = vars(imported(module, *path))
            if type(scope.get(name)) is not type(value) or scope.get(name) != value:
                scope[name] = value
        if self.preparation:
            self.preparation(*self.leading)
        if self.info_parameter:
            __import__("sandbox.models")
        if self.types:
            from pydantic import TypeAdapter

            from sandbox.tools.hints import for_pydantic

            for name, hint in self.types.items():
                self._converters[name] = TypeAdapter(for_pydantic(hint)).validate_json

    def dummy(self) -> Entry:
        """Goes through the motions of a call, with no effect. A user's function is never tried."""
        dummy = Entry(self.warm_up or (lambda *_: [1, "text"]))
        dummy.leading = self.leading
        return dummy

    def __call__(self, arguments: dict[str, Any], info: list[Any]) -> Any:
        keywords = self._keywords(arguments, info)
        check = _watch(keywords[self.context_parameter]) if self.context_parameter else None
        value = self.function(*self.leading, *map(keywords.pop, self.positional), **keywords)
        if hasattr(type(value), "__await__") or hasattr(type(value), "__aiter__"):
            return _settled(value, check)
        return check(value) if check else value

    def _keywords(self, arguments: dict[str, Any], info: list[Any]) -> dict[str, Any]:
        if self.whole:
            arguments = {self.whole: json.dumps(arguments) if self.as_text else arguments}
        if self.aliases:
            arguments = {self.aliases.get(name, name): value for name, value in arguments.items()}
        if self.context_parameter:
            arguments[self.context_parameter] = info[2]
        for name, convert in self._converters.items():
            if arguments.get(name) is not None:
                arguments[name] = convert(json.dumps(arguments[name]))
        for name in self.defaults.keys() - arguments.keys():
            arguments[name] = self.defaults[name].get_default(call_default_factory=True)
        if self.context_parameter:
            known = arguments[self.context_parameter]
            arguments[self.context_parameter] = SimpleNamespace(
                context=known, deps=known, tool_call_id=info[0], run_id=info[1]
            )
        if self.info_parameter:
            from sandbox.models import CallInfo

            arguments[self.info_parameter] = CallInfo(*info[:4])
        return arguments


def _watch(given: SimpleNamespace) -> Callable[[Any], Any]:
    """Frameworks let a tool leave things in its context for later calls, which would be lost."""
    from copy import deepcopy

    before = deepcopy(given)

    def check(value: Any) -> Any:
        if given != before:
            raise RuntimeError(
                "The tool ran, but its change to the context was not kept: a run's context is "
                "fixed. The tool must keep what later calls need in a file or a database."
            )
        return value

    return check


async def _settled(value: Any, check: Callable[[Any], Any] | None) -> Any:
    """Awaits until there is a result. What an async generator yields becomes a list."""
    while hasattr(type(value), "__await__"):
        value = await value
    if hasattr(type(value), "__aiter__"):
        value = [item async for item in value]
    return check(value) if check else value


def imported(module: str, *path: str) -> Any:
    __import__(module)
    value = sys.modules[module]
    for name in path:
        value = getattr(value, name)
    return value


def decorated(module: str, name: str) -> Any:
    """The function behind a decorator that made a tool of it, and took over its name."""
    from sandbox.tools.tool import Tool

    value = imported(module, name)
    if not issubclass(type(value), Tool):
        from sandbox.tools.frameworks import as_tool  # this one makes each worker larger

        value = as_tool(value)
    return value.function
