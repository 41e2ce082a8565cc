"""Which of a run's changes may reach the owner's folder, and which deserve a second look."""

import os
import re
from collections.abc import Iterable
from functools import cache

from sandbox.grants import Files, inside
from sandbox.isolation import forbidden
from sandbox.workspace.copy import Copy
from sandbox.workspace.ignore import LONGEST_RULES, Ignore
from sandbox.workspace.tree import Tree, folders_above

IGNORED = "ignored"
GIT_CONTROL = "git would obey it"
OUTWARD_LINK = "a link that leads outside, or to a hidden path"

_STEERING_GIT = (".gitattributes", ".gitmodules", ".gitignore")
_RUN_BY_HOOKS = re.compile(r"(.*/)?(\.husky/|\.pre-commit-config\.|\.?lefthook[.-])")


class Screen:
    """Paths are relative to the top of the copy. `committed` are files that commits would add."""

    def __init__(self, copy: Copy, committed: Iterable[str] = ()) -> None:
        self._committed = {place for path in committed for place in (path, *folders_above(path))}
        self._origin, self._manifest = copy.origin, copy.manifest
        self._trees = copy.original, copy.tree
        # The run's rules count too: a file that they hide would be missing from `git status`.
        self._ignores = [self._ignore(tree) for tree in self._trees]
        self.folder_objection = cache(self._folder_objection)

    def objection(self, path: str) -> str | None:
        """Why a change to this file stays in the copy."""
        files, absolute = self._origin.files, os.path.join(self._origin.top, path)
        if files.hides(absolute):
            return "hidden"
        if not files.can_write(absolute):
            return "outside the write grants"
        if any(inside(absolute, hooks) for hooks in self._manifest.hooks):
            return GIT_CONTROL
        is_tracked = path in self._manifest.files and self._manifest.files[path][3]
        for folder in reversed(folders_above(path)):
            if (why := self.folder_objection(folder)) and not (why == IGNORED and is_tracked):
                return why
        if not is_tracked and any(ignore.file(path) for ignore in self._ignores):
            return IGNORED
        if os.path.basename(path).casefold() in ("objects", "refs", "head") and (
            self._is_repository(os.path.dirname(path))
        ):
            return GIT_CONTROL
        try:
            forbidden.check(Files(write=(self._origin.top,), forbid=files.forbid), absolute)
        except PermissionError as error:
            return "in `files.forbid`" if "forbid" in str(error.strerror) else GIT_CONTROL
        return None

    def link_objection(self, path: str, target: str) -> str | None:
        # A ".." after a name could follow another link out.
        if not target or os.path.isabs(target) or os.pardir in target.lstrip("./").split("/"):
            return OUTWARD_LINK
        for tree in self._trees:
            joined = os.path.join(tree.root, os.path.dirname(path), target)
            for end in (os.path.normpath(joined), os.path.realpath(joined)):
                rest = end[len(tree.root) :]
                if not inside(end, tree.root) or self._origin.files.hides(self._origin.top + rest):
                    return OUTWARD_LINK
                if ".git" in rest.casefold().split("/"):
                    return GIT_CONTROL
        return None

    def warning(self, path: str) -> str | None:
        absolute = os.path.join(self._origin.top, path)
        for place, what in self._origin.sensitive.items():
            if inside(absolute, place) or inside(place, absolute):
                return f"This changes {what}."
        if os.path.basename(path) in _STEERING_GIT:
            return "This changes what git shows or fetches."
        if _RUN_BY_HOOKS.match(path):
            return "This changes what your git hooks run."
        return None

    def _folder_objection(self, folder: str) -> str | None:
        above, name = os.path.split(folder)
        if name.casefold() == ".git" or self._is_repository(folder):
            return GIT_CONTROL
        if not above and name.casefold() in ("objects", "refs") and self._is_repository(""):
            return GIT_CONTROL
        return IGNORED if any(ignore.folder(folder) for ignore in self._ignores) else None

    def _is_repository(self, folder: str) -> bool:
        """Git takes any folder with these for one. An apply could bring the two trees' together."""
        parts = (os.path.join(folder, name) for name in ("objects", "refs", "HEAD"))
        return all(p in self._committed or any(tree.stat(p) for tree in self._trees) for p in parts)

    def _ignore(self, tree: Tree) -> Ignore:
        return Ignore(lambda path: tree.text(path, LONGEST_RULES), self._manifest.checkouts)
