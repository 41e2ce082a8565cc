"""Scratch folders, which hostile code has had its way with."""

import os
import stat
import tempfile

PREFIX = "sandbox-scratch-"


def pattern() -> str:
    """Matches every scratch folder, so that a grant on their parent can leave them out."""
    return os.path.join(os.path.realpath(tempfile.gettempdir()), f"{PREFIX}*")


def make() -> str:
    return os.path.realpath(tempfile.mkdtemp(prefix=PREFIX))


def remove(folder: str) -> None:
    """Like `rmtree`, but locked folders and any depth of nesting do not stop it."""
    os.chmod(folder, stat.S_IRWXU)
    waiting = [folder]
    while waiting:
        current = waiting.pop()
        with os.scandir(current) as listing:
            entries = list(listing)
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                os.unlink(entry.path)
                continue
            # Moved to the top, so that no path outgrows what the system takes.
            os.chmod(entry.path, stat.S_IRWXU)
            waiting.append(os.path.join(folder, os.urandom(8).hex()))
            os.rename(entry.path, waiting[-1])
        if current != folder:
            os.rmdir(current)
    os.rmdir(folder)
