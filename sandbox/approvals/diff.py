"""What a built-in file tool is about to change, for the approver."""

import operator
import os
import stat
from collections.abc import Iterator
from itertools import takewhile

from sandbox.calls import JsonObject
from sandbox.grants import Grants
from sandbox.text import size

MAX_BYTES = 1_000_000
MAX_COMPARED = 1_000  # changed lines: matching them up takes quadratic time, or worse
_AROUND = 3


def preview(builtin: str | None, arguments: JsonObject, grants: Grants) -> str | None:
    if builtin not in ("write_file", "edit_file", "delete_file"):
        return None
    path = arguments["path"]
    new: str | None
    try:
        old = _present_text(os.path.join(grants.workdir, path), grants, builtin != "delete_file")
        if builtin == "edit_file":
            from sandbox.tools.builtin.files import edited

            new = edited(old or "", arguments["old_text"], arguments["new_text"])
        else:
            new = arguments.get("content")
    except (OSError, ValueError) as error:
        return f"No diff: {error}"
    return unified(path, old, new)


def unified(path: str, old: str | None, new: str | None) -> str:
    """None stands for a file that does not exist."""
    if old == new:
        return "No change."
    names = ["/dev/null" if text is None else path.replace("\n", "\\n") for text in (old, new)]
    lines = [f"--- {names[0]}\n", f"+++ {names[1]}\n", *_hunks(_lines(old), _lines(new))]
    ending = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + ending for line in lines)


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    from difflib import SequenceMatcher

    same_start = _alike(old, new)
    same_end = _alike(old[same_start:][::-1], new[same_start:][::-1])
    start, end = max(same_start - _AROUND, 0), max(same_end - _AROUND, 0)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    groups: list[list[tuple[str, int, int, int, int]]] = [[("replace", 0, len(old), 0, len(new))]]
    if max(len(old), len(new)) <= MAX_COMPARED:
        groups = [list(g) for g in SequenceMatcher(None, old, new).get_grouped_opcodes(_AROUND)]
    for group in groups:
        before, after = (group[0][1], group[-1][2]), (group[0][3], group[-1][4])
        yield f"@@ -{_span(start, *before)} +{_span(start, *after)} @@\n"
        for kind, old_from, old_to, new_from, new_to in group:
            yield from ((" " if kind == "equal" else "-") + line for line in old[old_from:old_to])
            if kind != "equal":
                yield from ("+" + line for line in new[new_from:new_to])


def _alike(old: list[str], new: list[str]) -> int:
    """How many lines the two begin with in common."""
    return sum(takewhile(bool, map(operator.eq, old, new)))


def _span(offset: int, first: int, end: int) -> str:
    return f"{offset + first + (end > first)},{end - first}"


def _lines(text: str | None) -> list[str]:
    *whole, rest = (text or "").split("\n")
    return [line + "\n" for line in whole] + ([rest] if rest else [])


def _present_text(path: str, grants: Grants, follow: bool) -> str | None:
    """This runs in the host, so it keeps to the tool's grants by itself."""
    if not follow and os.path.islink(path):
        raise ValueError("it is a link, and what it points to stays.")
    resolved = os.path.realpath(path)
    if not grants.files.can_write(resolved):
        raise ValueError("the tool may not write there.")
    if not os.path.lexists(resolved):
        return None
    checked = os.lstat(resolved)
    if not stat.S_ISREG(checked.st_mode):
        raise ValueError("it is not a regular file.")
    with open(resolved, "rb", opener=_open_without_waiting) as file:
        # Another tool may have put a link in the path since it was checked.
        if _real_name(file.fileno(), resolved) != resolved:
            raise ValueError("the path changed while it was read.")
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"the file exists, and is larger than {size(MAX_BYTES)}.")
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise ValueError("the file exists, and is not UTF-8 text.") from None


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def _real_name(descriptor: int, path: str) -> str:
    link = f"/proc/self/fd/{descriptor}"
    return os.path.realpath(link if os.path.exists(link) else path)
