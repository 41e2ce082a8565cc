"""A policy with its tools, as one snapshot that never changes and so can be swapped."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Final

from sandbox.isolation.backend import Runner
from sandbox.models import JsonObject
from sandbox.policy import Judge, Policy, ToolFacts, ToolPolicy
from sandbox.redaction import RESULT
from sandbox.registry.imports import OwnTools
from sandbox.registry.offer import Offer
from sandbox.registry.offer_maker import OfferMaker
from sandbox.registry.resolver import GrantResolver
from sandbox.text import did_you_mean
from sandbox.tools.dialects import for_providers
from sandbox.tools.wire import shown_names


class Registry:
    """`protected` is hidden from every tool. A `dry` registry is for looking, not for running.

    With `in_process`, for tests, the user's own tools are judged as usual but run in this process.
    """

    def __init__(
        self,
        policy: Policy,
        tools: Iterable[object] = (),
        *,
        protected: Sequence[Path] = (),
        isolation: str | None = None,
        dry: bool = False,
        in_process: bool = False,
    ) -> None:
        own = OwnTools(policy, tools, dry=dry)
        resolver = GrantResolver(policy, own, protected, isolation, dry=dry or in_process)
        self._copies = resolver.copies
        maker = OfferMaker(resolver, own, in_process)
        self.secrets: Final = resolver.secrets
        self.offers: Final = MappingProxyType(maker.offers(dry=dry))
        self.policy: Final = replace(policy, tools=maker.entries)
        for name, offer in self.offers.items():
            _check_sensitive(policy, self.policy.tools[name], offer)
        facts = {
            name: ToolFacts(
                o.schema, o.description, o.grants, o.isolation, o.builtin, o.validator.as_judged
            )
            for name, o in self.offers.items()
        }
        self.shown_names: Final = shown_names(self.offers)
        self._by_shown_name = {shown: name for name, shown in self.shown_names.items()}
        self.judge: Final = Judge(self.policy, facts)
        self.close = weakref.finalize(self, _close, [o.runner for o in self.offers.values()])

    def end_run(self, run_id: str) -> None:
        """End the processes that belong to one run."""
        for offer in self.offers.values():
            offer.runner.end_run(run_id)
        if self._copies:
            self._copies.end_run(run_id)

    def policy_name(self, sent: str) -> str:
        """The policy's name for the tool that the model knows as `sent`."""
        return self._by_shown_name.get(sent, sent)

    def schemas(self) -> list[JsonObject]:
        return [
            {
                "type": "function",
                "function": {
                    "name": self.shown_names[offer.name],
                    "description": offer.description,
                    "parameters": for_providers(offer.validator.structure),
                },
            }
            for offer in self.offers.values()
            if not offer.is_held
        ]


def _check_sensitive(policy: Policy, entry: ToolPolicy, offer: Offer) -> None:
    """A misspelled nested field would leave its value in the log."""
    for path in entry.sensitive:
        steps = path.split(".")
        is_nested = len(steps) > 1 and steps[0] != RESULT and path not in offer.validator.names
        if is_nested and (lacking := offer.validator.structure.lacks(steps)):
            step, names = lacking
            hint = did_you_mean(step, names) or f" It takes {', '.join(names)}."
            problem = f"{entry.name} has no argument {path!r}.{hint}"
            raise policy.error((*entry.where, "sensitive"), problem)


def _close(runners: list[Runner]) -> None:
    for runner in runners:
        runner.close()
