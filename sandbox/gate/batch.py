"""Takes the calls of one reply through the gate, in the order that `ordering` gives."""

import contextvars
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from sandbox.gate.ordering import MOST_TOGETHER, Order, Turn
from sandbox.gate.states import Received, Waiting
from sandbox.models import Result
from sandbox.scope import Scope

if TYPE_CHECKING:
    from sandbox.gate.gate import Gate

SIDE_BY_SIDE = 8

Steps = Iterator[Result | None]


class Batch:
    """Steps 1 to 4 stay in the caller's thread, so prompts, budgets and the log keep the order."""

    def __init__(
        self, gate: Gate, threads: ThreadPoolExecutor, calls: Sequence[Received], scope: Scope
    ) -> None:
        self._gate, self._threads, self._calls, self._scope = gate, threads, calls, scope
        self._asked: dict[int, Waiting] = {}  # before their turn
        self._admitted: list[tuple[int, Steps, Turn]] = []  # and not yet given a thread
        self._results: dict[int, Result | Future[Result]] = {}

    def results(self, refusal: Callable[[Received], Received | None]) -> list[Result]:
        order, last = Order(), len(self._calls) - 1
        try:
            for position, call in enumerate(self._calls):
                turn = order.turn(self._runs_alone(call))
                # Reads start together. Else their threads would slow this one, for no gain.
                if turn.alone or position >= SIDE_BY_SIDE:
                    self._launch()
                if position >= SIDE_BY_SIDE:
                    self._result(position - SIDE_BY_SIDE)
                turn.wait()
                steps = self._gate.take(self._state(position, refusal(call), turn))
                if result := next(steps):
                    turn.end(result)
                    self._results[position] = result
                elif turn.alone or position == last:  # no thread is needed
                    self._launch()
                    self._results[position] = _finish(steps, turn)
                else:
                    self._admitted.append((position, steps, turn))
            self._launch()
            return list(map(self._result, range(last + 1)))
        except BaseException:
            self._scope.cancel()
            for _, steps, turn in self._admitted:  # each has a decision, which needs its outcome
                _finish(steps, turn)
            raise

    def _state(self, position: int, refused: Received | None, turn: Turn) -> Received | Waiting:
        state = refused or self._asked.get(position) or self._calls[position]
        ask_for_rest = partial(self._ask_for_rest, position)
        return replace(state, scope=self._scope.part(), held=turn.held, ask_for_rest=ask_for_rest)

    def _ask_for_rest(self, position: int, pending_id: str) -> None:
        """Make the requests of the calls behind a pending one, so that a person sees them all."""
        self._launch()  # a person may take long
        behind = [pending_id]
        for later in range(position + 1, min(position + MOST_TOGETHER, len(self._calls))):
            call = self._calls[later]
            if later in self._asked:
                return  # an earlier call has done this
            if self._runs_alone(call):
                if self._gate.pipeline.request_ahead(call, behind):
                    self._asked[later] = Waiting(call.id, call.run, call.scope, ask=True)
                elif call.after is None:
                    return  # with no key, a held call never runs, so nothing can follow it
                behind = [*behind, call.id]

    def _runs_alone(self, call: Received) -> bool:
        return self._gate.pipeline.registry.judge.keeps_order(call.sent.name)

    def _launch(self) -> None:
        while self._admitted:
            position, steps, turn = self._admitted.pop(0)
            in_context = contextvars.copy_context().run
            self._results[position] = self._threads.submit(in_context, _finish, steps, turn)

    def _result(self, position: int) -> Result:
        result = self._results[position]
        return result if isinstance(result, Result) else result.result()


def _finish(steps: Steps, turn: Turn) -> Result:
    result = None
    try:
        result = next(filter(None, steps))
        return result
    finally:
        turn.end(result)
