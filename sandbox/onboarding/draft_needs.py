"""Works out from a tool's source which hosts, variables and files it needs."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

from sandbox.registry.code_digest import by_name
from sandbox.registry.source_code import FUNCTIONS, SourceCode, called, variables_read

_HOST = re.compile(r"https?://(?:[^/@]*@)?([\w.-]+\.\w+(?::\d+)?|localhost(?::\d+)?)(?:[/?]|$)")
_DATABASE = re.compile(r"(postgres|mysql|mariadb|redis|mongodb)[\w+]*://(?:.*@)?([\w.-]+)(:\d+)?")
_PORTS = {"postgres": 5432, "mysql": 3306, "mariadb": 3306, "redis": 6379, "mongodb": 27017}
_FILE_CALLS = {"open", "read_text", "write_text", "listdir", "glob", "remove", "unlink"}
_NEED_THE_KEY = {"boto3", "cryptography", "google", "hmac", "imaplib", "jwt", "msal", "smtplib"}
# Where a library connects, and what it reads for itself.
_LIBRARIES = {
    "stripe": ("api.stripe.com", ()),
    "slack_sdk": ("slack.com", ()),
    "github": ("api.github.com", ()),
    "twilio": ("api.twilio.com", ("TWILIO_ACCOUNT_SID", "TWILIO_AUTH_TOKEN")),
    "sendgrid": ("api.sendgrid.com", ("SENDGRID_API_KEY",)),
    "tavily": ("api.tavily.com", ("TAVILY_API_KEY",)),
    "boto3": (
        "*.amazonaws.com",
        (
            *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
            *("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL"),
        ),
    ),
}

_Place = tuple[str, ast.AST]  # a module, and a node in it


@dataclass
class Needs:
    hosts: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    uses_files: bool = False
    uses_model: bool = False
    signs: bool = False  # it computes with a key, so a placeholder would not do


class Reader:
    """`values` has the variables that are set here, for the hosts that they name."""

    def __init__(self, source: SourceCode, values: Mapping[str, str]) -> None:
        self._source, self._values = source, values
        self._statements = cache(lambda module: by_name(source.tree(module)))
        self._classes = source.settings_classes(source.files)

    def needs(self, module: str, start: ast.AST) -> Needs:
        needs, texts, libraries = Needs(), [], set()
        nodes = list(self._reached(module, start, needs))
        for node in nodes:
            match node:
                case ast.Constant(str(text)):
                    texts.append(text)
                case ast.ImportFrom(str(name), level=0) | ast.Import([ast.alias(name)]):
                    libraries.add(name.partition(".")[0])
        needs.variables |= set(variables_read(nodes))
        for text in [*texts, *(self._values.get(name, "") for name in needs.variables)]:
            if found := _HOST.match(text):
                needs.hosts.add(found[1].lower())
            elif found := _DATABASE.match(text):
                needs.hosts.add(found[2] + (found[3] or f":{_PORTS[found[1]]}"))
            needs.uses_files |= text.startswith("sqlite:///")
        for host, names in (_LIBRARIES[name] for name in libraries & _LIBRARIES.keys()):
            needs.hosts = needs.hosts or {host}
            needs.variables |= self._values.keys() & names
        calls = set(called(nodes))
        is_beside_code = any(isinstance(n, ast.Name) and n.id == "__file__" for n in nodes)
        is_package_data = is_beside_code and "." in module
        needs.uses_files |= bool(calls & _FILE_CALLS) and not is_package_data
        needs.uses_model = any(name.endswith(("OpenAI", "Anthropic")) for name in calls)
        needs.signs = bool(libraries & _NEED_THE_KEY)
        return needs

    def _reached(self, module: str, start: ast.AST, needs: Needs) -> Iterator[ast.AST]:
        """A member of a class or module counts once an attribute of that name is used."""
        waiting: list[_Place] = [(module, start)]
        seen: set[ast.AST] = set()
        used = {"_run", "_arun", "__init__", "__post_init__", "__call__"}
        unused: dict[str, list[_Place]] = defaultdict(list)
        fields: set[tuple[str, str]] = set()
        for home, node in waiting:
            if node in seen:
                continue
            seen.add(node)
            yield node
            if isinstance(node, ast.Attribute):
                used.add(node.attr)
                waiting += unused.pop(node.attr, ())
            if isinstance(node, ast.ClassDef):
                fields |= self._classes.get(node.name, {}).items()
            for name, place in self._next(home, node):
                (waiting if name is None or name in used else unused[name]).append(place)
        needs.variables |= {variable for name, variable in fields if name in used}

    def _next(self, module: str, node: ast.AST) -> Iterator[tuple[str | None, _Place]]:
        """Where a node leads, and the attribute that must be used for it to count, if any."""
        match node:
            case ast.Name(name):
                yield from ((None, (module, s)) for s in self._statements(module).get(name, ()))
            case ast.Import([alias]):
                yield from self._members(alias.name)
            case ast.ImportFrom(names=aliases):
                origin = self._source.origin(module, node)
                for alias in aliases:
                    yield None, (origin, ast.Name(alias.name))
                    yield from self._members(f"{origin}.{alias.name}")
            case ast.ClassDef(name) if name in self._classes:
                for member in node.body:
                    if isinstance(member, ast.AnnAssign):
                        attribute = ast.unparse(member.target)
                        if self._classes[name].get(attribute) not in self._values:
                            yield attribute, (module, member)  # for its default
            case ast.ClassDef():
                yield from ((None, (module, base)) for base in node.bases)
                for member in node.body:
                    yield (
                        member.name if isinstance(member, FUNCTIONS[:2]) else None,
                        (module, member),
                    )
            case _:
                yield from ((None, (module, child)) for child in ast.iter_child_nodes(node))

    def _members(self, module: str) -> Iterator[tuple[str, _Place]]:
        for name, statements in self._statements(module).items():
            yield from ((name, (module, statement)) for statement in statements)
