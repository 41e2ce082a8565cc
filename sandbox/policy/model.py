"""A loaded policy, and what the judge needs to know of each tool."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sandbox.errors import PolicyError
from sandbox.grants import Destination, Grants
from sandbox.isolation.backend import confines
from sandbox.models import Isolation, Json, JsonObject, MatchedRule, Quorum, Verdict
from sandbox.policy.budgets import Budget
from sandbox.policy.conditions import Expression, Unjudgeable
from sandbox.policy.document import Document, Where
from sandbox.policy.provenance.trust import Trusted


@dataclass(frozen=True, slots=True)
class FilesSpec:
    """Paths as the policy writes them."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    forbid: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class WebhookSpec:
    url: str
    secret: str  # the name of a variable


@dataclass(frozen=True, slots=True)
class Approvers:
    count: int
    group: str | None
    excluded: Expression | None  # gives the name, or the names, of who may not approve

    def quorum(self, arguments: JsonObject, context: Mapping[str, Json]) -> Quorum:
        names = self.excluded.value(arguments, context) if self.excluded else []
        names = names if isinstance(names, list) else [names]
        if any(type(name) not in (str, int) or name == "" for name in names):
            raise Unjudgeable("it gives neither a name nor a list of names")
        return Quorum(self.count, self.group, tuple(map(str, names)))


@dataclass(frozen=True, slots=True)
class Rule:
    condition: Expression
    record: MatchedRule
    reason: str
    always: bool
    approvers: Approvers | None
    where: Where
    citation: str  # such as "line 7"


@dataclass(frozen=True, slots=True, kw_only=True)
class Granted:
    """The keys that a tool and a server have in common."""

    name: str
    where: Where
    files: FilesSpec | None
    network: tuple[Destination, ...]
    secrets: tuple[str, ...]
    env: dict[str, str]
    limits: dict[str, float]  # only those that are set, in seconds and bytes


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerPolicy(Granted):
    command: tuple[str, ...]  # empty when there is a `url`
    url: str | None
    headers: dict[str, str]  # as written; `secrets` includes each ${NAME} in them
    shared: bool  # one process serves all runs
    oauth: JsonObject  # as written; `secrets` includes its `client_secret`
    patterns: tuple[ToolPolicy, ...]  # each is named by its pattern, such as "get_*"


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolPolicy(Granted):
    use: str
    server: str | None
    runs_in: Literal["worker", "host"]
    description: str | None
    schema: JsonObject | None  # replaces a server's own
    options: JsonObject
    sensitive: tuple[str, ...]
    default: Verdict
    rules: tuple[Rule, ...]
    budgets: tuple[Budget, ...]
    effects: bool | None
    returns: str | list[str] | None
    private: bool
    destinations: tuple[str, ...]
    about: tuple[str, ...]
    irreversible: bool
    after_untrusted: Verdict

    def is_sensitive(self, argument: str) -> bool:
        """Whether the log may not hold it, or some part of it."""
        return any(
            path == argument or path.split(".")[0] in (argument, "*") for path in self.sensitive
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    path: Path
    sources: tuple[Path, ...]  # this file, and each base that it extends
    digest: str
    imports: tuple[Path, ...]
    workdir: Path
    isolation: str  # the name of a back end
    workspace: Literal["copy"] | None
    files: FilesSpec
    settings: tuple[str, ...]  # names of variables, or patterns
    credentials: dict[str, tuple[Destination, ...]]  # a host with no ports means any port
    trust: tuple[Trusted, ...]
    tools: dict[str, ToolPolicy]
    servers: dict[str, ServerPolicy]
    budgets: tuple[Budget, ...]
    approves_in_client: bool  # `sandbox mcp` may put requests to its client's user
    approval_expiry: float
    webhook: WebhookSpec | None
    tests: tuple[JsonObject, ...]
    document: Document = field(repr=False)

    def error(self, where: Where, message: str) -> PolicyError:
        return self.document.error(where, message)


@dataclass(frozen=True, slots=True)
class ToolFacts:
    schema: JsonObject
    description: str
    grants: Grants
    isolation: Isolation
    builtin: str | None = None
    # Adds the defaults that the tool applies for itself, so that leaving one out dodges no rule.
    as_judged: Callable[[JsonObject], JsonObject] = dict

    @property
    def confined(self) -> bool:
        return confines(self.isolation)
