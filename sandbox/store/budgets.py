"""Budgets. Each charge stores its account's running total, so no sum is ever read row by row."""

from collections.abc import Iterable
from decimal import Context, Decimal
from functools import lru_cache

from sandbox.errors import OverBudget
from sandbox.models import Charge
from sandbox.store.database import Sql
from sandbox.store.records import digest, now, to_json

# Decimal, so that 0.1 and 0.2 fit in 0.3; and with enough digits to add any floats exactly.
_EXACT = Context(prec=700)
_LATEST = (
    "SELECT time, total FROM spending WHERE account = ? AND time <= ? ORDER BY time DESC LIMIT 1"
)
_FOR_EVER = 2**62


def check(sql: Sql, run_id: str, charges: Iterable[Charge]) -> None:
    for charge in charges:
        _entry(sql, run_id, charge)


def reserve(sql: Sql, run_id: str, charges: Iterable[Charge]) -> None:
    """Within the transaction that starts the call, which `OverBudget` undoes as a whole."""
    for charge in charges:
        sql("INSERT INTO spending VALUES (?, ?, ?)", _entry(sql, run_id, charge))


def _entry(sql: Sql, run_id: str, charge: Charge) -> tuple[str, int, str]:
    amount = Decimal(str(charge.amount))
    if not amount.is_finite() or amount < 0:
        raise OverBudget("An amount that counts toward a budget must be zero or more.")
    account = (run_id if charge.per_run else "") + _hashed(charge.account)
    last, total = _total(sql, account, _FOR_EVER)
    spent = total = _EXACT.add(total, amount)
    clock = now()
    if charge.window is not None:
        start = max(0, clock - int(charge.window * 1e6))
        spent = _EXACT.subtract(total, _total(sql, account, start)[1])
    if spent > Decimal(str(charge.maximum)):
        raise OverBudget(charge.refusal)
    return account, max(clock, last + 1), str(total)


@lru_cache(maxsize=1024)
def _hashed(account: str) -> str:
    """An account's name may hold an argument, of any length or secrecy."""
    return digest(to_json(account))[:32]


def _total(sql: Sql, account: str, until: int) -> tuple[int, Decimal]:
    [(time, total)] = sql(_LATEST, (account, until)) or [(0, "0")]
    return time, Decimal(total)
