"""Makes a run's copy: all that the policy grants in the owner's folder, less what is hidden."""

import hashlib
import json
import logging
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from sandbox.errors import ChangesError
from sandbox.grants import inside
from sandbox.workspace import environment, git
from sandbox.workspace.copy import Copy, Manifest, Origin
from sandbox.workspace.ignore import LONGEST_RULES, Ignore
from sandbox.workspace.tree import CHUNK, LINK, Tree, folders_above, kind_of

BLOCK = 4096  # the least that a file counts for
_CLOCK_TICK = 0.01
_READING = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CREATING = os.O_WRONLY | os.O_CREAT | os.O_EXCL

log = logging.getLogger(__name__)


class NoRoom(Exception):
    """The copy would be larger than the room that is left for copies."""


def make(copy: Copy, origin: Origin, room: int) -> None:
    """Call it under the copy's lock."""
    top = copy.top_for(origin)
    for folder in (top, copy.home, copy.temporary, copy.path("notes"), copy.path("applies")):
        os.makedirs(folder)
    maker = _Maker(origin, top, room)
    maker.run()
    environment.link_home(origin, copy.home)
    with open(copy.path("manifest.json"), "w", encoding="utf-8") as file:
        file.write(json.dumps(vars(maker.manifest)))
        file.flush()
        os.fsync(file)
    copy.set_note("size", str(maker.size))
    tips = (tip for place in {"", *maker.manifest.checkouts} for tip in git.tips(Tree(top), place))
    copy.set_note("known commits", " ".join(tips))
    copy.set_note("first commit", git.head(Tree(top)) or "")
    time.sleep(_CLOCK_TICK)  # so that a tool's first write gives a file a later time of change
    copy.set_origin(origin)


def _inodes(hidden: str) -> Iterator[tuple[int, int]]:
    """Of a file, or of those in a folder. Installers share files between environments."""
    paths = [hidden]
    for folder, subfolders, names in () if os.path.islink(hidden) else os.walk(hidden):
        if environment.is_environment(folder, names):
            subfolders.clear()
        else:
            paths += (os.path.join(folder, name) for name in names)
    for path in paths:
        with suppress(OSError):
            found = os.stat(path)
            yield found.st_dev, found.st_ino


