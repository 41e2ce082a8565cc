"""One run's private copy: where it lies, and what is known of how it began.

<state folder>/workspaces/<run id>/
    work/<name>/    the copy; tools reach only this, work/.home/ and work/.tmp/
    origin.json     written last, and touched at each use
    manifest.json
    applies/<n>/    see journal.py
    notes/          small facts that change, one to a file
"""

import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from sandbox.errors import ChangesError
from sandbox.grants import Files, inside
from sandbox.isolation import scratch
from sandbox.store.store import state_folder
from sandbox.workspace.tree import Tree, save


@dataclass(frozen=True)
class Origin:
    """What the policy says of the owner's folder. A review needs nothing else of the policy."""

    top: str  # the folder that is copied: workdir, or a granted checkout that holds it
    workdir: str
    files: Files  # what any tool may read or write, and all that is hidden
    sensitive: dict[str, str]  # paths whose change is pointed out, each with what it is


@dataclass
class Manifest:
    """The copy as it was made. Paths are relative to its top."""

    # A file's inode and time of change in the copy, its state, and whether git tracks it.
    files: dict[str, tuple[int, int, str, bool]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)  # folders whose files are not listed
    checkouts: dict[str, str] = field(default_factory=dict)  # each with its further ignore rules
    hooks: list[str] = field(default_factory=list)  # what the owner's git settings name


def copies_folder() -> str:
    return str(state_folder() / "workspaces")


class Copy:
    def __init__(self, run_id: str) -> None:
        if not re.fullmatch(r"[\w-]{1,100}", run_id):
            raise ChangesError(f"{run_id[:100]!r} is not the id of a run.")
        self.run_id = run_id
        self.folder = os.path.join(copies_folder(), run_id)
        self.work = os.path.join(self.folder, "work")
        self.home = os.path.join(self.work, ".home")
        self.temporary = os.path.join(self.work, ".tmp")

    @classmethod
    def all(cls) -> list[Copy]:
        with suppress(FileNotFoundError), os.scandir(copies_folder()) as entries:
            return [
                cls(entry.name) for entry in entries if entry.is_dir() and "." not in entry.name
            ]
        return []

    def exists(self) -> bool:
        return os.path.exists(self.path("origin.json"))

    def path(self, *names: str) -> str:
        return os.path.join(self.folder, *names)

    def top_for(self, origin: Origin) -> str:
        """It keeps the name of the owner's folder, from which some programs take the project's."""
        return os.path.join(self.work, os.path.basename(origin.top))

    def counterpart(self, origin: Origin, path: str) -> str:
        """Where one of the owner's paths is in the copy. A path elsewhere stays as it is."""
        return self.top_for(origin) + path[len(origin.top) :] if inside(path, origin.top) else path

    @cached_property
    def origin(self) -> Origin:
        with open(self.path("origin.json"), encoding="utf-8") as file:
            stored = json.load(file)
        files = {name: _frozen(value) for name, value in stored.pop("files").items()}
        return Origin(files=Files(**files), **stored)

    def set_origin(self, origin: Origin) -> None:
        save(self.path("origin.json"), json.dumps(asdict(origin)))
        self.origin = origin

    @cached_property
    def manifest(self) -> Manifest:
        with open(self.path("manifest.json"), encoding="utf-8") as file:
            return Manifest(**json.load(file))

    @property
    def tree(self) -> Tree:
        return Tree(self.top_for(self.origin))

    @property
    def original(self) -> Tree:
        return Tree(self.origin.top)

    def note(self, name: str) -> str:
        return Tree(self.folder).text(f"notes/{name}", most=-1)

    def set_note(self, name: str, text: str) -> None:
        save(self.path("notes", name), text)

    def size(self) -> int:
        """In bytes, when it was last measured."""
        return int(self.note("size") or 0)

    def idle_seconds(self) -> float:
        for path in (self.path("origin.json"), self.folder):
            with suppress(FileNotFoundError):
                return time.time() - os.stat(path).st_mtime
        return 0

    def empty(self) -> None:
        """Clears what an unfinished copy left. The folder stays, since it bears the lock."""
        for entry in list(os.scandir(self.folder)):
            (scratch.remove if entry.is_dir() else os.unlink)(entry.path)

    def remove(self) -> None:
        """Call it under `locked`."""
        with suppress(FileNotFoundError):
            os.unlink(self.path("origin.json"))
        with suppress(FileNotFoundError):
            scratch.remove(self.folder)

    @contextmanager
    def locked(self, *, wait: bool = True) -> Iterator[None]:
        """Keeps other processes from making, applying or removing this copy meanwhile."""
        while True:
            os.makedirs(copies_folder(), 0o700, exist_ok=True)
            os.makedirs(self.folder, 0o700, exist_ok=True)
            with suppress(_Removed), lock(self.folder, wait=wait):
                yield
                return


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


class _Removed(Exception):
    """The folder was removed while this process waited for its lock."""


@contextmanager
def lock(folder: str, *, wait: bool = True) -> Iterator[None]:
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        if not os.path.exists(folder) or not os.path.samestat(os.fstat(handle), os.stat(folder)):
            raise _Removed
        yield
    finally:
        fcntl.flock(handle, fcntl.LOCK_UN)  # a fork may hold the descriptor too
        os.close(handle)
