"""One tool, as the policy offers it to the model."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from queue import Empty, SimpleQueue

from sandbox.errors import IsolationError
from sandbox.forks import PerProcess
from sandbox.grants import PLACEHOLDER, Grants, inside
from sandbox.isolation.backend import Ending, Runner, confines
from sandbox.isolation.job import CANCELLED
from sandbox.models import Call, Isolation, Json, JsonObject, Outcome, Status
from sandbox.registry.outcome import interpret
from sandbox.registry.secrets import Secrets
from sandbox.scope import Scope
from sandbox.text import size
from sandbox.tools.validation import Validator

MOST_RUNNING = 64
MOST_WAITING = 1_024

_OVERLOADED = "Too many calls are waiting, so this one did not run. Try it again later."
_BROKE_OFF = (
    "The sandbox failed while this call ran, through no fault of the call. It may have done part "
    "of its work. Tell the user."
)
_UNCONFINED = {
    "host": "NOT CONFINED: it runs in the application's own process, with all of its access",
    "process": "NOT CONFINED: it runs in its own process, with your files and network in reach",
}

log = logging.getLogger(__name__)


class Capacity:
    """Bounds how many calls run at once, and how many wait for their turn."""

    def __init__(self) -> None:
        self._state = PerProcess(lambda: (_places(), list[Scope]()))

    def enter(self, scope: Scope) -> bool:
        """False if too many are waiting, or if the call is cancelled while it waits."""
        places, waiting = self._state.get()
        if len(waiting) >= MOST_WAITING:
            return False
        waiting.append(scope)
        try:
            while not scope.cancelled:
                try:
                    return places.get(timeout=0.1)
                except Empty:
                    continue
            return False
        finally:
            waiting.remove(scope)

    def leave(self) -> None:
        self._state.get()[0].put(True)


def _places() -> SimpleQueue[bool]:
    """A semaphore, at a fraction of the cost of the one in `threading`."""
    places: SimpleQueue[bool] = SimpleQueue()
    for _ in range(MOST_RUNNING):
        places.put(True)
    return places


@dataclass(kw_only=True)
class Offer:
    name: str
    description: str
    schema: JsonObject
    grants: Grants
    isolation: Isolation
    builtin: str | None
    identity: str  # tells this tool's code from another's of the same name
    validator: Validator
    runner: Runner
    secrets: Secrets
    capacity: Capacity
    in_copy: Callable[[str], Grants] | None = None  # its grants in a run's private copy

    def grants_in(self, run_id: str) -> Grants:
        """Raises Refusal if the run's copy cannot be made."""
        return self.in_copy(run_id) if self.in_copy else self.grants

    @property
    def is_held(self) -> bool:
        """Whether it is kept from the model for now."""
        return False

    @cached_property
    def is_confined(self) -> bool:
        return confines(self.isolation)

    def validate(self, arguments: JsonObject) -> JsonObject:
        return self.validator.validate(arguments)

    def check_ready(self, run_id: str, scope: Scope) -> None:
        """Raises Refusal if the call could not run, so that nobody is asked to approve it."""

    def run(self, call: Call, context: Mapping[str, Json], scope: Scope) -> Outcome:
        if not self.capacity.enter(scope):
            if scope.cancelled:
                return Outcome(Status.ERROR, content=CANCELLED)
            return Outcome(Status.LIMIT, content=_OVERLOADED, limit="queue")
        try:
            ending = self.runner.run(call, context, scope)
        except Exception as error:
            ending = self._failure(error)
        finally:
            self.capacity.leave()
        return self._interpret(ending)

    @cached_property
    def digest(self) -> str:
        """What an approval is bound to: the tool's definition, its code and its grants."""
        grants, files = self.grants, self.grants.files
        # Hidden paths outside the grants, such as the store, change nothing and differ by machine.
        granted = files.read + files.write
        hide = tuple(p for p in files.hide if "**" in p or any(inside(p, g) for g in granted))
        # Every field counts, so that no new kind of grant is forgotten. A key may be rotated.
        reach = {field.name: getattr(grants, field.name) for field in fields(grants)}
        reach |= {"files": replace(files, hide=hide), "secrets": sorted(grants.secrets)}
        # The placeholders of other tools' secrets give it nothing.
        reach["env"] = {n: value for n, value in grants.env.items() if n not in self.secrets.names}
        parts = [self.name, self.description, self.schema, self.identity, self.isolation, reach]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=repr).encode()).hexdigest()

    def reach(self) -> list[str]:
        if self.isolation == "host":
            return [_UNCONFINED["host"]]
        grants, files, limits = self.grants, self.grants.files, self.grants.limits
        hidden = (p for p in files.hide if any(inside(p, folder) for folder in files.read))
        anywhere = list({glob: 0 for _, glob in files.hide_below if files.read or files.write})
        proxied = [name for name, value in grants.secrets.items() if PLACEHOLDER + name in value]
        kinds: dict[str, Iterable[object]] = {
            "reads": files.read,
            "writes": files.write,
            "cannot read": [*hidden, *anywhere[:3], *["and more"] * (len(anywhere) > 3)],
            "connects to": grants.network,
            "holds secrets": (name for name in grants.secrets if name not in proxied),
            "uses, through the proxy": proxied,
            "sees variables": (name for name in grants.env if name not in self.secrets.names),
        }
        joined = {kind: ", ".join(map(str, items)) for kind, items in kinds.items()}
        lines = [f"{kind}: {items}" for kind, items in joined.items() if items]
        if self.in_copy:
            lines.insert(0, f"works in the run's private copy of {grants.workdir}")
        if not self.is_confined:
            lines.insert(0, _UNCONFINED["process"])
        children = f", {limits.processes} child processes" if limits.processes else ""
        return [
            *(lines or ["no files, network or secrets"]),
            f"limits: {limits.timeout:g} s, {size(limits.memory)} of memory{children}",
        ]

    def _failure(self, error: Exception) -> Ending:
        problem = self.secrets.scrub(str(error))
        if isinstance(error, IsolationError):  # which runners raise only before a call starts
            log.error("%s could not be run: %s", self.name, problem)
            return Ending(problem=f"The tool could not be run: {problem}")
        log.error("%s was stopped by a failure of the sandbox.", self.name, exc_info=error)
        return Ending(problem=_BROKE_OFF)

    def _interpret(self, ending: Ending) -> Outcome:
        if (ending.reply and ending.reply.failed) or ending.problem:
            ending.notes += self._placeholders_in(
                f"{ending.problem} {ending.reply and ending.reply.value}"
            )
        return interpret(ending, self.grants.limits, self.secrets)

    def _placeholders_in(self, error: str) -> tuple[str, ...]:
        shown = error.lower().replace("-", "_")
        return tuple(
            f"This tool has only a placeholder for {name}. `secrets: [{name}]` would let it use it."
            for name in self.secrets.names
            if name not in self.grants.secrets and PLACEHOLDER + name.lower() in shown
        )
