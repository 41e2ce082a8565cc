"""Reads the project's code without running it: what it imports, and which variables it reads."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

_READS_VARIABLE = re.compile(r"(os\.)?(getenv|environ(\.get|\.setdefault)?)")
_NOT_AT_IMPORT = re.compile(r"__name__ == '__main__'|(\w+\.)?TYPE_CHECKING")


class SourceCode:
    """`files` has the file of each of the project's modules."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.files = {name: file for name, file in files.items() if file.endswith(".py")}
        self.tree = cache(self._parse)
        self._imports = cache(self._imported_by)
        self._functions = cache(self._functions_by_line)

    def origin(self, module: str, node: ast.ImportFrom) -> str:
        """The module that a `from` names, or nothing if its dots lead out of the package."""
        is_package = self.files[module].endswith("__init__.py")
        package = module if is_package else module.rpartition(".")[0]
        if node.level > len(package.split(".")) * bool(package):
            return ""
        return resolve_name("." * node.level + (node.module or ""), package)

    def with_imports(self, modules: Iterable[str], *, late: bool) -> set[str]:
        """With all of the project that they import; if `late`, also inside functions."""
        found: set[str] = set()
        waiting = list(modules)
        for module in waiting:
            if module and module not in found:
                found.add(module)
                waiting += [module.rpartition(".")[0], *self._imports(module, late)]
        return found & self.files.keys()

    def function(self, module: str, code: CodeType) -> list[ast.AST]:
        found = self._functions(module).get(code.co_firstlineno)
        return list(ast.walk(found)) if found else []

    def settings_classes(self, modules: Iterable[str]) -> dict[str, dict[str, str]]:
        """For each class of pydantic-settings, the variable of each field, in capitals."""
        return {
            node.name: dict(_fields(node))
            for module in modules
            for node in self.tree(module).body
            if isinstance(node, ast.ClassDef)
            if any(ast.unparse(base).endswith("BaseSettings") for base in node.bases)
        }

    def variables_at_import(self, modules: Collection[str]) -> set[str]:
        nodes = [node for module in modules for node in at_import(self.tree(module))]
        classes = self.settings_classes(modules)
        fields = {name for made in called(nodes) for name in classes.get(made, {}).values()}
        return fields | set(variables_read(nodes))

    def _parse(self, module: str) -> ast.Module:
        try:
            return ast.parse(Path(self.files[module]).read_bytes())
        except KeyError, OSError, SyntaxError, ValueError:
            return ast.Module([], [])  # the tool's own import will say so

    def _imported_by(self, module: str, late: bool) -> list[str]:
        names: list[str] = []
        for node in (ast.walk if late else at_import)(self.tree(module)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                names += [f"{self.origin(module, node)}.{alias.name}" for alias in node.names]
        return names

    def _functions_by_line(self, module: str) -> dict[int, ast.AST]:
        found = (n for n in ast.walk(self.tree(module)) if isinstance(n, FUNCTIONS[:2]))
        return {min(n.lineno for n in (node, *node.decorator_list)): node for node in found}


def at_import(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes that run when a module is imported."""
    yield node
    is_skipped = isinstance(node, ast.If) and _NOT_AT_IMPORT.fullmatch(ast.unparse(node.test))
    if not is_skipped and not isinstance(node, FUNCTIONS):
        for child in ast.iter_child_nodes(node):
            yield from at_import(child)


def variables_read(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Call(source, [ast.Constant(str(name)), *_]) | ast.Subscript(
                source, ast.Constant(str(name)), ast.Load()
            ) if _READS_VARIABLE.fullmatch(ast.unparse(source)):
                yield name


def called(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name)):
                yield name


def _fields(settings: ast.ClassDef) -> Iterator[tuple[str, str]]:
    prefix = re.search(r"\benv_prefix'?(?: ?= ?|: )'(\w*)'", ast.unparse(settings))
    for node in settings.body:
        match node:
            case ast.AnnAssign(ast.Name(name), hint) if "ClassVar" not in ast.unparse(hint):
                alias = re.search(r"\b(?:validation_)?alias=(?:\w+\()?'(\w+)'", ast.unparse(node))
                yield name, (alias[1] if alias else (prefix[1] if prefix else "") + name).upper()
