"""Tools that read and change files."""

import os
import re
import stat
from itertools import islice

from sandbox.isolation import forbidden
from sandbox.models import CallInfo, Media
from sandbox.output import CUT
from sandbox.tools.builtin.file_state import file_state
from sandbox.tools.builtin.file_text import UTF_8, as_saved, encoding_of, near_name
from sandbox.tools.builtin.setup import Setup

_SAMPLE = 1_000_000  # bytes, from which a file's encoding is told
_LARGEST_PICTURE = 10_000_000
# The formats that models take, by their first bytes.
_PICTURES = {
    rb"\x89PNG\r\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"(?s)RIFF....WEBP": "image/webp",
}


def read_file(
    setup: Setup, path: str, start_line: int = 1, end_line: int | None = None
) -> str | Media:
    """Read a text file, or some of its lines, or look at a picture.

    Args:
        path: Relative to the working folder.
        start_line: The first line to read, counted from 1.
        end_line: The last line to read. Leave it out to read to the end.
    """
    if start_line < 1 or (end_line is not None and end_line < start_line):
        raise ValueError("start_line must be at least 1, and end_line at least start_line.")
    target = _regular(setup, setup.readable(as_saved(setup.workdir, path)), path)
    with open(target, "rb") as raw:
        start = raw.read(_SAMPLE)
        if mime := next((m for mark, m in _PICTURES.items() if re.match(mark, start)), None):
            if os.path.getsize(target) > _LARGEST_PICTURE:
                raise ValueError(f"{path!r} is a picture of more than 10 MB. Make a smaller one.")
            return Media(start + raw.read(), mime)
    encoding = encoding_of(start, path, is_whole=len(start) < _SAMPLE)
    guess = ""
    if not encoding.startswith("utf"):  # the bytes cannot settle it
        guess = f"\n[This file is not UTF-8. It was read as {encoding}, which is a guess.]"
    room = max(setup.limits.output - 100 - len(guess), 1)  # the rest is for the closing note
    lines: list[str] = []
    note = ""
    with open(target, encoding=encoding, errors="backslashreplace", newline="\n") as file:
        for number, line in enumerate(islice(file, start_line - 1, end_line), start_line):
            room -= len(line.encode())
            if room < 0 and lines:
                note = f"{CUT}[Read on with start_line={number}.]"
                break
            lines.append(line)
    if not lines and start_line > 1:
        raise ValueError(f"{path!r} has fewer than {start_line} lines.")
    return "".join(lines).removeprefix("\ufeff") + guess + note


def write_file(setup: Setup, path: str, content: str, call: CallInfo) -> str:
    """Create a text file, or replace all of one. Missing folders are created.

    Args:
        path: Relative to the working folder.
        content: The whole text of the file.
    """
    target = setup.writable(as_saved(setup.workdir, path))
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
    target = _regular(setup, setup.writable(as_saved(setup.workdir, path)), path)
    with open(target, "rb") as file:
        data = file.read()
    encoding = encoding_of(data, path)
    text = data.decode(encoding)
    try:
        if encoding != UTF_8 and text.encode(encoding) != data:
            raise ValueError(f"An edit would alter other parts of {path!r}, which is {encoding}.")
        data = edited(text, old_text, new_text).encode(encoding)
    except UnicodeEncodeError as error:
        missing = error.object[error.start]
        raise ValueError(f"{path!r} is saved as {encoding}, which has no {missing!r}.") from None
    _save(setup, target, path, data, call)
    return f"Edited {path}."


def delete_file(setup: Setup, path: str, call: CallInfo) -> str:
    """Delete a file, a link or an empty folder.

    Args:
        path: Relative to the working folder.
    """
    target = setup.writable(as_saved(setup.workdir, path.rstrip("/")), follow=False)
    if target in setup.files.write:
        raise PermissionError(f"{path!r} is itself the grant, and cannot be deleted.")
    _check_unchanged(target, call)
    if not os.path.lexists(target):
        raise _missing(setup, path)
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


def _missing(setup: Setup, path: str) -> FileNotFoundError:
    return FileNotFoundError(f"There is no file {path!r}.{near_name(setup, path)}")


def _regular(setup: Setup, resolved: str, path: str) -> str:
    if not os.path.exists(resolved):
        raise _missing(setup, path)
    if not os.path.isfile(resolved):
        raise ValueError(f"{path!r} is not a regular file.")
    return resolved


def _save(setup: Setup, target: str, path: str, data: bytes, call: CallInfo) -> None:
    """Write beside the file and then rename, so that a call cut short loses nothing."""
    exists = os.path.exists(target) and _regular(setup, target, path)
    folder = os.path.dirname(target)
    if not exists and not setup.files.can_write(folder):
        raise FileNotFoundError(f"{path!r} was deleted, and only the user can make it again.")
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
