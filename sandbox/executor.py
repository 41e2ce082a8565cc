"""The application's handle on the gate. `sandbox.gate.pipeline` has the steps of a call."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

from sandbox.approvals import Approver
from sandbox.errors import InvalidArguments, RunError
from sandbox.gate.gate import Gate
from sandbox.gate.pipeline import Pipeline
from sandbox.models import Json, JsonObject
from sandbox.policy import Policy, load_policy
from sandbox.registry import Registry
from sandbox.run import Run
from sandbox.scope import Scope
from sandbox.store import calls, open_store, runs
from sandbox.tools.arguments import parse
from sandbox.tools.wire import schemas_for

if TYPE_CHECKING:
    from sandbox.tools.tool import Tool


class Executor:
    """Thread-safe, and usable on both sides of a fork."""

    def __init__(
        self,
        policy: str | os.PathLike[str],
        tools: Iterable["Tool[..., Any]"] = (),
        approver: Approver | None = None,
        store: str | os.PathLike[str] | None = None,
        *,
        isolation: str | None = None,
    ) -> None:
        if approver is not None and not callable(approver):
            raise TypeError("approver must be a function from an ApprovalRequest to an Answer.")
        loaded = load_policy(policy)
        with ExitStack() as opened:
            self.store = opened.enter_context(open_store(store))
            self.store.prepare_to_write()
            calls.settle(self.store)
            protected = self.store.protected
            registry = Registry(loaded, tuple(tools), protected=protected, isolation=isolation)
            opened.callback(registry.close)
            self._gate = Gate(self.store, Pipeline(self.store, registry, approver))
            opened.callback(self._gate.close)
            self.approvals = self._gate.pipeline.consent.approvals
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

    def start(self, prompt: str = "", context: Mapping[str, Json] | None = None) -> Run:
        """Begin a conversation. `context` is what the application knows, such as the user."""
        if not isinstance(prompt, str):
            raise TypeError(f"The prompt must be text, not {type(prompt).__name__}.")
        known, recorder = _checked(context), self._gate.pipeline.recorder
        body = {
            "context": recorder.scrubbed(known),
            "policy": self.policy.digest,
            "policy_path": str(self.policy.path),
        }
        with Scope().deferring_interrupts():
            return Run(self._gate, runs.begin(self.store, body, recorder.scrub(prompt)), known)

    def resume(self, run_id: str, context: Mapping[str, Json] | None = None) -> Run:
        """Carry on with a run, from any process. A `context`, if given, must be the run's own."""
        with Scope().deferring_interrupts():
            stored = runs.opening(self.store.read, run_id).body["context"]
            calls.settle(self.store)
        known = stored if context is None else _checked(context)
        if runs.pairs(self._gate.pipeline.recorder.scrubbed(known)) != runs.pairs(stored):
            raise RunError(f"The run {run_id} was started with a different context.")
        return Run(self._gate, run_id, known)


def _checked(context: Mapping[str, Json] | None) -> JsonObject:
    try:
        return parse(context)
    except InvalidArguments as error:
        raise RunError(f"A run's context must be a JSON object. {error}") from None
