"""What each tool can do, and how far its results are believed. Grants tell, where enforced."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from sandbox.grants import Destination, inside
from sandbox.models import JsonObject, Verdict
from sandbox.policy.model import Policy, ToolFacts, ToolPolicy
from sandbox.tools.builtin.catalog import facts_of


@dataclass(frozen=True, slots=True)
class Traits:
    effects: bool
    stateful: bool  # it changes memory that later calls of the run will read
    # Stored with each call, so that a later policy cannot make an old result trusted.
    labels: JsonObject
    overruled: str | None  # why `returns` is ignored


def derive_traits(policy: Policy, facts: Mapping[str, ToolFacts]) -> dict[str, Traits]:
    tools = policy.tools
    abilities = {name: _abilities(policy, tools[name], facts[name]) for name in facts}
    writers = {
        n: known for n, known in facts.items() if abilities[n][0] or known.grants.files.write
    }
    traits = {}
    for name, (effects, reads) in abilities.items():
        tool = tools[name]
        derived = "untrusted" if reads else "neutral"
        overruled = None
        if tool.returns not in (None, "untrusted"):
            if tool.returns != "neutral" and facts_of(facts[name].builtin).computes:
                overruled = "the model can make it return anything. Remove `returns`."
            elif tool.returns != "neutral" and (writer := _memory_writer(tool, tools)):
                overruled = (
                    f"{writer} can write to the memory of the server {tool.server}. "
                    "If it stores nothing, give it `effects: false`."
                )
            elif reads and (writer := _find_writer(tool, facts[name], writers)):
                overruled = f"{writer} can write what it reads. Give the two separate grants."
        returns = derived if overruled or tool.returns is None else tool.returns
        labels: JsonObject = {"returns": returns}
        # What the policy says of a tool's results does not cover its errors or other fields.
        labels["otherwise"] = "untrusted" if returns == "untrusted" else derived
        # A check on a background command returns what that command has read.
        starters = (tools[n] for n, known in facts.items() if known.builtin == "run_command")
        if tool.private or (
            facts_of(facts[name].builtin).follows_up and any(t.private for t in starters)
        ):
            labels["private"] = True
        if tool.sensitive:
            labels["redacted"] = True
        traits[name] = Traits(effects, _writes_memory(tool), labels, overruled)
    return traits


def describe(tool: ToolPolicy, traits: Traits) -> list[str]:
    """What provenance makes of a tool, in lines for a person."""
    returns = traits.labels["returns"]
    if isinstance(returns, list):
        returns = f"{traits.labels['otherwise']}, with trusted fields {', '.join(returns)}"
    results = f"results: {returns}{'; private' if tool.private else ''}"
    if not traits.effects:
        return [results, "no effects"]
    effects = f"effects after untrusted text: {tool.after_untrusted}"
    if tool.destinations and tool.after_untrusted is not Verdict.ALLOW:
        who = "the user or the context vouches" if tool.irreversible else "something vouches"
        effects += f", unless {who} for {', '.join(tool.destinations)}"
    return [results, effects]


def _abilities(policy: Policy, tool: ToolPolicy, facts: ToolFacts) -> tuple[bool, bool]:
    files, network = facts.grants.files, facts.grants.network
    if (builtin := facts_of(facts.builtin)).is_fixed:
        effects = builtin.files == "write" or facts.builtin == "request_access"
        reads = builtin.files == "read"
    elif not facts.confined:
        effects = reads = True
    else:
        # The memory of a shared server outlives the run, as a file does. That of a run's own
        # server or session holds only what the model put there.
        is_shared = tool.server is not None and policy.servers[tool.server].shared
        may_get_hosts = (builtin.runs_code or builtin.checks_hosts) and any(
            other.use == "request_access" for other in policy.tools.values()
        )
        effects = bool(files.write or network or is_shared or may_get_hosts)
        reads = bool(effects or files.read or is_shared)
    return effects if tool.effects is None else tool.effects, reads


def _writes_memory(tool: ToolPolicy) -> bool:
    has_memory = tool.server is not None or bool(tool.options.get("session"))
    return has_memory and tool.effects is not False


def _memory_writer(reader: ToolPolicy, tools: Mapping[str, ToolPolicy]) -> str | None:
    siblings = tools.values() if reader.server else ()
    others = (t for t in siblings if t.server == reader.server and t is not reader)
    return next((tool.name for tool in others if _writes_memory(tool)), None)


def _find_writer(
    tool: ToolPolicy, reader: ToolFacts, writers: Mapping[str, ToolFacts]
) -> str | None:
    only_fields = isinstance(tool.returns, list) and "*" not in tool.returns
    readable = reader.grants.files.read + reader.grants.files.write
    for other, writer in writers.items():
        if not writer.confined and facts_of(writer.builtin).runs_code:
            return other
        if any(inside(a, b) or inside(b, a) for a in readable for b in writer.grants.files.write):
            return other
        for a, b in product(reader.grants.network, writer.grants.network):
            is_limited = b.requests and writer.confined
            shares = other != tool.name and _same_service(a, b)
            if shares and (not is_limited or _writes_what_is_read(a, b, only_fields)):
                return other
    return None


def _writes_what_is_read(reader: Destination, writer: Destination, only_fields: bool) -> bool:
    """A write below a record, such as a reply to a ticket, shows in it but changes no field."""
    written = [path for method, path in writer.requests if method not in ("GET", "HEAD")]
    if not reader.requests:
        return bool(written)
    for (_, read), write in product(reader.requests, written):
        a, b = read.rstrip("/").split("/"), write.rstrip("/").split("/")
        on_one_branch = all(x == y or "*" in x + y for x, y in zip(a, b, strict=False))
        if on_one_branch and not (only_fields and len(b) > len(a)):
            return True
    return False


def _same_service(a: Destination, b: Destination) -> bool:
    return (a.names(b.host) or b.names(a.host)) and not set(a.ports).isdisjoint(b.ports)
