"""What a run's budgets mean under `sandbox mcp`."""

import os
import secrets
from dataclasses import replace
from typing import Any

from sandbox.executor import Executor
from sandbox.policy import Policy, ToolPolicy
from sandbox.policy.budgets import Budget

RENEWAL_SECONDS = 3_600


class ServingExecutor(Executor):
    """Its one run spans all of a client's conversations, so a spent run budget must not be final.

    The policy's own budget, which is there to stop a loop, renews. A tool's budget asks a person.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._account = secrets.token_hex(8)  # a budget with a window is otherwise shared
        super().__init__(*arguments, **options)

    def _load_policy(self, path: str | os.PathLike[str]) -> Policy:
        policy = super()._load_policy(path)
        servers = {
            name: replace(server, patterns=tuple(map(_asking, server.patterns)))
            for name, server in policy.servers.items()
        }
        tools = {name: _asking(tool) for name, tool in policy.tools.items()}
        budgets = tuple(map(self._renewing, policy.budgets))
        return replace(policy, budgets=budgets, tools=tools, servers=servers)

    def _renewing(self, budget: Budget) -> Budget:
        if not budget.per_run:
            return budget
        account = f"{budget.account} of the MCP connection {self._account}"
        refusal = budget.refusal.replace("for this run", "for now. It renews within an hour")
        return replace(budget, account=account, window=RENEWAL_SECONDS, refusal=refusal)


def _asking(tool: ToolPolicy) -> ToolPolicy:
    if any(budget.asks for budget in tool.budgets):
        return tool  # its author has chosen where to ask, and where to deny
    return replace(tool, budgets=tuple(replace(b, asks=b.per_run) for b in tool.budgets))
