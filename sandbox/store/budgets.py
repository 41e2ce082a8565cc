"""Budgets. Each charge stores its account's running total, so no sum is ever read row by row."""

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from sandbox.amounts import ZERO, charged
from sandbox.errors import OverBudget
from sandbox.models import Charge
from sandbox.store.database import Row, Sql, Statement
from sandbox.store.records import NEVER, digest, now, to_json

_LATEST = (
    "SELECT time, total, coalesce(clock, time) FROM spending"
    " WHERE account = ? AND time <= ? ORDER BY time DESC LIMIT 1"
)
_ADD = "INSERT INTO spending VALUES (?, ?, ?, ?, ?)"
_SKEW = 1_000_000  # microseconds by which two machines' clocks may differ


class _Balance(NamedTuple):
    time: int  # the account's own, which never goes back
    total: Decimal
    lapsed: Decimal  # the part of the total from before the window


class Spending:
    """The accounts that one commit charges. Iterating gives their names, to be locked."""

    def __init__(self, charges: Iterable[tuple[str, Charge]]) -> None:
        self.statements: list[Statement] = []
        self._clock = now()
        self._windows = {_account(run_id, each): _window(each) for run_id, each in charges}
        self._balances: dict[str, _Balance] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._windows)

    def queries(self) -> Iterator[Statement]:
        for account, window in self._windows.items():
            yield Statement(_LATEST, (account, NEVER))
            if window:
                yield Statement(_LATEST, (account, max(0, self._clock - window)))

    def read(self, answers: Iterator[list[Row]], sql: Sql) -> None:
        """Take in the answers to `queries`."""
        clock = self._clock
        for account, window in self._windows.items():
            [(last_time, total, last_clock)] = next(answers) or [(0, "0", 0)]
            earlier, time = next(answers) if window else [], max(clock, last_time + 1)
            if window and clock < last_time - _SKEW:
                # The clock has been set back, and nobody can tell which reading was right. The
                # account's time goes on from where it was, so each charge counts for one window.
                time += max(0, clock - last_clock)
                earlier = sql(_LATEST, (account, max(0, time - window)))
                if clock < last_clock - _SKEW:  # stored even if the charge is refused
                    self.statements.append(Statement(_ADD, (account, time, total, clock, window)))
                    time += 1
            lapsed = Decimal(earlier[0][1]) if earlier else ZERO
            self._balances[account] = _Balance(time, Decimal(total), lapsed)

    def take(self, run_id: str, charges: Sequence[Charge], spends: bool) -> OverBudget | None:
        """All of the charges or none. Without `spends` they only have to fit."""
        totals: dict[str, Decimal] = {}
        for charge in charges:
            account = _account(run_id, charge)
            _, total, lapsed = self._balances[account]
            try:
                totals[account] = charged(totals.get(account, total), charge, lapsed)
            except OverBudget as refusal:
                return refusal
        for account, total in totals.items() if spends else ():
            time, _, lapsed = self._balances[account]
            row = (account, time, str(total), self._clock, self._windows[account])
            self.statements.append(Statement(_ADD, row))
            self._balances[account] = _Balance(time + 1, total, lapsed)
        return None


def _account(run_id: str, charge: Charge) -> str:
    return (run_id if charge.per_run else "") + _hashed(charge.account)


def _window(charge: Charge) -> int:
    return 0 if charge.window is None else max(1, min(int(charge.window * 1e6), NEVER))


@lru_cache(maxsize=1024)
def _hashed(account: str) -> str:
    """An account's name may hold an argument, of any length or secrecy."""
    return digest(to_json(account))[:32]
