"""Drafts a policy from an agent's script, by reading it. The script is never run."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path

from sandbox.errors import PolicyError

_HOST = re.compile(r"https?://([A-Za-z0-9.-]+\.[A-Za-z0-9]+(?::\d+)?)(?:[/?]|$)")
_READS_VARIABLE = ("os.getenv", "getenv", "os.environ.get", "environ.get", "os.environ", "environ")
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS", re.IGNORECASE)
_MODEL_CLIENT = re.compile(r"(OpenAI|Anthropic)$")
_FILE_CALLS = {"open", "read_text", "write_text", "listdir", "glob", "remove", "unlink"}

_HEADER = """\
# Drafted from {script}. Each tool runs confined, with only what is granted here.
# Read it through: a grant that the script's text does not show must be added by hand.
version: 1
limits: {{timeout: 30s, memory: 512MB}}
budget: {{calls: 100}}

tools:
"""


def draft(script: Path) -> str:
    try:
        tree = ast.parse(script.read_bytes(), script.name)
    except (OSError, SyntaxError) as error:
        raise PolicyError(f"{script} cannot be read as Python: {error}") from None
    definitions = dict(_top_level(tree))
    tools = dict(_tools(tree))
    if not tools:
        raise PolicyError(f"{script} has no @tool function and no list of tool definitions.")
    entries = (
        _entry(name, list(_reachable(start, definitions, set()))) for name, start in tools.items()
    )
    return _HEADER.format(script=json.dumps(script.name)) + "".join(entries)


def _top_level(tree: ast.Module) -> Iterator[tuple[str, ast.AST]]:
    for node in tree.body:
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name, node
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                yield name, value or node


def _tools(tree: ast.Module) -> Iterator[tuple[str, ast.AST]]:
    """Each tool's name, and the expression that leads to its code."""
    tables = [_table(node) for node in ast.walk(tree) if isinstance(node, ast.Dict)]
    functions: dict[object, ast.AST] = {
        key: value
        for table in tables
        for key, value in table.items()
        if isinstance(value, ast.Name | ast.Lambda)
    }
    functions |= _dispatched(tree)
    for table in tables:
        name = table.get("name")
        if isinstance(name, ast.Constant) and table.keys() & {"parameters", "description"}:
            yield str(name.value), functions.get(str(name.value), ast.Name(str(name.value)))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            for decorator in map(ast.unparse, node.decorator_list):
                if re.match(r"(\w+\.)?tool\b", decorator):
                    named = re.search(r"\bname='([^']+)'", decorator)
                    yield named[1] if named else node.name, node


def _dispatched(tree: ast.Module) -> Iterator[tuple[object, ast.AST]]:
    """The branches of a dispatcher, by the name that each tests for."""
    for node in ast.walk(tree):
        match node:
            case ast.If(ast.Compare(_, [ast.Eq()], [ast.Constant(name)]), body) | ast.match_case(
                ast.MatchValue(ast.Constant(name)), _, body
            ):
                yield name, ast.Module(body, [])


def _table(node: ast.Dict) -> dict[object, ast.expr]:
    pairs = zip(node.keys, node.values, strict=True)
    return {key.value: value for key, value in pairs if isinstance(key, ast.Constant)}


def _reachable(
    start: ast.AST, definitions: dict[str, ast.AST], seen: set[str]
) -> Iterator[ast.AST]:
    for node in ast.walk(start):
        yield node
        if isinstance(node, ast.Name) and node.id in definitions and node.id not in seen:
            seen.add(node.id)
            yield from _reachable(definitions[node.id], definitions, seen)


def _entry(name: str, nodes: list[ast.AST]) -> str:
    hosts, variables, uses_files, uses_model = set(), set(), False, False
    for node in nodes:
        match node:
            case ast.Constant(str(text)) if found := _HOST.match(text):
                hosts.add(found[1].lower())
            case ast.Call(client) if _MODEL_CLIENT.search(ast.unparse(client)):
                uses_model = True
            case ast.Call(source, [ast.Constant(str(key)), *_]) | ast.Subscript(
                source, ast.Constant(str(key))
            ) if ast.unparse(source) in _READS_VARIABLE:
                variables.add(key)
            case ast.Call(ast.Name(called) | ast.Attribute(attr=called)) if called in _FILE_CALLS:
                uses_files = True
    if uses_model:  # the model's key is never granted by a guess
        lines = ["default: ask", "# It uses the model's client, which needs: runs_in: host"]
    else:
        lines = _grants(sorted(hosts), sorted(variables), uses_files)
    key = name if name.isidentifier() else json.dumps(name)
    return f"  {key}:\n" + "".join(f"    {line}\n" for line in lines)


def _grants(hosts: list[str], variables: list[str], uses_files: bool) -> list[str]:
    secrets = [name for name in variables if _SECRET.search(name)]
    lines = [f"default: {'ask' if hosts or secrets else 'allow'}"]
    if hosts:
        lines.append(f"network: {json.dumps(hosts)}")
    if secrets:
        lines.append(f"secrets: {json.dumps(secrets)}")
    if settings := [name for name in variables if name not in secrets]:
        lines.append(f"# It reads these variables. Set them under env: {json.dumps(settings)}")
    if uses_files:
        lines.append("# It uses files. Grant their folders: files: {read: [...], write: [...]}")
    return lines
