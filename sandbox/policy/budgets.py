"""Turns a budget into the charge that one call makes on it. The store does the counting."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sandbox.models import Charge, Json, JsonObject
from sandbox.policy.conditions import Expression, Unjudgeable
from sandbox.policy.document import Where


@dataclass(frozen=True, slots=True)
class Budget:
    account: str  # leaves the maximum out, so that changing it forgets nothing spent
    maximum: float
    amount: Expression | None  # None counts calls
    per: Expression | None
    window: float | None
    refusal: str
    where: Where
    asks: bool  # a call past the maximum asks a person, and is not denied

    @property
    def per_run(self) -> bool:
        return self.per is None and self.window is None

    def charge(self, arguments: JsonObject, context: Mapping[str, Json]) -> Charge:
        amount = self.amount.value(arguments, context) if self.amount else 1
        if type(amount) not in (int, float) or not 0 <= amount < math.inf:
            raise Unjudgeable("the amount must be a number, and not negative")
        account = self.account
        if self.per:
            account += " " + _holder(self.per.value(arguments, context))
        return Charge(
            account, amount, self.maximum, self.refusal, self.per_run, self.window, self.asks
        )


def tightest(budgets: Iterable[Budget]) -> tuple[Budget, ...]:
    """One budget for each account, so that no call is counted twice."""
    loosest_first = sorted(budgets, key=lambda budget: -budget.maximum)
    return tuple({budget.account: budget for budget in loosest_first}.values())


def _holder(value: Json) -> str:
    if value is None:
        raise Unjudgeable("`per` has no value")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # Hashed, because it may be long, or an argument that the log redacts.
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
