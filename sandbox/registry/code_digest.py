"""A digest of a tool's code, so that an approval does not outlive an edit.

It covers the function and whatever of the project it reaches: decorators, helpers, classes and
constants. Comments, docstrings and the rest of the file do not count. Nor do values that are
computed at run time, since two processes of one application must agree.
"""

import ast
import hashlib
import inspect
from collections.abc import Iterable, Iterator
from copy import copy
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from sandbox.registry.source_code import SourceCode
from sandbox.tools.variables import instructions

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCALARS = (str, bytes, int, float, bool, type(None))


class _Global(NamedTuple):
    module: str
    name: str  # "*" stands for all of them


class CodeDigests:
    def __init__(self, source: SourceCode) -> None:
        self._code, self._files = source, source.files
        self._statements: dict[str, dict[str, list[ast.stmt]]] = {}

    def of(self, function: object) -> str:
        facts: set[str] = set()
        seen: dict[object, object] = {}  # keeps each object alive, so that no id is used twice
        waiting = [function]
        while waiting:
            item = waiting.pop()
            key = item if isinstance(item, _Global) else id(item)
            if type(item) is str:
                facts.add(item)
            elif key not in seen:
                seen[key] = item
                waiting += self._source(item) if isinstance(item, _Global) else self._object(item)
        return hashlib.sha256(ascii(sorted(facts)).encode()).hexdigest()

    def _object(self, value: Any) -> Iterator[object]:
        """Gives facts as text, and anything else for `of` to follow. So does `_source`."""
        kind = type(value)
        if kind is FunctionType:
            yield from self._function(value)
        elif kind is MethodType:
            yield from (value.__func__, type(value.__self__))
        elif issubclass(kind, partial):
            yield from (value.func, *_bound([*enumerate(value.args), *value.keywords.items()]))
        elif kind in (dict, list, tuple):
            yield from filter(callable, value.values() if kind is dict else value)
        elif issubclass(kind, type):
            if self._is_ours(value.__module__):
                yield _Global(value.__module__, value.__name__)
                yield from (*value.__bases__, dict(vars(value)))
        elif kind is not ModuleType:
            yield kind
        # A decorator may keep the function in any attribute of the object that it returns.
        if callable(value) and not issubclass(kind, type):
            names = ("__wrapped__", "func", "function", "fn")
            yield [inspect.getattr_static(value, name, None) for name in names]

    def _function(self, function: FunctionType) -> Iterator[object]:
        code, scope = function.__code__, function.__globals__
        module, steps = scope.get("__name__", ""), list(instructions(code))
        yield ascii([(step.opname, _operand(step.argval)) for step in steps])
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        held: list[tuple[object, object]]
        held = [(name, cell.cell_contents) for name, cell in cells if cell != CellType()]
        if not self._is_ours(module):
            yield [value for _, value in held]
            return
        held += [*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items()]
        named = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & scope.keys()
        if module in self._files:
            yield from (_Global(module, name) for name in (code.co_qualname, *named))
            yield from (scope[name] for name in named if type(scope[name]) is not str)
        else:  # a notebook has no source, so the values stand for it
            held += [(name, scope[name]) for name in named]
        yield from _bound(held)

    def _source(self, wanted: _Global) -> Iterator[object]:
        module, name = wanted
        if module not in self._files:
            return
        if module not in self._statements:
            self._statements[module] = by_name(self._code.tree(module))
        statements = self._statements[module]
        if name == "*":
            yield from (_Global(module, each) for each in statements if each != "*")
        for statement in statements.get(name) or statements.get("*", []):
            yield ast.dump(statement)
            for node in ast.walk(statement):
                if isinstance(node, ast.Name):
                    yield _Global(module, node.id)
                elif isinstance(node, ast.Import | ast.ImportFrom):
                    yield from self._imported(module, node, name)

    def _imported(
        self, module: str, node: ast.Import | ast.ImportFrom, wanted: str
    ) -> Iterator[_Global]:
        if isinstance(node, ast.Import):
            yield from (_Global(alias.name, "*") for alias in node.names)
        elif origin := self._code.origin(module, node):
            for alias in node.names:
                yield _Global(origin, wanted if alias.name == "*" else alias.name)
                yield _Global(f"{origin}.{alias.name}", "*")

    def _is_ours(self, module: str) -> bool:
        return module == "__main__" or module in self._files


def _operand(value: object) -> object:
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return None if isinstance(value, CodeType) else value


def _bound(pairs: Iterable[tuple[object, object]]) -> Iterator[object]:
    return (ascii(pair) if type(pair[1]) in _SCALARS else pair[1] for pair in pairs)


def by_name(tree: ast.Module) -> dict[str, list[ast.stmt]]:
    """A file's top-level statements, less their descriptions, under each name that they set."""
    for node in ast.walk(tree):
        if isinstance(node, _DEFINITIONS) and ast.get_docstring(node) is not None:
            del node.body[0]
        for decorator in getattr(node, "decorator_list", ()):
            if isinstance(decorator, ast.Call):
                decorator.keywords = [k for k in decorator.keywords if k.arg != "description"]
    found: dict[str, list[ast.stmt]] = {}
    for whole in tree.body:
        statements: list[Any] = [whole]
        if isinstance(whole, ast.Import | ast.ImportFrom):
            statements = [_importing_only(alias, whole) for alias in whole.names]
        for statement in statements:
            for name in set(_names_set(statement)):
                found.setdefault(name, []).append(statement)
    return found


def _importing_only(alias: ast.alias, statement: ast.Import | ast.ImportFrom) -> ast.stmt:
    part = copy(statement)
    part.names = [alias]
    return part


def _names_set(node: ast.AST, changed: bool = False) -> Iterator[str]:
    """`RATES["eu"] = 2` and `RATES.update(...)` count as setting RATES."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield node.asname or node.name.partition(".")[0]
    elif isinstance(node, ast.Name | ast.Attribute | ast.Subscript):
        changed = changed or not isinstance(node.ctx, ast.Load)
        if not isinstance(node, ast.Name):
            yield from _names_set(node.value, changed)
        elif changed:
            yield node.id
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        yield from _names_set(node.value.func, isinstance(node.value.func, ast.Attribute))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_set(child)
