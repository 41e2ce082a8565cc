"""What a built-in file tool is about to change, for the approver."""

import os
import socket
import stat
from typing import NamedTuple

from sandbox.errors import ChangesError, Refusal
from sandbox.grants import Grants
from sandbox.models import Call, JsonObject
from sandbox.text import size
from sandbox.tools.builtin.catalog import facts_of
from sandbox.tools.builtin.file_state import file_state, open_without_waiting
from sandbox.workspace.diff import unified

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
        try:
            return file_state(self.resolved())
        except OSError:
            return "unreadable"

    def has_changed(self) -> bool:
        """Another machine cannot tell. The one that runs the call always checks."""
        return self.machine == socket.gethostname() and self.state not in ("", self.state_now())


class Preview(NamedTuple):
    file: SeenFile | None = None
    diff: str | None = None


def preview_of(builtin: str | None, call: Call, grants: Grants) -> Preview:
    """`grants` are those that the tool has in the call's run."""
    if not (change := facts_of(builtin).change):
        return Preview()
    if change == "apply":
        return _all_changes(call.run_id)
    from sandbox.tools.builtin.file_text import as_saved

    path = os.path.join(grants.workdir, as_saved(grants.workdir, call.arguments["path"]))
    file = SeenFile(path, change != "delete", socket.gethostname())
    # The state is taken before the diff, so that a change between the two is noticed.
    if grants.files.can_write(file.resolved()):
        file = file._replace(state=file.state_now())
    return Preview(file, _diff(change, file, call.arguments, grants))


def _all_changes(run_id: str) -> Preview:
    from sandbox.workspace import Changes

    try:
        review = Changes(None, run_id).review()
    except ChangesError as error:
        raise Refusal(str(error)) from None
    if not review:
        raise Refusal(f"There is nothing to apply. {review.summary()}")
    # It names no machine, since comparing a whole copy is too slow for each look at the inbox.
    return Preview(SeenFile(review.folder, False, "", review.digest), review.diff())


def _diff(change: str, file: SeenFile, arguments: JsonObject, grants: Grants) -> str:
    new: str | None
    try:
        old = _present_text(file.path, grants, file.follow)
        if change == "edit":
            from sandbox.tools.builtin.files import edited

            new = edited(old or "", arguments["old_text"], arguments["new_text"])
        else:
            new = arguments.get("content")
    except (OSError, ValueError) as error:
        return f"No diff: {error}"
    return unified(arguments["path"], old, new)


def _present_text(path: str, grants: Grants, follow: bool) -> str | None:
    """This runs in the host, so it keeps to the tool's grants by itself."""
    from sandbox.tools.builtin.file_text import encoding_of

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
    with open(resolved, "rb", opener=open_without_waiting) as file:
        # Another tool may have put a link in the path since it was checked.
        if _real_name(file.fileno(), resolved) != resolved:
            raise ValueError("the path changed while it was read.")
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"the file exists, and is larger than {size(MAX_BYTES)}.")
    try:
        return data.decode(encoding_of(data, path))
    except ValueError:
        raise ValueError("the file exists, and is not text.") from None


def _real_name(descriptor: int, path: str) -> str:
    link = f"/proc/self/fd/{descriptor}"
    return os.path.realpath(link if os.path.exists(link) else path)
