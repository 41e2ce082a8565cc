"""Things in a valid policy that are probably not what its author meant."""

import re
from collections.abc import Iterator

from sandbox.models import JsonObject, Verdict
from sandbox.policy.conditions import Expression
from sandbox.policy.document import Where
from sandbox.policy.judge import Judge
from sandbox.policy.model import ToolFacts, ToolPolicy
from sandbox.policy.provenance.values import declared_fields
from sandbox.policy.traits import Traits
from sandbox.tools.builtin.catalog import facts_of

_HOST = "host(args.{})"
# The words that mark an argument, in its name or format, and the helper that parses it.
_PARSED_BY = {
    _HOST: "url uri link endpoint host website",
    "domain(args.{})": "to cc bcc email address recipient sender participant",
    "within(args.{}, FOLDER)": "path file filename filepath folder dir directory cwd",
}
_BARE_HOST = re.compile(r"[a-z0-9_-]+(?:\.[a-z0-9_-]+)*|[0-9a-f]*(?::[0-9a-f]*){2,}")

Warnings = Iterator[tuple[Where, str]]


def warnings(judge: Judge) -> list[str]:
    document = judge.policy.document
    found: list[tuple[Where, str]] = []
    for name, facts in judge.facts.items():
        tool = judge.policy.tools[name]
        found += _on_descriptions(tool, facts)
        found += _on_rules(tool, facts)
        found += _on_provenance(tool, facts, judge.traits[name])
    found.sort(key=lambda warning: document.line(warning[0]))
    return [document.locate(where, message) for where, message in found]


def _on_descriptions(tool: ToolPolicy, facts: ToolFacts) -> Warnings:
    if not (tool.description or facts.description).strip():
        advice = "The model must guess what it does: add a docstring, or `description:`."
        yield tool.where, f"{tool.name} has no description. {advice}"
    properties = facts.schema.get("properties", {})
    bare = [k for k, v in properties.items() if isinstance(v, dict) and "description" not in v]
    if bare and not facts.builtin and not tool.server:
        advice = "Describe each under 'Args:' in the docstring, or in the schema."
        yield tool.where, f"{tool.name} has no description for {', '.join(bare)}. {advice}"


def _on_rules(tool: ToolPolicy, facts: ToolFacts) -> Warnings:
    if {tool.default, *(rule.record.verdict for rule in tool.rules)} == {Verdict.DENY}:
        yield tool.where, f"every call to {tool.name} is denied. Add `default: allow` or `ask`."
    for rule in tool.rules:
        if rule.record.verdict is tool.default is Verdict.ALLOW:
            advice = "To allow only these calls, say `default: ask` or `deny`."
            yield rule.where, f"this rule changes nothing, as the default is allow. {advice}"
        parts = rule.condition.references
        if parts.matches_part_of_host:
            advice = 'Use ==, or endsWith(".example.com") with its dot.'
            yield rule.where, f"this also matches the hosts of strangers. {advice}"
        for host in parts.hosts:
            if not _BARE_HOST.fullmatch(str(host)):
                advice = "Write it in lower-case ASCII, with no scheme, port, '@' or '*'."
                yield rule.where, f"a host is never {host!r}. {advice}"
        for name in sorted(parts.arguments):
            problems = _on_argument(name, rule.condition, facts.schema)
            yield from ((rule.where, problem) for problem in problems)


def _on_argument(name: str, condition: Expression, tool_schema: JsonObject) -> Iterator[str]:
    parts = condition.references
    schema = tool_schema.get("properties", {}).get(name)
    schema = schema if isinstance(schema, dict) else {}
    if name in parts.matched_as_text and (helper := _helper(name, schema)):
        advice = f"Use {helper.format(name)}, which parses it."
        yield f"matching args.{name} as text is easy to get round. {advice}"
    certain = name in tool_schema.get("required", ()) or "default" in schema
    if not certain and name not in parts.guarded and not parts.reads_all:
        advice = f"Start the condition with `has(args.{name}) &&`."
        yield f"a call that leaves out {name!r} may be denied. {advice}"
    if schema.get("default", "") is None and name in parts.not_null - _null_checked(condition):
        advice = f"Start the condition with `args.{name} != null &&`."
        yield f"{name!r} is null when it is left out, and has() is still true. {advice}"
    forms = [form for form in schema.get("anyOf", [schema]) if isinstance(form, dict)]
    if name in parts.parsed and any(form.get("type") == "array" for form in forms):
        advice = f"Use args.{name}.all(x, ...) or args.{name}.exists(x, ...)."
        yield f"a helper takes one value, so a list in {name!r} is denied. {advice}"
    for argument, value in parts.compared:
        if argument == name and not any(_admits(form, value) for form in forms):
            yield f"args.{name} is never {value!r}. Check its type and spelling in the schema."


def _null_checked(condition: Expression) -> set[str]:
    return set(re.findall(r"args\.(\w+)\s*[=!]=\s*null", condition.text))


def _admits(schema: JsonObject, value: str | int) -> bool:
    fitting = {"string"} if isinstance(value, str) else {"integer", "number"}
    declared = schema.get("type", fitting)
    types = {declared} if isinstance(declared, str) else set(declared)
    return bool(types & fitting) and value in schema.get("enum", [value])


def _helper(name: str, schema: dict[str, object]) -> str | None:
    words = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", f"{name} {schema.get('format', '')}")
    for word in reversed([word.lower() for word in words]):
        for helper, marks in _PARSED_BY.items():
            if {word, word.removesuffix("s"), word.removesuffix("es")} & set(marks.split()):
                return helper
    return None


def _on_provenance(tool: ToolPolicy, facts: ToolFacts, traits: Traits) -> Warnings:
    if tool.effects is False and (open_to := _open_network(facts)):
        yield (
            (*tool.where, "effects"),
            f"{tool.name} says `effects: false`, but can reach {open_to}. A request can carry "
            "data out, and no one would be asked. List fixed hosts, or use `destinations`.",
        )
    if traits.overruled:
        stay = f"the results of {tool.name} stay {traits.labels['returns']}"
        yield (*tool.where, "returns"), f"{stay}, because {traits.overruled}"
    guards = tool.destinations or tool.irreversible or tool.after_untrusted is Verdict.DENY
    if guards and not traits.effects:
        yield (
            tool.where,
            f"{tool.name} has no effects, so `destinations`, `irreversible` and `after_untrusted` "
            "do nothing. If it does act, say `effects: true`.",
        )
    for path in tool.destinations:
        argument, *fields = path.split(".")
        if (known := declared_fields(facts.schema, argument)) and set(fields) - known - {"*"}:
            problem = f"the schema of {tool.name} has no field {path!r}. Check its spelling."
            yield (*tool.where, "destinations"), problem
    if tool.after_untrusted is Verdict.ALLOW and (tool.destinations or tool.irreversible):
        yield (
            (*tool.where, "after_untrusted"),
            "`after_untrusted: allow` turns off `destinations` and `irreversible`. Keep one.",
        )


def _open_network(facts: ToolFacts) -> str | None:
    """The places to which the model, and not the tool's code, decides what is sent."""
    network, builtin = facts.grants.network, facts_of(facts.builtin)
    chooses = (
        builtin.checks_hosts
        or builtin.runs_code
        or any(_helper(name, {}) == _HOST for name in facts.schema.get("properties", {}))
    )
    if not facts.confined and not builtin.checks_hosts and (chooses or network):
        return "any host, since it is not confined"
    return ", ".join(str(d) for d in network if chooses or d.host.startswith("*")) or None
