"""What a request says about its call: for the approver to see, and for the approval to hold to."""

from dataclasses import astuple
from functools import cached_property

from sandbox.approvals.binding import StoredRequest
from sandbox.approvals.preview import Preview, preview_of
from sandbox.gate import access, scopes, terms
from sandbox.gate.recorder import Recorder
from sandbox.gate.states import Judged
from sandbox.models import JsonObject, Verdict
from sandbox.registry import Registry
from sandbox.store.records import canonical, digest


class Describer:
    def __init__(self, registry: Registry, recorder: Recorder) -> None:
        self._registry = registry
        self._policy = registry.judge.policy
        self._recorder = recorder

    @cached_property
    def policy_id(self) -> str:
        """Executors with other policies may share the store."""
        return digest(ascii(str(self._policy.path)))

    @cached_property
    def version(self) -> str:
        tools = [offer.digest for offer in self._registry.offers.values()]
        return digest(canonical([self._policy.digest, tools]))

    def request(self, state: Judged) -> JsonObject:
        """The fields of a new request's `Content`."""
        return self.call(state) | {
            "definition": state.offer.digest,
            "terms": self._recorder.scrubbed(terms.terms_of(state.offer)),
            "policy": self.policy_id,
            "version": self.version,
            "sensitive": self._recorder.sensitive(state),
        }

    def call(self, state: Judged) -> JsonObject:
        """The fields that depend on the arguments and the decision."""
        scrubbed = self._recorder.scrubbed
        return {
            **self.preview(state)._asdict(),
            "why": scrubbed(state.decision.why),
            "reach": scrubbed(access.reach(state, self._registry)),
            "quorums": scrubbed(list(map(astuple, state.decision.quorums))),
            "scopes": self.scopes(state),
            "over_budget": state.over_budget,
        }

    def edit(self, state: Judged, stored: StoredRequest) -> JsonObject:
        fields = self.call(state)
        del fields["over_budget"]  # which is known only when the call starts
        fields["why"] = [*fields["why"], *stored.content.over_budget]
        if state.decision.verdict is Verdict.ALLOW:
            del fields["why"]
        if state.offer.builtin != access.TOOL:  # any other's reach is the same for all its calls
            del fields["reach"]
        # On the same file, the edit stays bound to the state that the approver was first shown.
        if fields["file"] and stored.file and fields["file"].resolved() == stored.file.resolved():
            fields["file"] = stored.file
        return fields

    def preview(self, state: Judged) -> Preview:
        grants = state.offer.grants_in(state.run.id)
        file, diff = preview_of(state.offer.builtin, state.call, grants)
        return Preview(file, diff and self._recorder.scrub(diff))

    def scopes(self, state: Judged) -> dict[str, JsonObject]:
        offered = self._recorder.scrubbed(scopes.scopes(state, self._policy.tools[state.call.tool]))
        # An allowance goes in the log, which must not learn a sensitive value from it.
        hidden = self._recorder.redaction(state).text
        return {key: scope for key, scope in offered.items() if hidden(key) == key}

    def still_fits(self, stored: StoredRequest) -> bool:
        """Whether the tool is still the one that the request is about."""
        content, scrubbed = stored.content, self._recorder.scrubbed
        if (offer := self._registry.offers.get(stored.request.tool)) is None:
            return False
        if content.definition == offer.digest:
            return True
        if content.terms is None:  # a request of format 1 has only its reach to go by
            return bool(content.reach == scrubbed(offer.reach()))
        return terms.within(scrubbed(terms.terms_of(offer)), content.terms)
