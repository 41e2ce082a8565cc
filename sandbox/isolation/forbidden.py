"""`files.forbid`: Landlock cannot refuse a name, so such entries are renamed after each call."""

import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress

from sandbox.grants import Files, inside

_LONGEST_PATH = 3_000  # bytes; a folder this deep cannot be searched much further


def among(names: Collection[str], forbid: Collection[str]) -> list[str]:
    """Which of one folder's entries are forbidden."""
    present = {name.casefold() for name in names}
    wanted = {name.casefold() for name in forbid}
    # Git takes such a folder for a repository too, whatever its name.
    if ".git" in wanted and ({"objects", "refs"} <= present or "commondir" in present):
        wanted.add("head")
    if present.isdisjoint(wanted):
        return []
    return [name for name in names if name.casefold() in wanted]


def find(files: Files, *, unlock: bool = False) -> Iterator[str]:
    waiting = list(files.write) if files.forbid else []
    while waiting:
        folder = waiting.pop()
        with suppress(OSError):
            if unlock:
                _unlock(folder)
            with os.scandir(folder) as listing:
                entries = {entry.name: entry for entry in listing}
            found = among(entries, files.forbid)
            for name, entry in entries.items():
                is_folder = entry.is_dir(follow_symlinks=False)
                if name in found or (is_folder and len(os.fsencode(entry)) > _LONGEST_PATH):
                    yield entry.path
                elif is_folder:
                    waiting.append(entry.path)


def set_aside(files: Files) -> list[str]:
    """Renames, so that nothing is lost. Returns the old paths."""
    moved: list[str] = []
    while found := [p for p in find(files, unlock=True) if _is_direct(os.path.dirname(p))]:
        for path in found:
            grant = next(grant for grant in files.write if inside(path, grant))
            _unlock(path)
            os.rename(path, os.path.join(grant, f"forbidden-{os.urandom(4).hex()}"))
        moved += found
    return moved


def _unlock(path: str) -> None:
    mode = os.lstat(path).st_mode
    if stat.S_ISDIR(mode) and ~mode & stat.S_IRWXU and _is_direct(path):
        os.chmod(path, mode | stat.S_IRWXU)


def _is_direct(path: str) -> bool:
    return os.path.realpath(path) == path