class _Maker:
    def __init__(self, origin: Origin, top: str, room: int) -> None:
        self.manifest, self.size = Manifest(), 0
        self._origin, self._room = origin, room
        self._from, self._to = origin.top + "/", top + "/"
        self._granted = origin.files.read + origin.files.write
        self._hidden_starts = tuple(re.split(r"[*?[]", p.casefold())[0] for p in origin.files.hide)
        self._tracked: set[str] = set()
        self._tracked_folders: set[str] = set()
        self._left_out: set[str] = set()
        self._hidden_inodes: set[tuple[int, int]] = set()
        self._hidden_targets: list[str] = []  # the folders that hidden links lead to
        self._folders: list[tuple[str, list[str], bool]] = []  # with its files, and if ignored
        self._settable = os.stat(top).st_mode  # the permissions that the umask lets through
        self._environments: list[str] = []
        source = Tree(origin.top)
        self._ignore = Ignore(lambda p: source.text(p, LONGEST_RULES), self.manifest.checkouts)

    def run(self) -> None:
        is_part = git.checkout_of(self._origin.top) not in (None, self._origin.top)
        if is_part:
            with suppress(ChangesError):
                self._track("", git.tracked(self._origin.top))
        # All is listed first, since a hidden file may have a second name that comes before it.
        waiting = [("", False)]
        while waiting:
            waiting += self._list(*waiting.pop())
        with ThreadPoolExecutor(1) as beside:
            sizes = beside.map(self._copy_history, self.manifest.checkouts)
            for folder in self._folders:
                self._copy_files(*folder)
            self.size += sum(sizes)
        for path in environment.relocate(self._origin.top, self._to[:-1], self._environments):
            self.manifest.files.pop(path, None)
        self._overlook_absent()
        if is_part and (present := self._tracked & self.manifest.files.keys()):
            git.start_repository(self._to, present)

    def _list(self, folder: str, is_ignored: bool) -> list[tuple[str, bool]]:
        """Makes the links and folders in one folder, and returns the folders."""
        prefix, subfolders = folder and f"{folder}/", []
        try:
            with os.scandir(self._from + prefix) as listing:
                entries = {entry.name: entry for entry in listing}
        except (PermissionError, FileNotFoundError) as error:
            log.warning("A folder was left out of the copy: %s", error)
            return []
        if ".git" in entries and self._admits(entries.pop(".git")):
            self._add_repository(folder)
        if folder and not is_ignored and self._is_ignored(folder):
            is_ignored = True
            self.manifest.ignored.append(folder)
        if environment.is_environment(folder, entries):
            self._environments.append(folder)
        files: list[str] = []
        self._folders.append((folder, files, is_ignored))
        for name, entry in entries.items():
            path = prefix + name
            if not self._admits(entry) or (
                path not in self._tracked and environment.is_tied_to_place(entry, path)
            ):
                self._left_out.add(path)
            elif entry.is_symlink():
                self._link(path, is_ignored)
            elif entry.is_dir():
                os.mkdir(self._to + path, stat.S_IMODE(entry.stat().st_mode) | stat.S_IRWXU)
                self.size += BLOCK
                subfolders.append((path, is_ignored))
            elif entry.is_file():
                files.append(name)
        return subfolders

    def _is_ignored(self, folder: str) -> bool:
        return folder not in self._tracked_folders and self._ignore.folder(folder)

    def _hides(self, path: str) -> bool:
        """As `Files.hides`, but nearly every path is settled by how it starts."""
        files, is_near = self._origin.files, path.casefold().startswith(self._hidden_starts)
        return files.hides(path) if is_near else files.hides_below(path)

    def _admits(self, entry: os.DirEntry[str]) -> bool:
        path = entry.path
        if self._hides(path):
            self._hidden_inodes.update(_inodes(path))
            if entry.is_symlink() and entry.is_dir():
                self._hidden_targets.append(os.path.realpath(path))
            return False
        return self._origin.top in self._granted or any(
            inside(path, grant) or inside(grant, path) for grant in self._granted
        )

    def _add_repository(self, folder: str) -> None:
        source, made = os.path.join(self._from, folder, ""), os.path.join(self._to, folder)
        try:
            checkout = git.copy_repository(source, made)
        except ChangesError as error:
            log.warning("The copy of %s has no repository: %s", source, error)
            shutil.rmtree(os.path.join(made, ".git"), ignore_errors=True)
            return
        self.manifest.checkouts[folder] = checkout.excludes
        self.manifest.hooks += checkout.hooks
        self._track(folder, checkout.tracked)

    def _copy_history(self, folder: str) -> int:
        source, made = os.path.join(self._from, folder, ""), os.path.join(self._to, folder)
        git.copy_objects(source, made, lambda path: self._hides(source + path))
        return sum(found.st_size for _, found in Tree(made).files(".git"))

    def _track(self, folder: str, paths: list[str]) -> None:
        paths = [f"{folder}/{path}" for path in paths] if folder else paths
        self._tracked.update(paths)
        for holder in {path.rpartition("/")[0] for path in paths}:
            self._tracked_folders.update([holder, *folders_above(holder)])

    def _overlook_absent(self) -> None:
        absent: dict[str, list[str]] = {}
        for path in self._tracked - self.manifest.files.keys():
            above = [*folders_above(path), ""]
            checkout = next((f for f in above if f in self.manifest.checkouts), None)
            if checkout is not None and not self._left_out.isdisjoint([path, *above]):
                absent.setdefault(checkout, []).append(os.path.relpath(path, checkout or "."))
        for checkout, paths in absent.items():
            git.overlook(self._to + checkout, paths)

    def _link(self, path: str, is_ignored: bool) -> None:
        target = os.readlink(self._from + path)
        state = LINK + hashlib.sha256(os.fsencode(target)).hexdigest()
        if inside(target, self._origin.top):
            target = self._to + target[len(self._from) :]
        os.symlink(target, self._to + path)
        if not is_ignored:
            self._remember(path, os.lstat(self._to + path), state)

    def _remember(self, path: str, made: os.stat_result, state: str) -> None:
        self.manifest.files[path] = (made.st_ino, made.st_ctime_ns, state, path in self._tracked)

    def _copy_files(self, folder: str, names: list[str], is_ignored: bool) -> None:
        prefix = folder and f"{folder}/"
        if any(inside(self._from + folder, target) for target in self._hidden_targets):
            self._left_out.add(folder)
            return
        with Tree(self._from).folder(folder) as source, Tree(self._to).folder(folder) as target:
            for name in names:
                try:
                    reader = os.open(name, _READING, dir_fd=source)
                except (PermissionError, FileNotFoundError) as error:
                    log.warning("%s was left out of the copy: %s", prefix + name, error.strerror)
                    self._left_out.add(prefix + name)
                    continue
                try:
                    self._copy_file(reader, target, prefix, name, is_ignored)
                finally:
                    os.close(reader)

    def _copy_file(
        self, reader: int, folder: int, prefix: str, name: str, is_ignored: bool
    ) -> None:
        """Like `shutil.copy2`, but it hashes on the way, and makes fewer system calls."""
        found = os.fstat(reader)
        left, mode = found.st_size, found.st_mode & 0o777
        if (found.st_dev, found.st_ino) in self._hidden_inodes:
            self._left_out.add(prefix + name)
            return
        self.size += max(left, BLOCK)
        if self.size > self._room:
            raise NoRoom
        digest = None if is_ignored else hashlib.sha256()
        writer = os.open(name, _CREATING, mode, dir_fd=folder)
        try:
            while left > 0 and (chunk := os.read(reader, min(left, CHUNK))):
                left -= len(chunk)
                if digest:
                    digest.update(chunk)
                while chunk:
                    chunk = chunk[os.write(writer, chunk) :]
            if mode & ~self._settable:
                os.fchmod(writer, mode)
            os.utime(writer, ns=(found.st_atime_ns, found.st_mtime_ns))
            if digest:
                state = kind_of(found.st_mode) + digest.hexdigest()
                self._remember(prefix + name, os.fstat(writer), state)
        finally:
            os.close(writer)
