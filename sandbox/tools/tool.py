"""A function that a model may call. Workers import this, so the heavy parts load late."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MethodType
from typing import Any, overload

from sandbox.errors import ToolError


class Tool[**P, R]:
    """Whatever is left out comes from the function's name, type hints and docstring."""

    def __init__(
        self,
        function: Callable[P, R],
        schema: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        description: str | None = None,
    ) -> None:
        self.function = function
        self.schema = schema
        inner = function.func if isinstance(function, partial) else function
        self.name: str = name or getattr(inner, "__name__", type(inner).__name__)
        self.description = description
        self.dispatches = False  # the function serves many tools, and takes the name first
        self.takes_dict = False  # the function takes all the arguments as one value
        self.source: object = None  # the framework's tool that this was made of
        self.unsupported: list[str] = []  # that tool's own checks, which would not be applied

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function directly, with no gate."""
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Tool[..., R]:
        """`@tool` on a method: the tool of an instance is bound to it."""
        if instance is None:
            return self
        bound = MethodType(self.function, instance)
        return Tool(bound, self.schema, name=self.name, description=self.description)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @staticmethod
    def from_openai(
        definitions: Iterable[Mapping[str, Any]],
        functions: Mapping[str, Callable[..., Any]] | Callable[..., Any],
    ) -> list[Tool[..., Any]]:
        """Tools from a `tools=` list, with a dict of functions or one `f(name, arguments)`."""
        tools = []
        for entry in definitions:
            definition = entry.get("function", entry)
            name = definition.get("name")
            if not name:
                raise ToolError(f"This tool definition has no name: {str(entry)[:200]}")
            function = functions.get(name) if isinstance(functions, Mapping) else functions
            if function is None:
                raise ToolError(f"Tool {name!r} has a definition but no function.")
            schema = definition.get("parameters") or {"type": "object", "properties": {}}
            made = Tool(function, schema, name=name, description=definition.get("description"))
            made.dispatches = made.takes_dict = not isinstance(functions, Mapping)
            tools.append(made)
        return tools


@overload
def tool[**P, R](function: Callable[P, R], /) -> Tool[P, R]: ...
@overload
def tool[**P, R](
    *, name: str | None = None, description: str | None = None
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
) -> Any:
    """Make a tool of a function. Its schema comes from the type hints and the docstring."""
    make = partial(Tool, name=name, description=description)
    return make if function is None else make(function)
