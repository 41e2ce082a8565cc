"""Finds the prompts that people always approved, and the narrowest change that spares each."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from sandbox.models import Call, Decision, Json, JsonObject, Verdict
from sandbox.policy import addresses
from sandbox.policy.conditions import Compiler, Unjudgeable
from sandbox.policy.document import Where
from sandbox.policy.judge import READ_UNTRUSTED, Judge
from sandbox.policy.provenance.doubts import examine
from sandbox.policy.provenance.memory import Memory
from sandbox.policy.provenance.trust import trusted
from sandbox.policy.provenance.values import leaves, split
from sandbox.redaction import REDACTED

_THRESHOLD = re.compile(r"args\.(\w+) *>=? *[\d.]+")
_FREE_TEXT = re.compile("body|text|content|message|subject|title|note|comment|reason|description")
_PATH = re.compile("path|file|folder|dir")
_LONGEST_VALUE = 200  # characters that a suggested condition may compare with


@dataclass(frozen=True, slots=True)
class Answered:
    call: Call
    context: JsonObject
    decision: Decision  # under the present policy
    is_approved: bool  # as it was, and by everyone who answered
    is_clean: bool  # untrusted text cannot have asked for it
    wants_trust: tuple[str, ...]  # the entries of `trust` with which it would not ask


@dataclass(frozen=True, slots=True)
class Suggestion:
    summary: str
    where: Where
    value: Json  # replaces the text at `where`, or is added to the list there
    spared: int
    tests: list[JsonObject]


@dataclass
class History:
    judge: Judge
    answered: list[Answered] = field(default_factory=list)
    _from_users: set[str] = field(default_factory=set)  # addresses and hosts that a user gave
    _connections: dict[str, set[tuple[str, int]]] = field(default_factory=dict)

    def add_use(self, tool: str, connections: Iterable[JsonObject]) -> None:
        made = ((entry["host"], entry["port"]) for entry in connections if entry["allowed"])
        self._connections.setdefault(tool, set()).update(made)

    def add_call(self, call: Call, context: JsonObject, memory: Memory, answers: set[str]) -> None:
        policy = self.judge.policy
        tool = policy.tools[call.tool]
        places = dict(_places(split(call.arguments, tool.destinations)[0]))
        self._from_users.update(entry for v, entry in places.items() if memory.user_vouches(v))
        if not answers:
            return
        decision = self.judge.decide(call, context, memory)
        schema = self.judge.facts[call.tool].schema
        wanted = tuple(entry for v, entry in places.items() if not memory.user_vouches(v))
        is_clean = not examine(tool, schema, call, memory, policy.trust)[0]
        widened = (*policy.trust, *map(trusted, wanted))
        if decision.grounds != (READ_UNTRUSTED,) or examine(tool, schema, call, memory, widened)[0]:
            wanted = ()
        is_approved = answers == {"approve"}
        self.answered.append(Answered(call, context, decision, is_approved, is_clean, wanted))

    def suggestions(self, least: int) -> list[Suggestion]:
        found = list(self._trust(least))
        for name in self.judge.facts:
            calls = [each for each in self.answered if each.call.tool == name]
            # Where the log lacks an argument, nothing tells an approved call from a rejected one.
            if not any(REDACTED in json.dumps(each.call.arguments) for each in calls):
                approved = [each for each in calls if each.is_approved]
                refused = [each for each in calls if not each.is_approved]
                found += self._allow_rules(name, approved, refused, least)
                found += self._thresholds(name, approved, refused, least)
        return found

    def unused(self) -> Iterator[str]:
        for name, tool in self.judge.policy.tools.items():
            if name not in self._connections:
                yield f"Never called: {name}."
            elif name in self.judge.facts and self.judge.facts[name].confined and not tool.server:
                for entry in tool.network:
                    made = self._connections[name]
                    if not any(entry.names(host) and port in entry.ports for host, port in made):
                        yield f"Never used: {entry} in the `network` of {name}."

    def _trust(self, least: int) -> Iterator[Suggestion]:
        """Only for a place that some user has named, since a page can ask a hundred times."""
        rejected = [each.call.arguments for each in self.answered if not each.is_approved]
        refused = json.dumps(rejected).lower()
        for entry in sorted(self._from_users):
            spared = [each for each in self.answered if each.wants_trust == (entry,)]
            if len(spared) >= least and entry not in refused:
                test = _test(spared, "allow") | {"after": [{"untrusted": "Any text."}]}
                yield Suggestion(f"Trust {entry}", ("trust",), entry, len(spared), [test])

    def _allow_rules(
        self, name: str, approved: list[Answered], refused: list[Answered], least: int
    ) -> Iterator[Suggestion]:
        tool = self.judge.policy.tools[name]
        if tool.default is not Verdict.ASK:
            return
        alike: defaultdict[tuple[str, ...], list[Answered]] = defaultdict(list)
        for each in approved:
            if each.is_clean and not each.decision.rules:
                arguments = self.judge.facts[name].as_judged(each.call.arguments)
                with suppress(ValueError):
                    alike[tuple(_conditions(arguments))].append(each)
        for shared, calls in alike.items():
            condition = " && ".join([*shared, *_ranges([e.call.arguments for e in calls])])
            if len(calls) >= least and not self._holds_for_any(condition or "true", refused):
                rule, summary = {"allow": condition or "true"}, f"Allow {name} if {condition}"
                tests = [_test(calls, "allow"), *_tests_of(refused)]
                yield Suggestion(summary, (*tool.where, "rules"), rule, len(calls), tests)

    def _thresholds(
        self, name: str, approved: list[Answered], refused: list[Answered], least: int
    ) -> Iterator[Suggestion]:
        tool = self.judge.policy.tools[name]
        for rule in tool.rules:
            match = _THRESHOLD.fullmatch(rule.record.condition.strip())
            is_open = tool.default is Verdict.ALLOW and not (rule.always or rule.approvers)
            if not (match and is_open and rule.record.verdict is Verdict.ASK):
                continue
            key = match[1]
            amounts = [
                e.call.arguments.get(key) for e in refused if rule.record in e.decision.rules
            ]
            calls = [
                each
                for each in approved
                if each.is_clean
                and each.decision.rules == (rule.record,)
                and all(each.call.arguments[key] < amount for amount in amounts)
            ]
            if len(calls) >= least:
                condition = f"args.{key} > {max(each.call.arguments[key] for each in calls)}"
                tests = [_test(calls, "allow"), *_tests_of(refused)]
                yield Suggestion(
                    f"Ask about {name} if {condition}", rule.where, condition, len(calls), tests
                )

    def _holds_for_any(self, text: str, calls: list[Answered]) -> bool:
        """A condition that fails would deny a call that asks today, so that counts too."""
        condition = Compiler(str(self.judge.policy.workdir)).condition(text)
        try:
            return any(
                condition.holds(
                    self.judge.facts[e.call.tool].as_judged(e.call.arguments), e.context
                )
                for e in calls
            )
        except Unjudgeable:
            return True


def _places(destinations: Json) -> Iterator[tuple[str, str]]:
    """Each mail address and URL, with its entry for `trust`."""
    for value in leaves(destinations):
        with suppress(ValueError):
            entry = addresses.host(value) if "://" in value else addresses.mailbox(value).lower()
            trusted(entry)
            yield value, entry


def _conditions(arguments: JsonObject) -> Iterator[str]:
    """What such calls have in common: all but free text and amounts. Or raises ValueError."""
    for name, value in sorted(arguments.items()):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ValueError(name)
        argument, is_text = f"args.{name}", isinstance(value, str)
        if type(value) in (int, float) or (is_text and _FREE_TEXT.fullmatch(name.lower())):
            continue
        if is_text and "://" in value:
            condition = f"host({argument}) == {json.dumps(addresses.host(value))}"
        elif is_text and _PATH.search(name.lower()) and (folder := os.path.dirname(value)):
            condition = f"within({argument}, {json.dumps(folder, ensure_ascii=False)})"
        else:
            condition = f"{argument} == {json.dumps(value, ensure_ascii=False)}"
        if len(condition) > _LONGEST_VALUE:
            raise ValueError(name)
        yield condition


def _ranges(calls: Sequence[JsonObject]) -> Iterator[str]:
    for name in sorted({n for call in calls for n, v in call.items() if type(v) in (int, float)}):
        values = [call[name] for call in calls if type(call.get(name)) in (int, float)]
        if name.lower().endswith("id"):
            yield f"args.{name} in {sorted(set(values))}"
        else:
            yield f"args.{name} >= {min(0, *values)} && args.{name} <= {max(values)}"


def _test(calls: list[Answered], expect: str) -> JsonObject:
    """From the shortest call. What people wrote in it stays out of the policy."""
    example = min(calls, key=lambda each: len(json.dumps(each.call.arguments)))
    arguments = {
        name: "Text" if isinstance(value, str) and _FREE_TEXT.fullmatch(name.lower()) else value
        for name, value in example.call.arguments.items()
    }
    context = {"context": example.context} if example.context else {}
    return {"call": example.call.tool, "args": arguments, **context, "expect": expect}


def _tests_of(refused: list[Answered]) -> list[JsonObject]:
    return [_test(refused, "ask")] if refused else []
