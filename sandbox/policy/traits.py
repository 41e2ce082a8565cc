"""What each tool can do, and how far its results are believed. Grants tell, where enforced."""

from collections.abc import Mapping
from dataclasses import dataclass

from sandbox.grants import Destination, inside
from sandbox.models import JsonObject, Verdict
from sandbox.policy.model import ToolFacts, ToolPolicy

# Built-in tools whose code settles the matter, confined or not: (has effects, reads outside text).
_BUILT_IN = {
    "calculator": (False, False),
    "get_current_time": (False, False),
    "read_file": (False, True),
    "list_files": (False, True),
    "write_file": (True, False),
    "edit_file": (True, False),
    "delete_file": (True, False),
}
RUN_ANYTHING = ("run_python", "run_command")
_COMPUTE_ANYTHING = ("calculator", *RUN_ANYTHING)


@dataclass(frozen=True, slots=True)
class Traits:
    effects: bool
    # Stored with each call, so that a later policy cannot make an old result trusted.
    labels: JsonObject
    overruled: str | None  # why `returns` is ignored


def derive_traits(
    tools: Mapping[str, ToolPolicy], facts: Mapping[str, ToolFacts]
) -> dict[str, Traits]:
    abilities = {name: _abilities(tools[name], facts[name]) for name in facts}
    writers = {
        n: known for n, known in facts.items() if abilities[n][0] or known.grants.files.write
    }
    traits = {}
    for name, (effects, reads) in abilities.items():
        tool = tools[name]
        derived = "untrusted" if reads else "neutral"
        overruled = None
        if tool.returns not in (None, "untrusted"):
            if tool.returns != "neutral" and facts[name].builtin in _COMPUTE_ANYTHING:
                overruled = "the model can make it return anything. Remove `returns`."
            elif reads and (writer := _find_writer(name, facts[name], writers)):
                overruled = f"{writer} can write what it reads. Give the two separate grants."
        returns = derived if overruled or tool.returns is None else tool.returns
        labels: JsonObject = {"returns": returns}
        # What the policy says of a tool's results does not cover its errors or other fields.
        labels["otherwise"] = "untrusted" if returns == "untrusted" else derived
        if tool.private:
            labels["private"] = True
        if tool.sensitive:
            labels["redacted"] = True
        traits[name] = Traits(effects, labels, overruled)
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


def _abilities(tool: ToolPolicy, facts: ToolFacts) -> tuple[bool, bool]:
    files, network = facts.grants.files, facts.grants.network
    if facts.builtin in _BUILT_IN:
        effects, reads = _BUILT_IN[facts.builtin]
    elif facts.isolation != "kernel":
        effects = reads = True
    else:
        effects = bool(files.write or network)
        reads = bool(effects or files.read or tool.server)
    return effects if tool.effects is None else tool.effects, reads


def _find_writer(name: str, reader: ToolFacts, writers: Mapping[str, ToolFacts]) -> str | None:
    readable = reader.grants.files.read + reader.grants.files.write
    for other, writer in writers.items():
        if writer.isolation != "kernel" and writer.builtin in RUN_ANYTHING:
            return other
        if any(inside(a, b) or inside(b, a) for a in readable for b in writer.grants.files.write):
            return other
        if other != name and any(
            _same_service(a, b) for a in reader.grants.network for b in writer.grants.network
        ):
            return other
    return None


def _same_service(a: Destination, b: Destination) -> bool:
    return (a.names(b.host) or b.names(a.host)) and not set(a.ports).isdisjoint(b.ports)
