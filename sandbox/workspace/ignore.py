"""Which paths git would ignore. It is worked out without git, which a repository can steer."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from pathspec import GitIgnoreSpec

LONGEST_RULES = 100_000  # bytes of one .gitignore

_INSTALLED = (".git", "node_modules", "__pycache__")
_MARKS = ("pyvenv.cfg", "CACHEDIR.TAG")  # of a virtual environment, and of a cache
_STARS = re.compile(r"\*+")
_MOST_STARS = 3  # in one rule. More can take very long to match, and a tool may write the rules.
_MATCHED_ABOVE = "ps_d"  # pathspec's group for the slash after a folder that matched


class _Rule(NamedTuple):
    start: int  # where paths go on below the rule's folder
    expression: re.Pattern[str]
    excludes: bool
    only_folders: bool


class Ignore:
    """Paths are relative to a top folder. Installed packages and caches are always ignored.

    `read` gives a file's text, or nothing. `checkouts` holds each repository's further rules.
    """

    def __init__(self, read: Callable[[str], str], checkouts: Mapping[str, str]) -> None:
        self._read, self._checkouts = read, checkouts
        self._rules: dict[str, list[_Rule]] = {}
        self._excludes_folder = cache(partial(self._excludes, is_folder=True))

    def file(self, path: str) -> bool:
        return self._excludes(path, is_folder=False)

    def folder(self, path: str) -> bool:
        if os.path.basename(path) in _INSTALLED or self._excludes_folder(path):
            return True
        return any(self._read(f"{path}/{mark}") for mark in _MARKS)

    def _excludes(self, path: str, *, is_folder: bool) -> bool:
        """As in git, the last rule for the path itself decides, unless its folder is excluded."""
        folder = os.path.dirname(path)
        if not self._is_top(folder) and self._excludes_folder(folder):
            return True
        for rule in self._rules_in(folder):
            found = rule.expression.search(path[rule.start :])
            is_own = found and not found.groupdict().get(_MATCHED_ABOVE)
            if is_own and (is_folder or not rule.only_folders):
                return rule.excludes
        return False

    def _rules_in(self, folder: str) -> list[_Rule]:
        """The nearest and latest come first."""
        if folder not in self._rules:
            texts = self._checkouts.get(folder, ""), self._read(os.path.join(folder, ".gitignore"))
            own = [rule for text in texts for rule in _parse(text, len(folder) + bool(folder))]
            above = [] if self._is_top(folder) else self._rules_in(os.path.dirname(folder))
            self._rules[folder] = own[::-1] + above
        return self._rules[folder]

    def _is_top(self, folder: str) -> bool:
        return not folder or folder in self._checkouts


def _parse(text: str, start: int) -> Iterator[_Rule]:
    for line in text[:LONGEST_RULES].removeprefix("\ufeff").splitlines():
        if len(_STARS.findall(line.strip("*/"))) > _MOST_STARS:
            continue
        bare = re.sub(r"/ *$", "", line)
        # To pathspec, "a/**" also matches "a".
        written = f"{bare}/*" if bare.endswith("/**") else bare
        with suppress(ValueError, re.error):  # git also passes over a rule that is malformed
            for pattern in GitIgnoreSpec.from_lines([written]).patterns:
                if pattern.regex and pattern.include is not None:
                    yield _Rule(start, pattern.regex, pattern.include, bare != line)
