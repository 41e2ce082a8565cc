"""Changes the owner's folder, all or nothing, and keeps what is needed to take that back.

An apply first stores each file's old and new content in `applies/<n>/`, and then `plan.json`.
Only then does it touch the owner's files, and it ends by making `finished`. So a plan without
`finished` was interrupted, and is rolled back. Undoing is removing `finished`, and rolling back.
"""

import json
import os
import shutil
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from sandbox.errors import ChangesError
from sandbox.text import one_line
from sandbox.workspace.copy import Copy
from sandbox.workspace.tree import FOLDER, LINK, PROGRAM, State, Tree, folders_above, save, sync


class Step(NamedTuple):
    path: str
    old: State
    new: State
    mode: int | None = None  # the old file's permissions


class Journal:
    def __init__(self, copy: Copy, number: int) -> None:
        self._copy, self._original = copy, copy.original
        self._folder = copy.path("applies", str(number))
        self._draft = f".{copy.run_id}.part"

    def has(self, name: str) -> bool:
        return os.path.exists(self._path(name))

    @property
    def steps(self) -> list[Step]:
        return [Step(*step) for step in self._plan["steps"]]

    def prepare(self, wanted: Iterable[Step]) -> None:
        os.mkdir(self._folder)
        try:
            steps = [self._store(step) for step in wanted]
            above = {folder for step in steps for folder in folders_above(step.path)}
            folders = {
                folder: stat.S_IMODE(found.st_mode)
                for folder in above
                if (found := self._original.stat(folder)) and stat.S_ISDIR(found.st_mode)
            }
            sync(self._copy.path("applies"))
            save(self._path("plan.json"), json.dumps({"steps": steps, "folders": folders}))
        except BaseException:
            shutil.rmtree(self._folder)
            raise

    def carry_out(self) -> None:
        tree = self._copy.tree
        for step in _deletions_first(self.steps):
            if not self._take(step, lambda folder: tree.kind(folder) == FOLDER):
                raise ChangesError(f"{one_line(step.path)} was changed during the apply.")
        save(self._path("finished"), "")

    def edited_since(self) -> list[str]:
        """The files that are neither as this apply left them, nor as it found them."""
        written = {step.path for step in self.steps if step.new}
        edited = []
        for path, old, new, _ in self.steps:
            state = self._original.state(path)
            if state == FOLDER and all(file in written for file, _ in self._original.files(path)):
                state = None
            if state not in (old, new) or not self._original.in_the_way(path) <= written:
                edited.append(path)
        return edited

    def roll_back(self) -> None:
        """A file that the owner has changed since stays as it is."""
        with suppress(FileNotFoundError):
            os.unlink(self._path("finished"))
        sync(self._folder)
        existed = set(self._plan["folders"])
        for step in self.steps:
            with suppress(OSError), self._original.folder(os.path.dirname(step.path)) as folder:
                os.unlink(self._draft, dir_fd=folder)
        for step in _deletions_first(Step(p, new, old, mode) for p, old, new, mode in self.steps):
            if not self._take(step, existed.__contains__):
                self._prune(step.path, existed.__contains__)
        save(self._path("rolled back"), "")

    @cached_property
    def _plan(self) -> dict[str, Any]:
        with open(self._path("plan.json"), encoding="utf-8") as file:
            return dict(json.load(file))

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _store(self, step: Step) -> Step:
        for tree, state in ((self._original, step.old), (self._copy.tree, step.new)):
            if state and not self.has(state):
                with open(self._path(state), "xb") as file:
                    if tree.state(step.path, file.write) != state:
                        raise ChangesError(f"{one_line(step.path)} changed after it was shown.")
        if not step.old:
            return step
        sync(self._path(step.old))
        found = None if step.old.startswith(LINK) else self._original.stat(step.path)
        return step._replace(mode=found and stat.S_IMODE(found.st_mode))

    def _take(self, step: Step, keeps: Callable[[str], bool]) -> bool:
        """False if the file is not as the step expects it. `keeps` says which folders stay."""
        above, name = os.path.split(step.path)
        if not step.old and not any(self._original.files(step.path)):
            self._remove_empty(step.path)
        if self._original.state(step.path) != step.old or self._original.in_the_way(step.path):
            return False
        self._make_folders(step.path)
        with self._original.folder(above) as folder:
            if step.new:
                self._write_draft(folder, step.new, step.mode)
                if self._original.state(step.path) != step.old:  # writing may have taken a while
                    os.unlink(self._draft, dir_fd=folder)
                    return False
                os.replace(self._draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            else:
                os.unlink(name, dir_fd=folder)
            os.fsync(folder)
        if not step.new:
            self._prune(step.path, keeps)
        return True

    def _make_folders(self, path: str) -> None:
        """One that the apply removed gets its permissions back."""
        for missing in reversed(folders_above(path)):
            (above, name), mode = os.path.split(missing), self._plan["folders"].get(missing)
            with suppress(FileExistsError), self._original.folder(above) as folder:
                os.mkdir(name, mode or 0o777, dir_fd=folder)
                if mode:
                    os.chmod(name, mode, dir_fd=folder)

    def _remove_empty(self, path: str) -> None:
        """A folder with only folders in it gives way to a file."""
        if self._original.kind(path) == FOLDER:
            for below in self._original.entries(path):
                self._remove_empty(below)
            with self._original.folder(os.path.dirname(path)) as folder:
                os.rmdir(os.path.basename(path), dir_fd=folder)

    def _prune(self, path: str, keeps: Callable[[str], bool]) -> None:
        for empty in folders_above(path):
            with suppress(OSError), self._original.folder(os.path.dirname(empty)) as folder:
                if not keeps(empty):
                    os.rmdir(os.path.basename(empty), dir_fd=folder)

    def _write_draft(self, folder: int, state: str, mode: int | None) -> None:
        """Of the permissions that a tool set, only "executable" comes back."""
        is_program = state.startswith(PROGRAM)
        with open(self._path(state), "rb") as content:
            if state.startswith(LINK):
                os.symlink(content.read(), self._draft, dir_fd=folder)
                return
            if mode is not None and bool(mode & stat.S_IXUSR) != is_program:
                mode = mode | stat.S_IXUSR | (mode & 0o044) >> 2 if is_program else mode & ~0o111
            first = 0o600 if mode is not None else 0o777 if is_program else 0o666
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with open(os.open(self._draft, flags, first, dir_fd=folder), "wb") as file:
                shutil.copyfileobj(content, file)
                file.flush()
                if mode is not None:
                    os.fchmod(file.fileno(), mode)
                os.fsync(file)


def finished(copy: Copy) -> list[Journal]:
    """The applies that stand, oldest first."""
    return [journal for journal in _all(copy) if journal.has("finished")]


def interrupted(copy: Copy) -> list[Journal]:
    planned = (journal for journal in _all(copy) if journal.has("plan.json"))
    return [j for j in planned if not j.has("finished") and not j.has("rolled back")]


def begin(copy: Copy, steps: Iterable[Step]) -> Journal:
    journal = Journal(copy, max(_numbers(copy), default=0) + 1)
    journal.prepare(steps)
    return journal


def _numbers(copy: Copy) -> list[int]:
    return sorted(map(int, Tree(copy.path("applies")).entries("")))


def _all(copy: Copy) -> list[Journal]:
    return [Journal(copy, number) for number in _numbers(copy)]


def _deletions_first(steps: Iterable[Step]) -> list[Step]:
    """A file may take the place of a folder, or a folder that of a file."""
    return sorted(steps, key=lambda step: step.new is not None)
