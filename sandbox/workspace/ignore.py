"""Which paths git would ignore. It is worked out without git, which a repository can steer."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from pathspec import GitIgnoreSpec

LONGEST_RULES = 100_000  # bytes of one .gitignore

_INSTALLED = (".git", "node_modules", "__pycache__")
_MARKS = ("pyvenv.cfg", "CACHEDIR.TAG")  # of a virtual environment, and of a cache
_STARS = re.compile(r"\*+")
_MOST_STARS = 3  # in one rule. More can take very long to match, and a tool may write the rules.


class Ignore:
    """Paths are relative to a top folder. Installed packages and caches are always ignored.

    `read` gives a file's text, or nothing. `checkouts` holds each repository's further rules.
    """

    def __init__(self, read: Callable[[str], str], checkouts: Mapping[str, str]) -> None:
        self._read, self._checkouts = read, checkouts
        self._rules: dict[str, list[tuple[int, GitIgnoreSpec]]] = {}

    def file(self, path: str) -> bool:
        return self._matches(os.path.dirname(path), path)

    def folder(self, path: str) -> bool:
        above, name = os.path.split(path)
        if name in _INSTALLED or self._matches(above, f"{path}/"):
            return True
        return any(self._read(f"{path}/{mark}") for mark in _MARKS)

    def _matches(self, folder: str, path: str) -> bool:
        for start, rules in self._rules_in(folder):
            if (verdict := rules.check_file(path[start:]).include) is not None:
                return verdict
        return False

    def _rules_in(self, folder: str) -> list[tuple[int, GitIgnoreSpec]]:
        """The nearest come first, each with the length of its folder's path."""
        if folder not in self._rules:
            texts = self._checkouts.get(folder, ""), self._read(os.path.join(folder, ".gitignore"))
            lines = [line for text in texts for line in _usable(text)]
            own = [(len(folder) + bool(folder), GitIgnoreSpec.from_lines(lines))] if lines else []
            is_top = not folder or folder in self._checkouts
            self._rules[folder] = own + ([] if is_top else self._rules_in(os.path.dirname(folder)))
        return self._rules[folder]


def _usable(text: str) -> Iterator[str]:
    for line in text[:LONGEST_RULES].removeprefix("\ufeff").splitlines():
        if line and len(_STARS.findall(line.strip("*/"))) <= _MOST_STARS:
            with suppress(ValueError, re.error):  # git also passes over a rule that is malformed
                GitIgnoreSpec.from_lines([line])
                yield line
