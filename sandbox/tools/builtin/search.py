"""Tools that find files, and text in them. They pass over what git ignores."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from sandbox.tools.builtin.file_text import as_saved, encoding_of, near_name, readable_name
from sandbox.tools.builtin.setup import Setup
from sandbox.workspace.ignore import LONGEST_RULES, Ignore

MAX_LISTED = 1_000
MAX_MATCHES = 200
LARGEST_SEARCHED = 20_000_000  # bytes
_AROUND_MATCH = 150  # characters of a long line


def list_files(setup: Setup, path: str = ".", pattern: str | None = None) -> list[str]:
    """List a folder. The names of folders end in a slash.

    Args:
        path: Relative to the working folder.
        pattern: Such as *.py, to find the names that match in the folder and all below it.
            What git ignores is passed over, unless `path` names it.
    """
    starts = _starts(setup, path)
    if pattern:
        found = (name for start in starts for name, _ in _walk(setup, *start))
        names = (name for name in found if _matches(name.rstrip("/"), pattern))
    elif starts[0][1]:
        names = (name for _, name in starts)
    else:
        names = (_name(entry) for entry in _entries(starts[0][0]))
    advice = "List a subfolder, or give a narrower pattern."
    return _first(setup, map(readable_name, names), MAX_LISTED, "names", advice)


def search_files(
    setup: Setup, pattern: str, path: str = ".", names: str | None = None
) -> list[str]:
    """Search text files for a regular expression. Gives "path:line number:line" for each match.

    Args:
        pattern: A Python regular expression. Start it with (?i) to ignore case.
        path: A file, or a folder to search with all below it. What git ignores is passed over,
            unless this names it.
        names: Such as *.py, to search only the files that match.
    """
    try:
        expression = re.compile(pattern, re.MULTILINE)
    except re.error as error:
        raise ValueError(f"pattern is not a regular expression: {error}.") from None
    files = (
        file
        for start in _starts(setup, path)
        for name, file in _walk(setup, *start)
        if not name.endswith("/") and (not names or _matches(name, names))
    )
    lines = (line for file in files for line in _search(setup, file, expression))
    return _first(setup, lines, MAX_MATCHES, "matches", "Narrow the pattern or the path.")


def _starts(setup: Setup, path: str) -> list[tuple[str, str]]:
    """The places to begin at, each with what to put before the names in it."""
    grants = setup.files.read + setup.files.write
    is_workdir = os.path.realpath(os.path.join(setup.workdir, path)) == setup.workdir
    if is_workdir and grants and not setup.files.can_read(setup.workdir):
        # The model's first look around should show it where it may go.
        return sorted(
            (p, os.path.relpath(p, setup.workdir) + "/" * os.path.isdir(p)) for p in grants
        )
    if not os.path.exists(start := setup.readable(as_saved(setup.workdir, path))):
        raise FileNotFoundError(f"There is no {path!r}.{near_name(setup, path)}")
    return [(start, "")]


def _walk(setup: Setup, start: str, prefix: str) -> Iterator[tuple[str, str]]:
    """Each name below `start`, with its full path."""
    if not os.path.isdir(start):
        yield prefix or os.path.basename(start), start
        return
    top, ignore = _ignore_rules(setup, start)
    waiting = [(prefix, entry) for entry in reversed(_entries(start))]
    while waiting:
        above, entry = waiting.pop()
        name, inner = above + _name(entry), entry.path[len(top) :].lstrip(os.sep)
        is_folder = name.endswith("/")
        if ignore and (ignore.folder if is_folder else ignore.file)(inner.replace(os.sep, "/")):
            continue
        yield name, entry.path
        if is_folder and not setup.files.hides(entry.path):
            with suppress(PermissionError):
                waiting += [(name, below) for below in reversed(_entries(entry.path))]


def _ignore_rules(setup: Setup, start: str) -> tuple[str, Ignore | None]:
    """The rules, and the folder that they start from. None hold within an ignored folder."""
    places = [str(p) for p in (Path(start), *Path(start).parents) if setup.files.can_read(str(p))]
    top = next((p for p in places if os.path.lexists(os.path.join(p, ".git"))), places[-1])

    def read(path: str) -> str:
        if os.path.isfile(path := os.path.join(top, path)) and setup.files.can_read(path):
            with suppress(OSError), open(path, "rb") as file:
                return os.fsdecode(file.read(LONGEST_RULES))
        return ""

    ignore = Ignore(read, {"": read(".git/info/exclude")})
    on_the_way = (Path(place).relative_to(top).as_posix() for place in places[: places.index(top)])
    return top, None if any(map(ignore.folder, on_the_way)) else ignore


def _search(setup: Setup, path: str, expression: re.Pattern[str]) -> Iterator[str]:
    if os.path.islink(path) or not os.path.isfile(path) or setup.files.hides(path):
        return
    try:
        with open(path, "rb") as file:
            data = file.read(LARGEST_SEARCHED)
            is_whole = not file.read(1)
        encoding = encoding_of(data, path, is_whole=is_whole)
    except ValueError:
        return
    except OSError as error:
        yield f"[{_shown(setup, path)} could not be read: {error.strerror}.]"
        return
    text = data.decode(encoding, "backslashreplace").removeprefix("\ufeff").replace("\r\n", "\n")
    number, counted, position = 1, 0, 0
    while position < len(text) and (match := expression.search(text, position)):
        at = match.start()
        number, counted = number + text.count("\n", counted, at), at
        first, end = text.rfind("\n", 0, at) + 1, text.find("\n", at)
        position = (len(text) if end < 0 else end) + 1
        line = text[max(first, at - _AROUND_MATCH) : min(position - 1, at + _AROUND_MATCH)]
        yield f"{_shown(setup, path)}:{number}:{line}"
    if not is_whole:
        yield f"[Only the first {LARGEST_SEARCHED} bytes of {_shown(setup, path)} were searched.]"


def _first(setup: Setup, items: Iterator[str], most: int, unit: str, advice: str) -> list[str]:
    kept: list[str] = []
    room = setup.limits.output - 200
    for item in items:
        room -= len(item.encode()) + 4
        if len(kept) == most or room < 0:
            return [*kept, f"[Cut at {len(kept)} {unit}. {advice}]"]
        kept.append(item)
    return kept


def _entries(folder: str) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        return sorted(listing, key=lambda entry: entry.name)


def _name(entry: os.DirEntry[str]) -> str:
    return entry.name + "/" * entry.is_dir(follow_symlinks=False)


def _shown(setup: Setup, path: str) -> str:
    return readable_name(os.path.relpath(path, setup.workdir))


def _matches(name: str, pattern: str) -> bool:
    pattern = pattern.replace("**/", "*")
    return fnmatch(name if "/" in pattern else name.rpartition("/")[2], pattern)
