"""The variables that a tool's function names, directly or through its helpers."""

import dis
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from sandbox.tools.tool import Tool


class Variable(NamedTuple):
    name: str
    value: object
    module: str | None = None  # set if it does not travel, since this module is imported anew


def named_by(
    function: object, project: Collection[str], stays: Callable[[object], bool] = lambda _: False
) -> list[Variable]:
    """Innermost first. It looks into the modules of `project`, and no object that `stays`."""
    seen: dict[int, object] = {}  # keeps each object alive, so that no id is used twice

    def walk(value: object) -> Iterator[Variable]:
        if id(value) not in seen:
            seen[id(value)] = value
            for variable in _held_by(value, project, stays):
                if variable.module is None or callable(variable.value):
                    yield from walk(variable.value)
                yield variable

    return list(walk(function))


def functions_of(function: object, project: Collection[str]) -> list[FunctionType]:
    """The user's functions that a call may reach. The outermost comes last."""
    reached = [*(variable.value for variable in named_by(function, project)), function]
    return [
        each
        for each in reached
        if type(each) is FunctionType and (each.__module__ in project or not is_imported(each))
    ]


def imported_late(functions: list[FunctionType]) -> set[str]:
    """The modules that they import only when they are called."""
    steps = (step for function in functions for step in instructions(function.__code__))
    return {step.argval for step in steps if step.opname == "IMPORT_NAME"}


def is_imported(function: object) -> bool:
    module = getattr(function, "__module__", None)
    return module != "__main__" and module in sys.modules


def _held_by(
    value: object, project: Collection[str], stays: Callable[[object], bool]
) -> Iterator[Variable]:
    if isinstance(value, Tool):
        yield Variable("", value.function)
    elif isinstance(value, partial):
        yield from (Variable("", held) for held in value.args)
        yield from (Variable(*pair) for pair in [*value.keywords.items(), ("", value.func)])
    elif isinstance(value, MethodType):
        owner = value.__self__
        if stays(owner):
            yield Variable("self", owner)
        else:
            yield from (Variable(*pair) for pair in getattr(owner, "__dict__", {}).items())
        yield from _methods(owner, value.__func__)
    elif isinstance(value, dict):
        for key, held in value.items():
            if callable(held) or isinstance(held, str | dict):
                yield Variable(str(key) if isinstance(held, str) else "", held)
    elif isinstance(value, FunctionType):
        yield from _in_function(value, project)
    if callable(value) and (inner := inspect.getattr_static(value, "__wrapped__", None)):
        yield Variable("", inner)
    elif (
        callable(value)
        and type(call := type(value).__call__) is FunctionType
        and not isinstance(value, Tool)
    ):
        yield Variable("", MethodType(call, value))


def _methods(owner: object, first: object) -> Iterator[Variable]:
    """A method, after the other methods of its class that it names, directly or not."""
    found = [first]
    for method in found:
        for name in getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ()):  # type: ignore[arg-type]
            other = inspect.getattr_static(type(owner), name, None)
            if type(other) is FunctionType and other not in found:
                found.append(other)
    return (Variable("", method) for method in reversed(found))


def _in_function(function: FunctionType, project: Collection[str]) -> Iterator[Variable]:
    travels = not is_imported(function) or "<" in function.__qualname__
    scope = function.__globals__
    home = None if travels else scope.get("__name__")
    if home and home not in project:
        return
    steps = list(instructions(function.__code__))
    for step, following in zip(steps, [*steps[1:], steps[-1]], strict=True):
        if step.opname == "LOAD_GLOBAL" and step.argval in scope:
            held = scope[step.argval]
            yield Variable(step.argval, held, home)
            name = following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""
            if type(held) is ModuleType and held.__name__ in project and name in vars(held):
                yield Variable(name, vars(held)[name], held.__name__)
            elif type(method := inspect.getattr_static(type(held), name, None)) is FunctionType:
                yield from _methods(held, method) if method.__module__ in project else ()
    if travels:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # the variable is not set
                yield Variable(name, cell.cell_contents)


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)
