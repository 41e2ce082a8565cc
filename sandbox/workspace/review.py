"""Compares a copy with how it began, and with the owner's folder as it is now."""

import hashlib
import json
import os
import stat
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from sandbox.errors import ChangesError
from sandbox.text import one_line, size
from sandbox.workspace import git, journal
from sandbox.workspace.copy import Copy
from sandbox.workspace.diff import unified
from sandbox.workspace.screening import IGNORED, Screen
from sandbox.workspace.tree import FOLDER, LINK, PROGRAM, SPECIAL, State, Tree, folders_above

LARGEST_SHOWN = 1_000_000  # bytes of one file
MOST_SHOWN = 20_000_000  # bytes of all diffs together
MOST_CHANGED = 10_000_000_000  # bytes of all changed files
DEEPEST = 64  # folders
_MOST_LISTED = 40
_LONGEST_LINK = 4096
_BYTECODE = "/__pycache__"  # every run of Python leaves some, which is not worth a mention
_CONFLICT = "CONFLICT: you changed it too"
_KINDS = {LINK: "a link", PROGRAM: "executable", FOLDER: "a folder", SPECIAL: "a special file"}


@dataclass(frozen=True, slots=True)
class Change:
    """The path and the diff are text from a model."""

    path: str  # relative to the folder that was copied
    old: State  # in the owner's folder, now
    new: State
    conflict: bool  # the owner's file has changed as well
    warning: str | None
    diff: str = ""

    @property
    def kind(self) -> Literal["added", "changed", "deleted"]:
        return "deleted" if self.new is None else "added" if self.old is None else "changed"


@dataclass(frozen=True, slots=True)
class Review:
    folder: str  # the owner's
    changes: list[Change]
    left_out: dict[str, str]  # paths that stay in the copy, each with the reason
    has_commits: bool  # that the owner has neither taken as a branch nor applied
    can_undo: bool

    def __bool__(self) -> bool:
        return bool(self.changes)

    def has_work(self) -> bool:
        """Whether removing the copy would lose more than ignored files."""
        return bool(self.changes or self.has_commits or set(self.left_out.values()) - {IGNORED})

    @property
    def digest(self) -> str:
        """Stands for exactly these changes to exactly these files of the owner's."""
        steps = [self.folder, [(change.path, change.old, change.new) for change in self.changes]]
        return hashlib.sha256(json.dumps(steps).encode()).hexdigest()[:32]

    def summary(self) -> str:
        """However many changes there are, it lists each one that has a conflict or a warning."""
        counts = Counter(change.kind for change in self.changes)
        total = ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
        lines = [f"Files in {one_line(self.folder)}: {total}." if total else "No changes."]
        listed = [
            change
            for number, change in enumerate(self.changes)
            if number < _MOST_LISTED or change.conflict or change.warning
        ]
        for change in listed:
            remarks = [_CONFLICT if change.conflict else None, change.warning]
            noted = "".join(f"  [{remark}]" for remark in remarks if remark)
            lines.append(f"  {change.kind:8}{one_line(change.path)}{noted}")
        lines += _more(len(self.changes) - len(listed))
        if self.left_out:
            lines.append("These stay in the copy:")
            first = sorted(self.left_out.items(), key=lambda item: (item[1] == IGNORED, item[0]))
            lines += [f"  {one_line(path)} ({why})" for path, why in first[:_MOST_LISTED]]
            lines += _more(len(first) - _MOST_LISTED)
        return "\n".join(lines) + "\n"

    def diff(self) -> str:
        """The summary, and then a unified diff of each file."""
        return "\n".join([self.summary(), *(change.diff for change in self.changes)])


def review(copy: Copy, *, with_diffs: bool = True) -> Review:
    changes, left_out = _Comparison(copy).run()
    room = MOST_SHOWN
    for index, change in enumerate(changes if with_diffs else ()):
        changes[index] = _with_diff(change, copy, min(max(room, 0), LARGEST_SHOWN))
        room -= len(changes[index].diff)
    known = set(copy.note("known commits").split())
    for checkout in filter(None, copy.manifest.checkouts):
        with suppress(OSError):  # the walk has named a folder that cannot be read
            if not git.tips(copy.tree, checkout) <= known:
                left_out[f"{checkout}/.git/"] = "commits that come back only as changed files"
    has_commits = not git.tips(copy.tree) <= known
    return Review(copy.origin.top, changes, left_out, has_commits, bool(journal.finished(copy)))


