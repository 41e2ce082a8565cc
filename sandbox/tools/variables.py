"""The variables that a tool's function names, directly or through its helpers."""

import dis
import inspect
import sys
from collections.abc import Collection, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from sandbox.tools.tool import Tool


class Variable(NamedTuple):
    name: str
    value: object
    module: str | None = None  # set if it does not travel, since this module is imported anew


def named_by(function: object, project: Collection[str]) -> list[Variable]:
    """Innermost first. Of imported modules, only those in `project` are followed."""
    seen: set[int] = set()

    def walk(value: object) -> Iterator[Variable]:
        if id(value) not in seen:
            seen.add(id(value))
            for variable in _held_by(value, project):
                if variable.module is None or callable(variable.value):
                    yield from walk(variable.value)
                if variable.name:
                    yield variable

    return list(walk(function))


def imported_late(function: object, project: Collection[str]) -> set[str]:
    """The top-level modules that it, or a helper, imports only when it is called."""
    functions = [function, *(variable.value for variable in named_by(function, project))]
    steps = (s for f in functions if hasattr(f, "__code__") for s in instructions(f.__code__))
    return {step.argval.partition(".")[0] for step in steps if step.opname == "IMPORT_NAME"}


def is_imported(function: object) -> bool:
    module = getattr(function, "__module__", None)
    return module != "__main__" and module in sys.modules


def _held_by(value: object, project: Collection[str]) -> Iterator[Variable]:
    if isinstance(value, Tool):
        yield Variable("", value.function)
    elif isinstance(value, partial):
        yield from (Variable(*pair) for pair in [("", value.func), *value.keywords.items()])
    elif isinstance(value, MethodType):
        fields = getattr(value.__self__, "__dict__", {}).items()
        yield from (Variable(*pair) for pair in [("", value.__func__), *fields])
    elif isinstance(value, dict):
        for key, held in value.items():
            if callable(held) or isinstance(held, str | dict):
                yield Variable(str(key) if isinstance(held, str) else "", held)
    elif isinstance(value, FunctionType):
        yield from _in_function(value, project)
    if callable(value) and (inner := inspect.getattr_static(value, "__wrapped__", None)):
        yield Variable("", inner)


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
            is_project_module = isinstance(held, ModuleType) and held.__name__ in project
            if is_project_module and following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                name = following.argval
                if name in vars(held):
                    yield Variable(name, vars(held)[name], held.__name__)
    if travels:
        yield from (Variable(*pair) for pair in inspect.getclosurevars(function).nonlocals.items())


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)
