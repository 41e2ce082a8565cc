"""A tool must not be able to change what confines it, or what its owner will run."""

import os
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from sandbox.grants import covers, inside
from sandbox.isolation import runtime
from sandbox.isolation.forbidden import hook_places, route
from sandbox.policy import Policy
from sandbox.registry import sources

IMPORTED_FROM = "what Python imports from"


class Protection:
    def __init__(self, policy: Policy, hidden: Sequence[str]) -> None:
        self._policy = policy
        self._hidden = hidden

    def threatened_by(self, grant: str) -> str | None:
        """What writing under `grant` could change, if anything."""
        for pattern in self._hidden:
            if covers(pattern, grant) or inside(pattern, grant):
                return f"the hidden path {pattern}"
        for folder in (*runtime.readable(), *sources.search_path()[0], "/proc", "/sys"):
            if inside(grant, folder) or inside(folder, grant):
                return f"the interpreter or the system ({folder})"
        if os.path.dirname(grant) == "/dev" and not os.path.isdir(grant):
            return f"the device {grant}"
        for place in (p for root in Path(grant).parents for p in hook_places(str(root))):
            if inside(place, grant) or (place.endswith(os.sep) and grant.startswith(place)):
                return f"git's hooks or settings ({place})"
        for what, places in self._guarded:
            if any(inside(place, grant) for place in places):
                return what
        return None

    @cached_property
    def _guarded(self) -> list[tuple[str, list[str]]]:
        code = [*map(str, self._policy.imports), *sources.loaded_modules().values()]
        named: list[tuple[str, str | Path]] = [
            ("the policy", self._policy.path),
            ("the interpreter", sys.executable),
            *(("the code in", path) for path in code),
            *((IMPORTED_FROM, entry or os.getcwd()) for entry in sys.path),
        ]
        return [(f"{what} {path}", route(path)) for what, path in named]
