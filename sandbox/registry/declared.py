"""Finds the tools that a file declares, by reading it. The file is never run."""

import ast
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sandbox.registry.source_code import SourceCode
from sandbox.tools.tool import Tool

_DECORATOR = re.compile(r"(\w+\.)*(tool|function_tool|tool_plain|Tool)\b")
_NAMED = re.compile(r"(?:\(|\bname=|\bname_override=|^name(?:: str)? = )'([\w.-]+)'")

log = logging.getLogger(__name__)


def declared(tree: ast.Module) -> dict[str, ast.AST]:
    """Each tool's name, with the node that leads to its code."""
    return dict([*_listed(tree), *_defined(tree), *_decorated(tree)])


def stand_in(name: str, folder: Path) -> Tool[..., Any] | None:
    """For checking a policy whose tool a script in `folder` passes to the Executor."""
    source = SourceCode({file.stem: str(file) for file in folder.glob("*.py")})
    for module, file in source.files.items():
        if name in declared(source.tree(module)):
            log.warning(
                "%s is declared in %s, so its arguments are not checked here.",
                name,
                Path(file).name,
            )
            schema = {"type": "object", "additionalProperties": True}
            return Tool(lambda **_: None, schema, name=name)
    return None


def _listed(tree: ast.Module) -> Iterator[tuple[str, ast.AST]]:
    """The members of `TOOLS = [...]` and `tools=[...]`."""
    for node in ast.walk(tree):
        match node:
            case (
                ast.Assign([ast.Name(label)], ast.List(members) | ast.Tuple(members))
                | ast.AnnAssign(ast.Name(label), _, ast.List(members) | ast.Tuple(members))
                | ast.keyword(str(label), ast.List(members))
            ) if label.lower().endswith("tools"):
                for member in members:
                    match member:
                        case ast.Name(name) | ast.Attribute(attr=name):
                            yield name, member
                        case ast.Call(_, [ast.Name(name) | ast.Attribute(attr=name), *_]):
                            yield _name_in(member) or name, member


def _defined(tree: ast.Module) -> Iterator[tuple[str, ast.AST]]:
    """Definitions as a provider takes them, with a table of functions or a dispatcher."""
    tables = [_table(node) for node in ast.walk(tree) if isinstance(node, ast.Dict)]
    functions: dict[object, ast.AST] = {
        key: value
        for table in tables
        for key, value in table.items()
        if isinstance(value, ast.Name | ast.Lambda)
    }
    for node in ast.walk(tree):
        match node:
            case ast.If(ast.Compare(_, [ast.Eq()], [ast.Constant(key)]), body) | ast.match_case(
                ast.MatchValue(ast.Constant(key)), _, body
            ):
                functions[key] = ast.Module(body, [])
    for table in tables:
        name = table.get("name")
        if isinstance(name, ast.Constant) and table.keys() & {
            "parameters",
            "input_schema",
            "description",
        }:
            yield str(name.value), functions.get(str(name.value), ast.Name(str(name.value)))


def _decorated(tree: ast.Module) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for decorator in node.decorator_list:
                if _DECORATOR.match(ast.unparse(decorator)):
                    yield _name_in(decorator) or node.name, node
        if isinstance(node, ast.ClassDef) and "BaseTool" in map(ast.unparse, node.bases):
            fields = (each for each in node.body if isinstance(each, ast.Assign | ast.AnnAssign))
            yield from (
                (name, node)
                for f in fields
                if ast.unparse(f).startswith("name")
                if (name := _name_in(f))
            )


def _name_in(node: ast.AST) -> str | None:
    return found[1] if (found := _NAMED.search(ast.unparse(node))) else None


def _table(node: ast.Dict) -> dict[object, ast.expr]:
    pairs = zip(node.keys, node.values, strict=True)
    return {key.value: value for key, value in pairs if isinstance(key, ast.Constant)}
