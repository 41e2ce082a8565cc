"""Builds a `Policy` from its file. Every mistake is reported with its line."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sandbox.models import Json, JsonObject, MatchedRule, Verdict
from sandbox.policy import addresses, units
from sandbox.policy.budgets import Budget, tightest
from sandbox.policy.conditions import Compiler
from sandbox.policy.document import Document, Where
from sandbox.policy.extends import read_policy
from sandbox.policy.model import (
    Approvers,
    FilesSpec,
    Policy,
    Rule,
    ServerPolicy,
    ToolPolicy,
    WebhookSpec,
)
from sandbox.policy.provenance.trust import trusted

DEFAULT_EXPIRY = 24 * 3600.0

TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_SECRET_IN_HEADER = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")
_LIMITS: dict[str, Callable[[Any], float]] = {
    "timeout": units.seconds,
    "cpu": units.seconds,
    "memory": units.memory,
    "processes": int,
    "output": units.byte_count,
    "disk": units.byte_count,
}


def load_policy(path: str | os.PathLike[str], content: bytes | None = None) -> Policy:
    """With `content`, as if the file held that."""
    return _Loader(Path(path).absolute(), read_policy(Path(path), content)).policy()


class _Loader:
    def __init__(self, path: Path, document: Document) -> None:
        self.path = path
        self.document = document
        self.data: JsonObject = document.data
        self.workdir = self.beside_policy(self.data.get("workdir", "."))
        self.compiler = Compiler(str(self.workdir))
        self.default_limits = self.limits((), self.data)

    def beside_policy(self, written: str) -> Path:
        return self.path.parent / os.path.expanduser(written)

    def policy(self) -> Policy:
        data = self.data
        approvals = data.get("approvals", {})
        expiry = self.optional(("approvals",), approvals, "expire", units.seconds)
        return Policy(
            path=self.path,
            sources=self.document.sources,
            digest=self.document.digest,
            imports=tuple(map(self.beside_policy, data.get("import", ()))),
            workdir=self.workdir,
            isolation=data.get("isolation", "kernel"),
            workspace=data.get("workspace"),
            files=_files(data.get("files", {})),
            settings=tuple(data.get("settings", ())),
            credentials={
                name: self.document.convert(("credentials", name), addresses.credential_hosts)
                for name in data.get("credentials", ())
            },
            trust=self.each((), data, "trust", trusted),
            servers={name: self.server(name) for name in data.get("servers", {})},
            tools=self.tools(),
            budgets=tightest(self.budgets((), data, None)),
            approves_in_client=approvals.get("in_client", False),
            approval_expiry=expiry or DEFAULT_EXPIRY,
            webhook=WebhookSpec(**approvals["webhook"]) if "webhook" in approvals else None,
            tests=tuple(data.get("tests", ())),
            document=self.document,
        )

    def optional(
        self, where: Where, entry: JsonObject, key: str, convert: Callable[[Any], Any]
    ) -> Any:
        return self.document.convert((*where, key), convert) if key in entry else None

    def each(
        self, where: Where, entry: JsonObject, key: str, convert: Callable[[Any], Any]
    ) -> tuple[Any, ...]:
        places = ((*where, key, index) for index in range(len(entry.get(key, ()))))
        return tuple(self.document.convert(place, convert) for place in places)

    def one_of(self, where: Where, entry: JsonObject, what: str, *keys: str) -> str:
        present = [key for key in keys if key in entry]
        if len(present) != 1:
            raise self.document.error(where, f"{what} needs exactly one of {', '.join(keys)}.")
        return present[0]

    def limits(self, where: Where, entry: JsonObject) -> dict[str, float]:
        return {
            key: self.document.convert((*where, "limits", key), _LIMITS[key])
            for key in entry.get("limits", {})
        }

    def grants(self, where: Where, entry: JsonObject) -> JsonObject:
        in_headers = _SECRET_IN_HEADER.findall(" ".join(entry.get("headers", {}).values()))
        for_oauth = [name for name in [entry.get("oauth", {}).get("client_secret")] if name]
        secrets = tuple(dict.fromkeys(entry.get("secrets", []) + in_headers + for_oauth))
        env = {name: str(value) for name, value in entry.get("env", {}).items()}
        for name in env.keys() & secrets:
            raise self.document.error((*where, "env", name), f"{name} is also a secret. Keep one.")
        return {
            "files": _files(entry["files"]) if "files" in entry else None,
            "network": self.each(where, entry, "network", addresses.destination),
            "secrets": secrets,
            "env": env,
            "limits": self.default_limits | self.limits(where, entry),
        }

    def server(self, name: str) -> ServerPolicy:
        where, entry = ("servers", name), self.data["servers"][name]
        kind = self.one_of(where, entry, "a server", "command", "url")
        if kind == "command" and "headers" in entry:
            message = "'headers' goes with 'url'. Give a command 'env' or 'secrets'."
            raise self.document.error((*where, "headers"), message)
        headers = map(str.lower, entry.get("headers", {}))
        if "oauth" in entry and (kind == "command" or "authorization" in headers):
            message = "'oauth' goes with a 'url', in place of an Authorization header."
            raise self.document.error((*where, "oauth"), message)
        return ServerPolicy(
            name=name,
            where=where,
            command=tuple(map(str, entry.get("command", ()))),
            url=entry.get("url"),
            headers=entry.get("headers", {}),
            shared=entry.get("shared", False),
            oauth=entry.get("oauth", {}),
            patterns=tuple(self.pattern(name, k) for k in entry.get("tools") or () if "*" in k),
            **self.grants(where, entry),
        )

    def pattern(self, server: str, name: str) -> ToolPolicy:
        section, where = self.data["servers"][server], ("servers", server, "tools", name)
        entry = section["tools"][name]
        entry = {"default": entry} if isinstance(entry, str) else entry
        if not TOOL_NAME.fullmatch(name.replace("*", "_")):
            raise self.document.error(where, "A pattern holds letters, digits, '_', '-' and '*'.")
        for key in sorted({"use", "description", "schema"} & entry.keys()):
            raise self.document.error((*where, key), f"'{key}' is for one tool, not a pattern.")
        return self.tool(name, where, entry, server, self.grants(where[:2], section))

    def tools(self) -> dict[str, ToolPolicy]:
        tools: dict[str, ToolPolicy] = {}
        for server, section in [(None, self.data), *self.data.get("servers", {}).items()]:
            parent = () if server is None else ("servers", server)
            for name, entry in (section.get("tools") or {}).items():
                where = (*parent, "tools", name)
                if server and "*" in name:
                    continue  # a pattern, which `server` reads
                if name in tools:
                    raise self.document.error(
                        where,
                        f"{name!r} is already a tool, on "
                        f"{self.document.cite(tools[name].where)}. "
                        f"Give this one another name, with `use: {name}`.",
                    )
                if not TOOL_NAME.fullmatch(name):
                    message = f"{name!r} cannot name a tool. Use letters, digits, '_' and '-'."
                    raise self.document.error(where, message)
                entry = {"default": entry} if isinstance(entry, str) else entry
                grants = self.grants(parent, section) if parent else self.grants(where, entry)
                tools[name] = self.tool(name, where, entry, server, grants)
        return tools

    def tool(
        self, name: str, where: Where, entry: JsonObject, server: str | None, grants: JsonObject
    ) -> ToolPolicy:
        return ToolPolicy(
            name=name,
            where=where,
            use=entry.get("use", name),
            server=server,
            runs_in=entry.get("runs_in", "worker"),
            description=entry.get("description"),
            schema=entry.get("schema"),
            options=entry.get("options", {}),
            sensitive=tuple(entry.get("sensitive", ())),
            default=Verdict[entry.get("default", "deny").upper()],
            rules=tuple(
                self.rule((*where, "rules", index), rule)
                for index, rule in enumerate(entry.get("rules", ()))
            ),
            budgets=tightest(self.budgets(where, entry, name)),
            effects=entry.get("effects"),
            returns=entry.get("returns"),
            private=entry.get("private", False),
            destinations=tuple(entry.get("destinations", ())),
            about=tuple(entry.get("about", ())),
            irreversible=entry.get("irreversible", False),
            after_untrusted=Verdict[entry.get("after_untrusted", "ask").upper()],
            **grants,
        )

    def rule(self, where: Where, entry: JsonObject) -> Rule:
        verdict = self.one_of(
            where, entry, "a rule, which starts with '- ',", "allow", "ask", "deny"
        )
        for key in ("always", "approvers"):
            if key in entry and verdict != "ask":
                raise self.document.error((*where, key), f"{key!r} goes only with 'ask'.")
        approvers = None
        if (who := entry.get("approvers")) is not None:
            excluded = self.optional((*where, "approvers"), who, "except", self.compiler.expression)
            approvers = Approvers(who.get("count", 1), who.get("group"), excluded)
        where = (*where, verdict)
        condition = self.document.convert(where, self.compiler.condition)
        record = MatchedRule(Verdict[verdict.upper()], condition.text, self.document.line(where))
        reason, always = entry.get("reason", ""), entry.get("always", False)
        return Rule(condition, record, reason, always, approvers, where, self.document.cite(where))

    def budgets(self, where: Where, entry: JsonObject, tool: str | None) -> Iterator[Budget]:
        written: Json = entry.get("budget", [])
        if isinstance(written, dict):
            yield from self.budget((*where, "budget"), written, tool)
        else:
            for index, one in enumerate(written):
                yield from self.budget((*where, "budget", index), one, tool)

    def budget(self, where: Where, entry: JsonObject, tool: str | None) -> Iterator[Budget]:
        amount = self.optional(where, entry, "sum", self.compiler.expression)
        per = self.optional(where, entry, "per", self.compiler.expression)
        window = self.optional(where, entry, "window", units.seconds)
        if amount is None and "calls" not in entry:
            raise self.document.error(where, "a budget needs 'calls', or 'sum' and 'max'.")
        if tool is None and any(part and part.references.arguments for part in (amount, per)):
            raise self.document.error(where, "tools differ in their arguments. Move this to one.")
        scope = f" per {per.text}" if per else ""
        scope += f" in {window:.0f}s" if window else ""
        # A budget that asks is counted apart, so that one which denies can stand beside it.
        scope += " until asked" * (asks := entry.get("over") == "ask")
        span = " for now" if window else "" if per else " for this run"
        owner = tool or "all tools"
        if "calls" in entry:
            refusal = f"The budget of {entry['calls']} calls to {owner} is spent{span}."
            account = f"{owner}: calls{scope}"
            yield Budget(account, entry["calls"], None, per, window, refusal, where, asks)
        if amount:
            refusal = f"This amount is more than is left in the budget of {owner}{span}."
            account = f"{owner}: sum of {amount.text}{scope}"
            yield Budget(account, entry["max"], amount, per, window, refusal, where, asks)


def _files(entry: JsonObject) -> FilesSpec:
    return FilesSpec(**{key: tuple(paths) for key, paths in entry.items()})