class _Comparison:
    def __init__(self, copy: Copy) -> None:
        self._tree, self._original, self._manifest = copy.tree, copy.original, copy.manifest
        self._screen = Screen(copy)
        self._base: dict[str, State] = {path: e[2] for path, e in self._manifest.files.items()}
        for applied in journal.finished(copy):
            self._base |= {step.path: step.new for step in applied.steps}
        holders = {path.rpartition("/")[0] for path in self._base}
        self._known_folders = holders.union(*map(folders_above, holders))
        self._left_out: dict[str, str] = {}
        self._unreadable: set[str] = set()
        self._bytes = 0

    def run(self) -> tuple[list[Change], dict[str, str]]:
        found = self._walk()
        states: dict[str, State] = {}
        for path in sorted(found.keys() | self._base.keys()):
            entry, made = found.get(path), self._manifest.files.get(path)
            # No tool can set a file's time of change, so this one is as it was copied.
            # An apply may still have deleted the owner's, while its folder had another name.
            now = entry and (entry.st_ino, entry.st_ctime_ns, self._base.get(path))
            if made and now == tuple(made[:3]):
                continue
            try:
                if (new := self._state(path, entry)) != self._base.get(path):
                    states[path] = new
            except _StaysBehind as why:
                self._left_out[path] = str(why)
            except OSError:
                self._left_out[path] = "unreadable"
        deleted = {path for path, new in states.items() if new is None}
        changes = (self._change(path, new, deleted) for path, new in states.items())
        return [change for change in changes if change.old != change.new], self._left_out

    def _walk(self) -> dict[str, os.stat_result]:
        files, waiting, skipped = {}, [""], set(self._manifest.ignored)
        skipped |= {os.path.join(folder, ".git") for folder in ("", *self._manifest.checkouts)}
        while waiting:
            folder = waiting.pop()
            try:
                entries = self._tree.entries(folder)
                for path, entry in entries.items():
                    if path in skipped or (
                        path.endswith(_BYTECODE) and path not in self._known_folders
                    ):
                        continue
                    if not stat.S_ISDIR(entry.st_mode):
                        files[path] = entry
                    elif why := self._folder_objection(path):
                        self._left_out[f"{path}/"] = why
                    else:
                        waiting.append(path)
            except OSError:
                self._unreadable.add(folder)
                self._left_out[f"{folder or '.'}/"] = "unreadable"
        return files

    def _folder_objection(self, folder: str) -> str | None:
        if folder in self._known_folders:
            return None
        if folder.count("/") >= DEEPEST:
            return "nested too deeply"
        try:
            return self._screen.folder_objection(folder)
        except OSError:
            return "unreadable"

    def _state(self, path: str, entry: os.stat_result | None) -> State:
        base = self._base.get(path)
        if entry is None and (base is None or self._unreadable & {"", *folders_above(path)}):
            return base
        why = self._screen.objection(path)
        if why and base is None:
            raise _StaysBehind(why)
        self._bytes += entry.st_size if entry else 0
        if self._bytes > MOST_CHANGED:
            raise ChangesError(f"The changed files hold more than {size(MOST_CHANGED)}.")
        new, start = self._tree.read(path, _LONGEST_LINK) if entry else (None, b"")
        if new in (SPECIAL, FOLDER):
            why = "not a regular file"
        elif new and new.startswith(LINK):
            why = why or self._screen.link_objection(path, os.fsdecode(start))
        if why and new != base:
            raise _StaysBehind(why)
        return new

    def _change(self, path: str, new: State, deleted: set[str]) -> Change:
        old = self._original.state(path)
        if old == FOLDER and all(file in deleted for file, _ in self._original.files(path)):
            old = None
        is_blocked = old is None and not self._original.in_the_way(path) <= deleted
        conflict = is_blocked or old != self._base.get(path)
        return Change(path, old, new, conflict, self._screen.warning(path))


class _StaysBehind(Exception):
    pass


def _with_diff(change: Change, copy: Copy, room: int) -> Change:
    sides = ((copy.original, change.old), (copy.tree, change.new))
    old, new = (_content(tree, change.path, state, room) for tree, state in sides)
    name, warning = one_line(change.path), change.warning
    before, after = (_KINDS.get((state or "")[:1], "") for state in (change.old, change.new))
    header = f"{change.kind} {name}"
    if before != after or after == _KINDS[LINK]:
        header += f" ({after})" if after else f" (was {before})"
    if any(len(data) > room or b"\0" in data for data in (old or b"", new or b"")):
        body = f"Not shown: binary, or too large. SHA-256: {(change.new or change.old or '')[1:]}\n"
        if change.new:
            warning = f"{warning or ''} Its content cannot be shown.".lstrip()
    else:
        texts = [d if d is None else d.decode(errors="backslashreplace") for d in (old, new)]
        body = "" if old == new else unified(name, *texts)
    return replace(change, diff=f"{header}\n{body}", warning=warning)


def _content(tree: Tree, path: str, state: State, room: int) -> bytes | None:
    """It is more than `room` bytes, and not the whole, if the file is."""
    if state in (None, FOLDER, SPECIAL):
        return None
    found, data = tree.read(path, room + 1)
    if found != state:
        raise ChangesError(f"{one_line(path)} is still being written. Try again.")
    return data


def _more(count: int) -> list[str]:
    return [f"  and {count} more"] if count > 0 else []
