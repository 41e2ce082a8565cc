"""The real gate for your own tests, with your tools run where your mocks apply."""

import os
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from sandbox.approvals import Approver
from sandbox.executor import Executor
from sandbox.policy import Policy
from sandbox.registry import Registry


class _InProcess(Executor):
    def _make_registry(self, policy: Policy) -> Registry:
        return Registry(policy, self._tools, protected=self.store.protected, in_process=True)


def executor(
    policy: str | os.PathLike[str], tools: Iterable[object] = (), approver: Approver | None = None
) -> Executor:
    """Judges as in production, but does NOT confine your own tools. Closing deletes its store."""
    folder = TemporaryDirectory(prefix="sandbox-test-")
    made = _InProcess(policy, tools, approver, Path(folder.name, "store.db"))
    opened = made._opened.pop_all()
    made._opened.enter_context(folder)
    made._opened.enter_context(opened)
    return made
