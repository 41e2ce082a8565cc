"""What a built-in file tool is about to change, for the approver."""

import os
import socket
import stat
from typing import NamedTuple

from sandbox.approvals.diff import unified
from sandbox.grants import Grants
from sandbox.models import JsonObject
from sandbox.text import size
from sandbox.tools.builtin.catalog import facts_of

MAX_BYTES = 1_000_000


class SeenFile(NamedTuple):
    """The file that a diff was made from."""

    path: str  # absolute, with its links still in it
    follow: bool  # whether the tool follows a link in the last part
    machine: str
    state: str = ""  # empty where the tool may not write

    def resolved(self) -> str:
        if self.follow:
            return os.path.realpath(self.path)
        folder, name = os.path.split(self.path.rstrip(os.sep))
        return os.path.normpath(os.path.join(os.path.realpath(folder), name))

    def state_now(self) -> str:
        from sandbox.tools.builtin.file_state import file_state

        try:
            return file_state(self.resolved())
        except OSError:
            return "unreadable"

    def has_changed(self) -> bool:
        """Another machine cannot tell. The one that runs the call always checks."""
        return self.machine == socket.gethostname() and self.state not in ("", self.state_now())


def seen_file(builtin: str | None, arguments: JsonObject, grants: Grants) -> SeenFile | None:
    """Take this before the diff, so that a change between the two is noticed."""
    if not (change := facts_of(builtin).change):
        return None
    path = os.path.join(grants.workdir, arguments["path"])
    file = SeenFile(path, change != "delete", socket.gethostname())
    return file._replace(state=file.state_now() if grants.files.can_write(file.resolved()) else "")


def preview(builtin: str | None, arguments: JsonObject, grants: Grants) -> str | None:
    if not (change := facts_of(builtin).change):
        return None
    path = arguments["path"]
    new: str | None
    try:
        old = _present_text(os.path.join(grants.workdir, path), grants, change != "delete")
        if change == "edit":
            from sandbox.tools.builtin.files import edited

            new = edited(old or "", arguments["old_text"], arguments["new_text"])
        else:
            new = arguments.get("content")
    except (OSError, ValueError) as error:
        return f"No diff: {error}"
    return unified(path, old, new)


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
