"""Takes one call as far as it can go now, from wherever the log says that it is."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from sandbox.errors import ApprovalError, RunError, StoreError
from sandbox.gate.attempt import Admitted, Attempt, new_id
from sandbox.gate.consent import Consent
from sandbox.gate.recorder import HELD_BACK, Recorder
from sandbox.models import Result, Status
from sandbox.store import Store, calls
from sandbox.store.records import APPROVED, ENDED, HELD, RUNNING, Record, now

if TYPE_CHECKING:
    from sandbox.registry import Registry

GRACE = 15.0  # seconds past its timeout that a call running elsewhere is waited for

BROKEN = "This call failed inside the sandbox, through no fault of its own. Tell the user."
_WAITING = "This call has not run: it waits for a person's approval."
_APPROVED = "This call has not run yet: it is approved, and waits for its turn."
_RUNNING = "This call is still running. Do not repeat it."
_OTHER_CALL = "This call did not run: its key has been used for a different call."

log = logging.getLogger("sandbox.gate")

# Steps 1 to 4 of the gate. Text is the id of the request that the call now waits on.
Admit = Callable[[Attempt], Admitted | Result | str]


class Turns:
    def __init__(
        self, store: Store, registry: "Registry", recorder: Recorder, consent: Consent, admit: Admit
    ) -> None:
        self._store = store
        self._sql = store.database.read
        self._registry = registry
        self._recorder = recorder
        self._consent = consent
        self._admit = admit

    def take(self, attempt: Attempt, held: bool) -> Admitted | Result:
        """`held`: an earlier call of the batch is pending, so this one must not start."""
        while True:
            try:
                step = self._first_step(attempt, held)
            except calls.Overtaken:
                attempt.allowance = None  # it may have been revoked
                continue
            if not isinstance(step, str):
                return step
            if self._consent.approver is not None and not held:
                self._consent.ask(step, attempt.scope)
            return self.carry_on(replace(attempt, id=step), held)

    def carry_on(self, attempt: Attempt, held: bool = False) -> Admitted | Result:
        """For a call that is in the log: start it if it is approved, else say how it stands."""
        while True:
            last = self._latest(attempt)
            try:
                if last.status in (Status.PENDING, APPROVED):
                    return self._act_on_request(attempt, last, held)
            except calls.Overtaken:
                continue
            if last.status == RUNNING:
                last = self._wait_for_end(attempt, last)
            elif last.kind == "answer":  # a rejection, which has now reached its run
                with self._store.write() as writer:
                    calls.drop_request(writer.sql, last.call_id)
            return present(last)

    def _first_step(self, attempt: Attempt, held: bool) -> Admitted | Result | str:
        records = calls.history(self._sql, attempt.id) if attempt.after is not None else []
        if records:
            if not self._recorder.is_repeat(attempt, records[0]):
                stranger = replace(attempt, id=new_id(), after=None)
                return self._recorder.end(stranger, Status.INVALID, _OTHER_CALL)
            last = records[-1]
            if last.status != HELD:
                return str(last.body["request"]) if last.kind == "join" else attempt.id
            attempt.after = last.seq
        return self._recorder.hold(attempt) if held else self._admit_or_fail(attempt)

    def _admit_or_fail(self, attempt: Attempt) -> Admitted | Result | str:
        try:
            return self._admit(attempt)
        except (StoreError, calls.Overtaken):
            raise
        except Exception:  # doubt means no, and the log says so
            log.exception("%s failed in the gate.", attempt.id)
            return self._recorder.end(attempt, Status.ERROR, BROKEN)

    def _latest(self, attempt: Attempt) -> Record:
        last = calls.standing(self._sql, attempt.id)
        if last is None or not last.call_id or last.run_id != attempt.run.id:
            raise RunError(f"The run {attempt.run.id} has no call {attempt.id!r}.")
        return last

    def _act_on_request(self, attempt: Attempt, last: Record, held: bool) -> Admitted | Result:
        rows = calls.requests(self._sql, "call_id = ?", last.call_id)
        calls.expect(self._sql, last.call_id, last.seq)
        try:
            if not rows or rows[0].seq != last.seq:
                raise ApprovalError(f"The request {last.call_id} is missing from the store.")
            if rows[0].expires <= now():
                calls.settle(self._store)
                raise calls.Overtaken
            if last.status != APPROVED or held or attempt.scope.cancelled:
                return present(last)
            step = self._admit_or_fail(self._consent.approved(attempt, rows[0]))
        except ApprovalError as error:
            log.error("%s", error)
            with self._store.write() as writer:
                calls.expect(writer.sql, last.call_id, last.seq)
                calls.withdraw(writer, last, {"content": f"The call did not run. {error}"})
            raise calls.Overtaken from None
        return present(last) if isinstance(step, str) else step

    def _wait_for_end(self, attempt: Attempt, last: Record) -> Record:
        offer = self._registry.offers.get(last.tool)
        for _ in pauses((offer.grants.limits.timeout if offer else 0) + GRACE):
            calls.settle(self._store)
            last = self._latest(attempt)
            if last.status != RUNNING or attempt.scope.cancelled:
                break
        return last


def present(last: Record) -> Result:
    """How a call stands, by its latest record."""
    if last.status in ENDED:
        return last.result()
    content = {APPROVED: _APPROVED, RUNNING: _RUNNING, HELD: HELD_BACK}.get(last.status, _WAITING)
    return Result(last.call_id, Status.PENDING, None, content, last.tool)


def pauses(timeout: float | None) -> Iterator[None]:
    """Yields at once, and then at growing intervals until the time is up."""
    deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
    pause = 0.002
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(pause, left))
        pause = min(pause * 2, 0.1)
        yield
