"""A tool must not be able to change what confines it, or what its owner will run."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from sandbox.grants import covers, inside
from sandbox.isolation import runtime
from sandbox.policy import Policy
from sandbox.registry import sources

IMPORTED_FROM = "what Python imports from"

_MOST_LINKS = 40
_GIT_PATHS = re.compile(r'^\s*(?:hookspath|path|fsmonitor)\s*=\s*"?([^"\n;#]+)', re.I | re.M)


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
        for what, places in (*self._guarded, *repository_places(grant)):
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


def route(path: str | Path) -> list[str]:
    """Every place that resolving `path` visits. Whoever can change one can redirect it."""
    steps = list(reversed(Path(os.getcwd(), path).parts))
    here, visited, links = "", [], 0
    while steps:
        step = steps.pop()
        place = os.path.dirname(here) if step == os.pardir else os.path.join(here, step)
        visited.append(place)
        if os.path.islink(place) and (links := links + 1) <= _MOST_LINKS:
            steps += reversed(Path(os.readlink(place)).parts)
        else:
            here = place
    return visited


def repository_places(grant: str) -> Iterator[tuple[str, list[str]]]:
    """The hooks and settings of each repository that holds the grant."""
    for root in Path(grant).parents:
        git = root / ".git"
        paths = [git / "config", git / "hooks"] if git.is_dir() else []
        with suppress(OSError):
            paths += (git / "hooks").iterdir()
        with suppress(OSError):
            for named in _GIT_PATHS.findall((git / "config").read_text(errors="replace")):
                paths += [base / os.path.expanduser(named.strip()) for base in (root, git)]
        yield from ((f"git's hooks or settings ({path})", route(path)) for path in paths)
