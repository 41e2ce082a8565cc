"""Drafts a policy from an agent's script or package, by reading it. Nothing of it is run."""

import ast
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from sandbox.errors import PolicyError
from sandbox.onboarding.draft_needs import Needs, Reader
from sandbox.redaction import looks_secret
from sandbox.registry.declared import declared
from sandbox.registry.environment import MACHINE
from sandbox.registry.secrets import read_dotenv
from sandbox.registry.source_code import SourceCode
from sandbox.registry.sources import search

_SECRET = re.compile(r"(^|_)(API)?(KEY|TOKEN|SECRET|PASS|PASSWORD|PASSWD)(_ID)?$", re.IGNORECASE)
_NOT_SENT_AS_IT_IS = re.compile(r"^AWS_|SIGNING|WEBHOOK|CLIENT_SECRET|PASS|_(URL|URI|DSN)$")
_NOWHERE = "unused.invalid"

_HEADER = """\
# Drafted from {source}. Each tool runs confined, with only what is granted here.
# Read it through: a grant that the code's text does not show must be added by hand.
version: 1
limits: {{timeout: 30s, memory: 512MB}}
budget: {{calls: 100}}
"""


def draft(target: Path, folder: Path) -> str:
    """`folder` is where the policy will be."""
    target = target.resolve()
    source = SourceCode(dict(search(str(target.parent))) | _script(target))
    own = [name for name in sorted(source.files) if name.partition(".")[0] == target.stem]
    tools = _tools(
        source, [name for name in own if "test" not in name.rpartition(".")[2].split("_")]
    )
    if not tools:
        raise PolicyError(
            f"{target.name} has no decorated tool, and no list of tools or definitions."
        )
    values = {**read_dotenv(folder / ".env"), **os.environ}
    reader = Reader(source, values)
    needs = {name: reader.needs(*place) for name, place in tools.items()}

    homes = sorted({module for module, _ in tools.values()})
    imported = source.with_imports(homes, late=False)
    # A script's top level does not run again. Its tools take what they use with them.
    at_start = source.variables_at_import(
        imported - {target.stem} if target.is_file() else imported
    )
    # The model's key is never granted by a guess.
    confined = [each for each in needs.values() if not each.uses_model]
    variables = at_start.union(*(each.variables for each in confined))
    variables = {name for name in variables if not MACHINE.fullmatch(name)}
    secrets = {n for n in variables if _SECRET.search(n) or looks_secret(n, values.get(n, ""))}
    bound = {name: hosts for name in sorted(secrets) if (hosts := _hosts(name, confined, values))}

    lines = []
    if target.is_dir():
        base = Path(os.path.relpath(target.parent, folder))
        lines.append(f"import: {_list(str(base / module) for module in homes)}")
    if settings := variables - secrets:
        lines.append(f"settings: {_list(settings)}")
    if bound:
        lines.append("credentials:  # tools see placeholders; each value goes only to these hosts")
        lines += [f"  {name}: {_list(hosts)}" for name, hosts in bound.items()]
    lines += ["", "tools:"]
    for name, each in needs.items():
        lines.append(f"  {name if name.isidentifier() else json.dumps(name)}:")
        lines += [f"    {line}" for line in _grants(each, secrets)]
    return _HEADER.format(source=json.dumps(target.name)) + "".join(f"{line}\n" for line in lines)


def _script(target: Path) -> dict[str, str]:
    if target.is_dir():
        return {
            f"{target.name}.{name}".removesuffix(".__init__"): f for name, f in search(str(target))
        }
    try:
        ast.parse(target.read_bytes(), target.name)
    except (OSError, SyntaxError) as error:
        raise PolicyError(f"{target.name} cannot be read as Python: {error}") from None
    return {target.stem: str(target)}


def _tools(source: SourceCode, modules: list[str]) -> dict[str, tuple[str, ast.AST]]:
    """A list may hold a tool under its variable's name, while its decorator gives it another."""
    found = {name: (m, node) for m in modules for name, node in declared(source.tree(m)).items()}
    named = {getattr(node, "name", None): name for name, (_, node) in found.items()}
    for node in (node for module in modules for node in source.tree(module).body):
        match node:
            case ast.Assign([ast.Name(variable)], ast.Call(ast.Name(kind))) if kind in named:
                named[variable] = named[kind]
    return {name: place for name, place in found.items() if named.get(name, name) == name}


def _hosts(secret: str, tools: list[Needs], values: Mapping[str, str]) -> set[str]:
    """Where a secret is sent, or nothing if the tools that use it must hold it themselves."""
    users = [each for each in tools if secret in each.variables]
    if not users:  # it is only read when a module loads
        return {_NOWHERE}
    if (
        _NOT_SENT_AS_IT_IS.search(secret)
        or re.search(r"://|^\s*\{", values.get(secret, ""))
        or any(each.signs for each in users)
    ):
        return set()
    hosts = set.intersection(*(each.hosts for each in users))
    return {host for host in hosts if secret.partition("_")[0].lower() in host} or hosts


def _grants(needs: Needs, secrets: set[str]) -> Iterator[str]:
    if needs.uses_model:
        yield from ("default: ask", "# It uses the model's client, which needs: runs_in: host")
        return
    own = needs.variables & secrets
    yield f"default: {'ask' if needs.hosts or own else 'allow'}"
    if needs.hosts:
        yield f"network: {_list(needs.hosts)}"
    if own:
        yield f"secrets: {_list(own)}"
    if needs.uses_files:
        yield "# It uses files. Grant their folders: files: {read: [...], write: [...]}"


def _list(items: Iterable[str]) -> str:
    return json.dumps(sorted(items))
