"""Decides one call: its rules, then its budgets, then where its values came from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from sandbox.models import Call, Charge, Decision, Event, Json, MatchedRule, Quorum, Verdict
from sandbox.policy.conditions import Unjudgeable, private_copy
from sandbox.policy.document import Where
from sandbox.policy.model import Policy, Rule, ToolFacts, ToolPolicy
from sandbox.policy.provenance.doubts import examine
from sandbox.policy.provenance.memory import Memory
from sandbox.policy.traits import derive_traits
from sandbox.text import did_you_mean

_NOT_ALLOWED = "The policy does not allow this call."
_UNJUDGED = (
    "The policy could not judge this call. Give each argument as one plain value of modest size, "
    "such as a single address, URL or path, or an amount that is not negative."
)
_AFTER_UNTRUSTED = "This call is not allowed after reading untrusted text. Tell the user."
READ_UNTRUSTED = "any untrusted text that this run reads"
READ_PRIVATE = "any private data that this run reads"
_NOTHING: tuple[str, ...] = ()


class _Denied(Exception):
    def __init__(self, decision: Decision) -> None:
        self.decision = decision


class Judge:
    def __init__(self, policy: Policy, facts: Mapping[str, ToolFacts]) -> None:
        self.policy = policy
        self.facts = {name: facts[name] for name in policy.tools if name in facts}
        self.traits = derive_traits(policy, self.facts)
        self._trusts_results = any(
            traits.labels["returns"] not in ("neutral", "untrusted")
            for traits in self.traits.values()
        )
        for name, known in self.facts.items():
            _check_argument_names(policy, policy.tools[name], known)

    def has_effects(self, name: str) -> bool:
        return name not in self.traits or self.traits[name].effects

    def keeps_order(self, name: str) -> bool:
        """Whether a call could change what another call of its batch returns."""
        return self.has_effects(name) or self.traits[name].stateful

    def memory(
        self, context: Mapping[str, Json], read_events: Callable[[int], Iterable[Event]]
    ) -> Memory:
        return Memory(self._trusts_results, context, read_events)

    def decide(self, call: Call, context: Mapping[str, Json], memory: Memory) -> Decision:
        if call.tool not in self.facts:
            return Decision(Verdict.DENY, _NOT_ALLOWED, ("The policy offers no such tool.",))
        outer = private_copy.set(call.workdir)
        try:
            arguments = self.facts[call.tool].as_judged(call.arguments)
            if arguments is not call.arguments:
                call = replace(call, arguments=arguments)
            return self._decide(self.policy.tools[call.tool], call, context, memory)
        except _Denied as denied:
            return denied.decision
        except Exception as error:  # doubt means no
            why = f"The decision failed: {type(error).__name__}: {error}"
            return Decision(Verdict.DENY, "The policy could not judge this call.", (why,))
        finally:
            private_copy.reset(outer)

    def _decide(
        self, tool: ToolPolicy, call: Call, context: Mapping[str, Json], memory: Memory
    ) -> Decision:
        matched = _matching_rules(tool, call, context)
        records = tuple([rule.record for rule in matched])
        verdict = max([record.verdict for record in records], default=tool.default)
        deciding = [rule for rule in matched if rule.record.verdict is verdict]
        why = tuple(map(_describe, deciding)) or (f"The default for {tool.name} is {verdict}.",)
        if verdict is Verdict.DENY:
            reasons = dict.fromkeys(rule.reason for rule in deciding if rule.reason)
            return Decision(verdict, " ".join(reasons) or _NOT_ALLOWED, why, records)

        charges = tuple(self._charges(tool, call, context, records))
        quorums = tuple(_quorums(deciding, call, context)) if deciding else ()
        always_ask = bool(quorums or [rule for rule in deciding if rule.always])
        grounds = [f"the rule `{rule.record.condition}`" for rule in deciding]
        grounds = (grounds or ["the tool's default"]) if verdict is Verdict.ASK else []

        traits = self.traits[tool.name]
        found = vouched = _NOTHING
        if traits.effects and tool.after_untrusted is not Verdict.ALLOW:
            schema = self.facts[tool.name].schema
            found, vouched = examine(tool, schema, call, memory, self.policy.trust)
        if found:
            if tool.after_untrusted is Verdict.DENY:
                return Decision(Verdict.DENY, _AFTER_UNTRUSTED, found, records)
            why = found if verdict is Verdict.ALLOW else why + found
            verdict = Verdict.ASK
            grounds += [READ_UNTRUSTED, READ_PRIVATE] if memory.private else [READ_UNTRUSTED]
            # Allowing mail for a run must not allow mail to whomever a web page names.
            always_ask |= bool(tool.destinations)
        return Decision(
            verdict,
            why=why,
            rules=records,
            always_ask=always_ask,
            charges=charges,
            labels=traits.labels,
            quorums=quorums,
            grounds=tuple(grounds),
            vouched=vouched,
        )

    def _charges(
        self,
        tool: ToolPolicy,
        call: Call,
        context: Mapping[str, Json],
        records: tuple[MatchedRule, ...],
    ) -> Iterator[Charge]:
        for budget in self.policy.budgets + tool.budgets:
            try:
                yield budget.charge(call.arguments, context)
            except Unjudgeable as error:
                line = self.policy.document.cite(budget.where)
                why = f"The budget on {line} cannot be charged: {error}."
                raise _Denied(Decision(Verdict.DENY, _UNJUDGED, (why,), records)) from None


def _matching_rules(tool: ToolPolicy, call: Call, context: Mapping[str, Json]) -> list[Rule]:
    matched = []
    for rule in tool.rules:
        try:
            if rule.condition.holds(call.arguments, context):
                matched.append(rule)
        except Unjudgeable as error:
            record = MatchedRule(Verdict.DENY, rule.record.condition, rule.record.line)
            why = f"The rule on {rule.citation} cannot be evaluated: {error}."
            missing = sorted(rule.condition.references.arguments - call.arguments.keys())
            reason = _UNJUDGED + (f" Not given: {', '.join(missing)}." if missing else "")
            raise _Denied(Decision(Verdict.DENY, reason, (why,), (record,))) from None
    return matched


def _quorums(rules: list[Rule], call: Call, context: Mapping[str, Json]) -> Iterator[Quorum]:
    """Where it is not known who is excluded, nobody can approve, so the call is denied."""
    for rule in rules:
        try:
            if rule.approvers:
                yield rule.approvers.quorum(call.arguments, context)
        except Unjudgeable as error:
            why = f"`except` of the rule on {rule.citation} cannot be evaluated: {error}."
            raise _Denied(Decision(Verdict.DENY, _NOT_ALLOWED, (why,), (rule.record,))) from None


def _describe(rule: Rule) -> str:
    record = rule.record
    said = f"The rule on {rule.citation} says {record.verdict}: {record.condition}"
    return f"{rule.reason} ({said})" if rule.reason else said


def _check_argument_names(policy: Policy, tool: ToolPolicy, facts: ToolFacts) -> None:
    declared = _declared_arguments(facts.schema)
    if declared is None:
        return
    for where, name in _named_arguments(tool):
        if name not in declared:
            hint = did_you_mean(name, declared) or f" It takes {', '.join(declared) or 'none'}."
            raise policy.error(where, f"{tool.name} has no argument {name!r}.{hint}")


def _declared_arguments(schema: Json) -> list[str] | None:
    """None when the schema admits arguments that it does not list here."""
    open_ended = ("additionalProperties", "unevaluatedProperties", "patternProperties", "$ref")
    if not isinstance(schema, dict) or any(schema.get(k, False) is not False for k in open_ended):
        return None
    names = list(schema.get("properties", {}))
    parts = [part for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, ())]
    for part in parts + [schema[key] for key in ("then", "else") if key in schema]:
        if (more := _declared_arguments(part)) is None:
            return None
        names += more
    return names


def _named_arguments(tool: ToolPolicy) -> Iterator[tuple[Where, str]]:
    expressions = [(rule.where, rule.condition) for rule in tool.rules]
    expressions += [(b.where, part) for b in tool.budgets for part in (b.amount, b.per) if part]
    for where, expression in expressions:
        yield from ((where, name) for name in sorted(expression.references.arguments))
    # The registry checks the paths that lead deeper.
    whole = (name for name in tool.sensitive if "." not in name and name not in ("result", "*"))
    yield from (((*tool.where, "sensitive"), name) for name in whole)
    for key, paths in (("destinations", tool.destinations), ("about", tool.about)):
        yield from (((*tool.where, key), path.partition(".")[0]) for path in paths)
