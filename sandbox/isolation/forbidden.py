"""`files.forbid`: Landlock cannot refuse a name, so such entries are renamed after each call."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress

from sandbox.grants import Files

_LONGEST_PATH = 3_000  # bytes; a folder this deep cannot be searched much further


def find(files: Files) -> Iterator[str]:
    names = {name.casefold() for name in files.forbid}
    waiting = list(files.write) if names else []
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in list(entries):
                if entry.name.casefold() in names or len(os.fsencode(entry)) > _LONGEST_PATH:
                    yield entry.path
                elif entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)


def set_aside(files: Files) -> list[str]:
    """Renames, so that nothing is lost. Returns the old paths."""
    moved: list[str] = []
    while found := [path for path in find(files) if _can_move(path)]:
        for path in found:
            grant = next(grant for grant in files.write if path.startswith(grant))
            os.rename(path, os.path.join(grant, f"forbidden-{os.urandom(4).hex()}"))
        moved += found
    return moved


def _can_move(path: str) -> bool:
    folder = os.path.dirname(path)
    if os.path.realpath(folder) != folder:
        return False
    for locked in (folder, path):
        mode = os.lstat(locked).st_mode
        if stat.S_ISDIR(mode) and not mode & stat.S_IWUSR:
            os.chmod(locked, mode | stat.S_IRWXU)
    return True
