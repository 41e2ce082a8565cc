"""Turns file grants into Landlock rules."""

import os
import stat
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import landlockpy
from landlockpy import AccessFS, Ruleset, Scope

from sandbox.errors import IsolationError
from sandbox.grants import Files, covers, inside

_READ = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
_WRITE = (
    _READ
    | AccessFS.WRITE_FILE
    | AccessFS.TRUNCATE
    | AccessFS.REFER
    | AccessFS.REMOVE_DIR
    | AccessFS.REMOVE_FILE
    | AccessFS.MAKE_DIR
    | AccessFS.MAKE_REG
    | AccessFS.MAKE_FIFO
    | AccessFS.MAKE_SOCK
    | AccessFS.MAKE_SYM
)
_GUARDED = _READ | AccessFS.REMOVE_DIR | AccessFS.REMOVE_FILE  # `writes.py` does the rest
_FOR_FILES = AccessFS.READ_FILE | AccessFS.EXECUTE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE


class PathRule(NamedTuple):
    path: str
    access: AccessFS


def reading(paths: Iterable[str], hide: tuple[str, ...] = ()) -> Iterator[PathRule]:
    for path in paths:
        if not any(covers(pattern, path) for pattern in hide):
            yield from _around_hidden(path, hide)


def writing(paths: Iterable[str]) -> Iterator[PathRule]:
    return (PathRule(path, _WRITE) for path in paths)


def granted(files: Files) -> list[PathRule]:
    # To root, even without capabilities, /dev offers the raw disk.
    hide = (*files.hide, "/dev", "/proc") if "/" in files.read else files.hide
    changing = (
        PathRule(path, _GUARDED if path in files.guarded else _WRITE)
        for path in files.write
        if path not in files.screened
    )
    in_copy = (PathRule(path, _READ) for path in files.read if files.in_copy(path))
    plain = (path for path in files.read if path not in files.screened)
    return [*reading(plain, hide), *in_copy, *changing]


def screened(files: Files, *, with_programs: bool) -> Iterator[PathRule]:
    """The supervisor opens the files in these grants, but cannot start a program for a tool."""
    for grant in files.screened:
        yield PathRule(grant, AccessFS.READ_DIR if os.path.isdir(grant) else _READ)
        for folder, _, names in os.walk(grant) if with_programs else ():
            paths = (os.path.join(folder, name) for name in names)
            yield from (
                PathRule(path, _READ)
                for path in paths
                if os.access(path, os.X_OK) and not files.hides(path)
            )


def inodes(paths: Iterable[str]) -> list[int | None]:
    return list(map(_inode, paths))


class Snapshot:
    """Landlock holds on to inodes, not paths. Tells whether the paths still lead to the same."""

    def __init__(self, files: Files) -> None:
        self._grants = files.read + files.write
        self._hides = files.hides
        self._hidden = _hidden_files(files)
        for path in filter(_has_second_name, self._hidden):
            raise IsolationError(
                f"{path} is hidden, but has a second name (a hard link) through which a tool "
                "might read it. Remove the other name, or replace the file with a copy."
            )
        self._inodes = inodes(self._grants)
        carved = (rule.path for rule in granted(files) if rule.access == AccessFS.READ_DIR)
        self._listings = {folder: _listing(folder) for folder in carved}

    def is_current(self) -> bool:
        if not self._grants:
            return True
        if any(map(_has_second_name, self._hidden)):
            return False
        return self._inodes == inodes(self._grants) and all(
            self._hides(os.path.join(folder, name))
            for folder, listing in self._listings.items()
            for name, _ in listing.items() ^ _listing(folder).items()
        )


def ruleset(rules: Iterable[PathRule]) -> Ruleset:
    """Denies all that this kernel can, but for `rules`. Seccomp covers what an old one cannot."""
    made = Ruleset(scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET)
    for rule in rules:
        try:
            handle = os.open(rule.path, os.O_PATH | os.O_NOFOLLOW)
        except FileNotFoundError, PermissionError:
            continue
        try:
            pinned = f"/proc/self/fd/{handle}"
            mode = os.fstat(handle).st_mode
            # A tool that can write there may have put a link in the place of a granted path.
            if os.readlink(pinned) == rule.path and not stat.S_ISLNK(mode):
                access = rule.access if stat.S_ISDIR(mode) else rule.access & _FOR_FILES
                made.allow_path(pinned, access)
        finally:
            os.close(handle)
    return made


def sees_truncate() -> bool:
    return landlockpy.abi_version() >= 3


def _hidden_files(files: Files) -> list[str]:
    found = []
    for pattern in files.hide if files.read or files.write else ():
        folder = os.path.dirname(pattern)
        matches = (os.path.join(folder, name) for name in _listing(folder))
        found += [path for path in matches if covers(pattern, path) and os.path.isfile(path)]
    return found


def _has_second_name(path: str) -> bool:
    try:
        return os.stat(path).st_nlink > 1
    except OSError:
        return False


def _around_hidden(path: str, hide: tuple[str, ...]) -> Iterator[PathRule]:
    """Landlock only adds rights, so a folder that holds a hidden path is granted entry by entry."""
    below = tuple(pattern for pattern in hide if inside(os.path.dirname(pattern), path))
    if not below or not os.path.isdir(path) or os.path.islink(path):
        yield PathRule(path, _READ)
        return
    yield PathRule(path, AccessFS.READ_DIR)
    yield from reading((os.path.join(path, name) for name in _listing(path)), below)


def _inode(path: str) -> int | None:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return None


def _listing(folder: str) -> dict[str, int]:
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry.inode() for entry in entries}
    except OSError:
        return {}
