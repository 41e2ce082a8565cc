"""The application's handle on the gate. `sandbox.gate.pipeline` has the steps of a call."""

import os
import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Self

from sandbox.approvals import Approvals, Approver, Stops
from sandbox.errors import InvalidArguments, RunError
from sandbox.gate.gate import Gate
from sandbox.gate.review import judge_edit, review_waiting
from sandbox.gate.states import RunState
from sandbox.models import Json, JsonObject
from sandbox.policy import Policy, load_policy
from sandbox.redaction import Scrubber, map_text
from sandbox.registry import Registry
from sandbox.registry.secrets import SHORTEST
from sandbox.run import Run
from sandbox.scope import Scope
from sandbox.store import calls, open_store, runs
from sandbox.tools.arguments import parse
from sandbox.tools.wire import schemas_for


class Executor:
    """Thread-safe, and usable on both sides of a fork."""

    def __init__(
        self,
        policy: str | os.PathLike[str],
        tools: Iterable[object] = (),
        approver: Approver | None = None,
        store: str | os.PathLike[str] | None = None,
        *,
        isolation: str | None = None,
    ) -> None:
        if approver is not None and not callable(approver):
            raise TypeError("approver must be a function from an ApprovalRequest to an Answer.")
        loaded = self._load_policy(policy)
        self._tools, self._isolation = tuple(tools), isolation
        self._reloading = threading.Lock()
        with ExitStack() as opened:
            self.store = opened.enter_context(open_store(store))
            self.store.prepare_to_write()
            calls.settle(self.store)
            registry = self._make_registry(loaded)
            opened.callback(registry.close)
            self._gate = gate = Gate(self.store, registry, approver)
            opened.callback(gate.close)
            review_waiting(self.store, gate.pipeline)
            self.approvals = Approvals(
                self.store,
                scrub=lambda text: gate.pipeline.recorder.scrub(text),
                judge_edit=lambda stored, edit: judge_edit(gate.pipeline, stored, edit),
            )
            self.stops = Stops(self.store)
            self.stop, self.lift = self.stops.stop, self.stops.lift
            self._opened = opened.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def registry(self) -> Registry:
        """The policy in force, bound to its tools."""
        return self._gate.pipeline.registry

    @property
    def policy(self) -> Policy:
        return self.registry.judge.policy

    def close(self) -> None:
        """End all workers, and sign the log."""
        with Scope().deferring_interrupts():
            self._opened.close()

    def schemas(self, api: str = "chat") -> list[JsonObject]:
        """The tools that the policy offers, for the "chat", "responses" or "anthropic" API."""
        return schemas_for(api, self.registry.schemas())

    def has_effects(self, name: str) -> bool:
        return self.registry.judge.has_effects(self.registry.policy_name(name))

    def keeps_order(self, name: str) -> bool:
        """Whether a call of this tool runs alone, in its place among the calls of a reply."""
        return self.registry.judge.keeps_order(self.registry.policy_name(name))

    def reload(self) -> None:
        """Read the policy again. If it cannot be used, this raises, and the old one stays."""
        with self._reloading:
            registry = self._make_registry(self._load_policy(self.policy.path))
            try:
                with Scope().deferring_interrupts():
                    self._gate.swap(registry)
            finally:
                if self.registry is not registry:
                    registry.close()
            review_waiting(self.store, self._gate.pipeline)

    def start(
        self,
        prompt: str = "",
        context: Mapping[str, Json] | None = None,
        *,
        secrets: Mapping[str, str] | None = None,
    ) -> Run:
        """Begin a conversation. `context` is what the application knows, such as the user.

        `secrets` are this run's values for the policy's `credentials`. They are never stored.
        """
        if not isinstance(prompt, str):
            raise TypeError(f"The prompt must be text, not {type(prompt).__name__}.")
        run = self._state("", _checked(context), secrets)
        scrub = partial(self._gate.scrub, run)
        body = {
            "context": map_text(run.context, scrub),
            "policy": self.policy.digest,
            "policy_path": str(self.policy.path),
        }
        with Scope().deferring_interrupts():
            run.id = runs.begin(self.store, body, scrub(prompt))
        return Run(self._gate, run)

    def resume(
        self,
        run_id: str,
        context: Mapping[str, Json] | None = None,
        *,
        secrets: Mapping[str, str] | None = None,
    ) -> Run:
        """Carry on with a run, from any process. A `context`, if given, must be the run's own."""
        with Scope().deferring_interrupts():
            stored = runs.opening(self.store.read, run_id).body["context"]
            calls.settle(self.store)
        run = self._state(run_id, stored if context is None else _checked(context), secrets)
        if runs.pairs(map_text(run.context, partial(self._gate.scrub, run))) != runs.pairs(stored):
            raise RunError(f"The run {run_id} was started with a different context.")
        return Run(self._gate, run)

    def _load_policy(self, path: str | os.PathLike[str]) -> Policy:
        return load_policy(path)

    def _make_registry(self, policy: Policy) -> Registry:
        protected = self.store.protected
        return Registry(policy, self._tools, protected=protected, isolation=self._isolation)

    def _state(
        self, run_id: str, context: JsonObject, secrets: Mapping[str, str] | None
    ) -> RunState:
        if not secrets:
            return RunState(run_id, context)
        for name, value in secrets.items():
            if name not in self.policy.credentials:
                # The name is not repeated, in case name and value were swapped.
                known = ", ".join(self.policy.credentials) or "none"
                raise RunError(
                    f"A run's secrets must be among the policy's `credentials`: {known}."
                )
            if not (isinstance(value, str) and len(value) >= SHORTEST and value.isprintable()):
                raise RunError(
                    f"The secret {name} must be one line of at least {SHORTEST} characters."
                )
        scrubber = Scrubber({value: f"[secret {name}]" for name, value in secrets.items()})
        return RunState(run_id, context, dict(secrets), scrubber)


def _checked(context: Mapping[str, Json] | None) -> JsonObject:
    try:
        return parse(context)
    except InvalidArguments as error:
        raise RunError(f"A run's context must be a JSON object. {error}") from None
