"""Tools that read and change files."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from itertools import islice

from sandbox.isolation import forbidden
from sandbox.models import CallInfo
from sandbox.output import CUT
from sandbox.tools.builtin.file_state import file_state
from sandbox.tools.builtin.setup import Setup

MAX_LISTED = 1_000


def read_file(setup: Setup, path: str, start_line: int = 1, end_line: int | None = None) -> str:
    """Read a UTF-8 text file, or some of its lines.

    Args:
        path: Relative to the working folder.
        start_line: The first line to read, counted from 1.
        end_line: The last line to read. Leave it out to read to the end.
    """
    if start_line < 1 or (end_line is not None and end_line < start_line):
        raise ValueError("start_line must be at least 1, and end_line at least start_line.")
    room = max(setup.limits.output - 100, 1)  # the rest is for the closing note
    lines: list[bytes] = []
    note = ""
    with open(_regular(setup.readable(path), path), "rb") as file:
        for number, line in enumerate(islice(file, start_line - 1, end_line), start_line):
            room -= len(line)
            if room < 0 and lines:
                note = f"{CUT}[Read on with start_line={number}.]"
                break
            lines.append(line)
    if not lines and start_line > 1:
        raise ValueError(f"{path!r} has fewer than {start_line} lines.")
    return _decode(b"".join(lines), path).removeprefix("\ufeff") + note


def list_files(setup: Setup, path: str = ".", pattern: str | None = None) -> list[str]:
    """List a folder. The names of folders end in a slash.

    Args:
        path: Relative to the working folder.
        pattern: Such as *.py, to find the names that match in the folder and all below it.
    """
    pattern = pattern or None
    folder = os.path.realpath(os.path.join(setup.workdir, path))
    grants = setup.files.read + setup.files.write
    if folder == setup.workdir and not setup.files.can_read(folder) and grants:
        # The model's first look around should show it where it may go.
        tops = {os.path.relpath(p, folder) + "/" * os.path.isdir(p): p for p in grants}
        if pattern is None:
            return sorted(tops)
        starts = [(grant, name) for name, grant in tops.items() if name.endswith("/")]
    else:
        starts = [(setup.readable(path), "")]
    found = (name for start, prefix in starts for name in _walk(setup, start, prefix, pattern))
    names = list(islice(found, MAX_LISTED + 1))
    if len(names) > MAX_LISTED:
        names[-1] = f"[Cut at {MAX_LISTED} names. List a subfolder, or give a narrower pattern.]"
    return names


def write_file(setup: Setup, path: str, content: str, call: CallInfo) -> str:
    """Create a text file, or replace all of one. Missing folders are created.

    Args:
        path: Relative to the working folder.
        content: The whole text of the file.
    """
    target = setup.writable(path)
    data = content.encode()
    _save(setup, target, path, data, call)
    return f"Wrote {len(data)} bytes to {path}."


def edit_file(setup: Setup, path: str, old_text: str, new_text: str, call: CallInfo) -> str:
    """Replace one passage of a text file.

    Args:
        path: Relative to the working folder.
        old_text: The exact text to replace. It must occur exactly once.
        new_text: What takes its place.
    """
    target = _regular(setup.writable(path), path)
    with open(target, "rb") as file:
        text = _decode(file.read(), path)
    _save(setup, target, path, edited(text, old_text, new_text).encode(), call)
    return f"Edited {path}."


def delete_file(setup: Setup, path: str, call: CallInfo) -> str:
    """Delete a file, a link or an empty folder.

    Args:
        path: Relative to the working folder.
    """
    target = setup.writable(path.rstrip("/"), follow=False)
    if target in setup.files.write:
        raise PermissionError(f"{path!r} is itself the grant, and cannot be deleted.")
    _check_unchanged(target, call)
    if stat.S_ISDIR(os.lstat(target).st_mode):
        os.rmdir(target)
    else:
        os.unlink(target)
    return f"Deleted {path}."


def warm_up(setup: Setup) -> object:
    return setup.files.can_read(os.path.realpath(os.path.join(setup.workdir, "a")))


def edited(text: str, old_text: str, new_text: str) -> str:
    if text.count("\r\n") == text.count("\n") > 0:  # models write "\n" whatever the file has
        old_text = old_text.replace("\r\n", "\n").replace("\n", "\r\n")
        new_text = new_text.replace("\r\n", "\n").replace("\n", "\r\n")
    first = text.find(old_text)
    if not old_text or first < 0:
        raise ValueError("old_text is not in the file. Read the file, and copy the text exactly.")
    if text.find(old_text, first + 1) >= 0:
        raise ValueError("old_text occurs more than once. Include more of the lines around it.")
    return text.replace(old_text, new_text, 1)


def _walk(setup: Setup, folder: str, prefix: str, pattern: str | None) -> Iterator[str]:
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        is_folder = entry.is_dir(follow_symlinks=False)
        name = prefix + entry.name
        if pattern is None or _matches(name, pattern):
            yield name + "/" * is_folder
        if pattern and is_folder and entry.name != ".git" and not setup.files.hides(entry.path):
            with suppress(PermissionError):
                yield from _walk(setup, entry.path, name + "/", pattern)


def _matches(name: str, pattern: str) -> bool:
    pattern = pattern.replace("**/", "*")
    return fnmatch(name if "/" in pattern else name.rpartition("/")[2], pattern)


def _regular(resolved: str, path: str) -> str:
    if not os.path.exists(resolved):
        raise FileNotFoundError(f"There is no file {path!r}.")
    if not os.path.isfile(resolved):
        raise ValueError(f"{path!r} is not a regular file.")
    return resolved


def _decode(data: bytes, path: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise ValueError(f"{path!r} is not UTF-8 text.") from None


def _save(setup: Setup, target: str, path: str, data: bytes, call: CallInfo) -> None:
    """Write beside the file and then rename, so that a call cut short loses nothing."""
    exists = os.path.exists(target) and _regular(target, path)
    folder = os.path.dirname(target)
    _make_way(setup, target)
    if not os.access(target if exists else folder, os.W_OK):
        raise PermissionError(f"{path!r} is read-only, or belongs to another user.")
    if not setup.files.can_write(folder):  # the grant is this one file
        if len(data) > setup.limits.disk:
            raise ValueError("The content is larger than the disk limit.")
        _check_unchanged(target, call)
        _overwrite(target, data)
        return
    draft = os.path.join(folder, f".{os.urandom(8).hex()}.part")
    try:
        with open(draft, "xb") as file:
            if exists:
                os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
            file.write(data)
        _check_unchanged(target, call)
        os.replace(draft, target)
    except BaseException:
        if os.path.exists(draft):
            os.unlink(draft)
        raise


def _make_way(setup: Setup, path: str, *, is_folder: bool = False) -> None:
    """Makes the folders above `path`. The wall refuses the same names, but cannot say why."""
    forbidden.check(setup.files, path, is_folder=is_folder)
    if not os.path.exists(folder := os.path.dirname(path)):
        _make_way(setup, folder, is_folder=True)
        os.makedirs(folder, exist_ok=True)


def _overwrite(target: str, data: bytes) -> None:
    """Grows the file before it changes a byte, so that a full disk leaves it as it was."""
    size = os.path.getsize(target)
    try:
        with open(target, "ab") as file:
            file.write(data[size:])
    except OSError:
        with open(target, "r+b") as file:
            file.truncate(size)
        raise
    with open(target, "r+b") as file:
        file.write(data[:size])
        file.truncate(len(data))


def _check_unchanged(target: str, call: CallInfo) -> None:
    if call.file_state and call.file_state != file_state(target):
        raise ValueError(
            "The file changed after the approver saw it, so nothing was written. Read it again."
        )
