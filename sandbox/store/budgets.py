"""Budgets. Each charge stores its account's running total, so no sum is ever read row by row."""

from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

from sandbox.amounts import ZERO, charged
from sandbox.errors import OverBudget
from sandbox.models import Charge
from sandbox.store.database import Sql, Statement
from sandbox.store.records import digest, now, to_json

_LATEST = (
    "SELECT time, total, coalesce(clock, time) FROM spending"
    " WHERE account = ? AND time <= ? ORDER BY time DESC LIMIT 1"
)
_ADD = "INSERT INTO spending VALUES (?, ?, ?, ?)"
_FOR_EVER = 2**62
_SKEW = 1_000_000  # microseconds by which two machines' clocks may differ


def plan(
    sql: Sql, run_id: str, charges: Iterable[Charge]
) -> tuple[list[Statement], OverBudget | None]:
    """What to write, and the refusal if one of the charges does not fit."""
    statements = []
    for charge in charges:
        account = (run_id if charge.per_run else "") + _hashed(charge.account)
        last_time, last_total, last_clock = _latest(sql, account, _FOR_EVER)
        clock = now()
        time = max(clock, last_time + 1)
        if clock < last_time - _SKEW:
            # The clock has been set back, and nobody can tell which reading was right. The
            # account's own time goes on from where it was, so each charge counts for one window.
            time += max(0, clock - last_clock)
        lapsed = ZERO
        if charge.window is not None:
            lapsed = _latest(sql, account, max(0, time - int(charge.window * 1e6)))[1]
        try:
            total = charged(last_total, charge, lapsed)
        except OverBudget as refusal:
            new_reading = Statement(_ADD, (account, time, str(last_total), clock))
            return [new_reading] if clock < last_clock else [], refusal
        statements.append(Statement(_ADD, (account, time, str(total), clock)))
    return statements, None


@lru_cache(maxsize=1024)
def _hashed(account: str) -> str:
    """An account's name may hold an argument, of any length or secrecy."""
    return digest(to_json(account))[:32]


def _latest(sql: Sql, account: str, until: int) -> tuple[int, Decimal, int]:
    [(time, total, clock)] = sql(_LATEST, (account, until)) or [(0, "0", 0)]
    return time, Decimal(total), clock
