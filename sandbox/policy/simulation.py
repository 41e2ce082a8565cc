"""An imagined run, for `sandbox policy test` and `explain`. No tool runs and nothing is stored."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from difflib import get_close_matches
from typing import Any

from sandbox.amounts import charged
from sandbox.errors import InvalidArguments, OverBudget
from sandbox.models import Call, Decision, Event, Json, JsonObject, Status, Verdict
from sandbox.policy.document import Where
from sandbox.policy.judge import Judge

# Steps 1 and 2 of the gate: from a tool's name and raw arguments to what the rules see.
Validate = Callable[[str, object], JsonObject]


class Simulation:
    def __init__(self, judge: Judge, validate: Validate, context: Mapping[str, Json]) -> None:
        self._judge = judge
        self._validate = validate
        self._context = context
        self._events: list[Event] = []
        self._memory = judge.memory(context, lambda after: self._events[after:])
        self._spent: defaultdict[str, Decimal] = defaultdict(Decimal)

    def add(self, kind: Any, text: str, **details: Any) -> None:
        self._events.append(Event(len(self._events) + 1, kind, text, **details))

    def call(self, tool: str, arguments: object) -> Call:
        known = tool in self._judge.facts
        return Call("", "", tool, self._validate(tool, arguments) if known else {})

    def decide(self, call: Call) -> Decision:
        decision = self._judge.decide(call, self._context, self._memory)
        for charge in decision.charges:
            try:
                charged(self._spent[charge.account], charge)
            except OverBudget as error:
                if not charge.asks:
                    why = str(error)
                    return replace(decision, verdict=Verdict.DENY, reason=why, why=(why,))
                asked = decision.why if decision.verdict is Verdict.ASK else ()
                decision = replace(decision, verdict=Verdict.ASK, why=(*asked, str(error)))
        return decision

    def assume(self, call: Call, status: Status, value: Json) -> None:
        """Go on as if `call` had run, approved if need be, and ended like this."""
        decision = self.decide(call)
        if decision.verdict is Verdict.DENY:
            raise ValueError(f"this earlier call is denied. {' '.join(decision.why)}")
        for charge in decision.charges:
            approved = replace(charge, maximum=math.inf)
            self._spent[charge.account] = charged(self._spent[charge.account], approved)
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        self.add("call", text, call=call, status=status, value=value, labels=decision.labels)


@dataclass(frozen=True, slots=True)
class Trial:
    name: str
    line: int
    expected: str
    got: str
    why: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return self.got == self.expected


def run_tests(judge: Judge, validate: Validate) -> Iterator[Trial]:
    policy = judge.policy
    for index, test in enumerate(policy.tests):
        simulation = Simulation(judge, validate, test.get("context", {}))
        simulation.add("user", test.get("prompt", ""))
        where: Where = ("tests", index)
        try:
            for number, step in enumerate(test.get("after", ())):
                where = ("tests", index, "after", number)
                _take_step(judge, simulation, step)
            where = ("tests", index)
            got, why = _outcome(judge, simulation, test)
        except (ValueError, InvalidArguments) as error:
            raise policy.error(where, str(error)) from None
        line = policy.document.line(where)
        yield Trial(test.get("name") or test["call"], line, test["expect"], got, why)


def _take_step(judge: Judge, simulation: Simulation, step: JsonObject) -> None:
    if step.keys() in ({"user"}, {"untrusted"}):
        simulation.add(*next(iter(step.items())))
    elif "call" in step and step.keys() - {"call", "args"} in (set(), {"result"}, {"error"}):
        status = Status.ERROR if "error" in step else Status.OK
        call = _call(judge, simulation, step)
        simulation.assume(call, status, step.get("error", step.get("result", "")))
    else:
        raise ValueError("a step is `user`, `untrusted`, or `call` with a `result` or an `error`.")


def _outcome(judge: Judge, simulation: Simulation, test: JsonObject) -> tuple[str, tuple[str, ...]]:
    try:
        decision = simulation.decide(_call(judge, simulation, test))
    except InvalidArguments as error:
        return "invalid", (str(error),)
    return str(decision.verdict), decision.why


def _call(judge: Judge, simulation: Simulation, step: JsonObject) -> Call:
    # A misspelt tool is denied, so a test that expects `deny` would pass for the wrong reason.
    name, tools = step["call"], judge.policy.tools
    if name not in tools and (close := get_close_matches(name, tools, n=1, cutoff=0.87)):
        raise ValueError(f"the policy lists no tool {name!r}. Did you mean {close[0]!r}?")
    return simulation.call(name, step.get("args", {}))
