"""The arithmetic of budgets, for the store and for `policy test` alike."""

from decimal import Context, Decimal

from sandbox.errors import OverBudget
from sandbox.models import Charge

ZERO = Decimal(0)

# Decimal, so that 0.1 and 0.2 fit in 0.3; and with enough digits to add any floats exactly.
_EXACT = Context(prec=700)


def charged(total: Decimal, charge: Charge, lapsed: Decimal = ZERO) -> Decimal:
    """An account's total after a charge. `lapsed` is the part of it from before the window."""
    amount = Decimal(str(charge.amount))
    if not amount.is_finite() or amount < 0:
        raise OverBudget("An amount that counts toward a budget must be zero or more.")
    total = _EXACT.add(total, amount)
    if _EXACT.subtract(total, lapsed) > Decimal(str(charge.maximum)):
        raise OverBudget(charge.refusal)
    return total
