"""Reads and writes below one folder, and follows no link on the way, whoever changes it."""

import errno
import hashlib
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

# A state says what stands at a path: None, FOLDER, SPECIAL, or a kind and then a SHA-256.
State = str | None
FILE, PROGRAM, LINK, FOLDER, SPECIAL = "f", "x", "l", "d", "s"

CHUNK = 1 << 20
_DEEPEST = 200
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


def kind_of(mode: int) -> str:
    if stat.S_ISREG(mode):
        return PROGRAM if mode & stat.S_IXUSR else FILE
    return LINK if stat.S_ISLNK(mode) else FOLDER if stat.S_ISDIR(mode) else SPECIAL


def folders_above(path: str) -> list[str]:
    """For "a/b/c", these are "a/b" and "a"."""
    parts = path.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts) - 1, 0, -1)]


class Tree:
    """Paths are relative to `root`. What lies behind a link counts as absent."""

    def __init__(self, root: str) -> None:
        self.root = root

    @contextmanager
    def folder(self, path: str) -> Iterator[int]:
        handle = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in filter(None, path.split("/")):
                if name == os.pardir:
                    raise OSError(errno.ENOENT, "The path leads out of its folder", path)
                above = handle
                handle = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=above)
                os.close(above)
            yield handle
        finally:
            os.close(handle)

    def stat(self, path: str) -> os.stat_result | None:
        with _unless_absent(), self.folder(os.path.dirname(path)) as folder:
            return os.lstat(os.path.basename(path), dir_fd=folder)
        return None

    def kind(self, path: str) -> str | None:
        return kind_of(found.st_mode) if (found := self.stat(path)) else None

    def in_the_way(self, path: str) -> set[str]:
        """What stands above `path`, and is not a folder."""
        return {above for above in folders_above(path) if self.kind(above) not in (None, FOLDER)}

    def entries(self, path: str) -> dict[str, os.stat_result]:
        """What is in a folder, by path."""
        found, prefix = {}, path and f"{path}/"
        with _unless_absent(), self.folder(path) as folder:
            for name in os.listdir(folder):
                try:
                    found[prefix + name] = os.lstat(name, dir_fd=folder)
                except FileNotFoundError:
                    continue
        return found

    def files(self, path: str) -> Iterator[tuple[str, os.stat_result]]:
        """All that is below a folder, but for folders."""
        waiting = [path]
        while waiting:
            for entry, found in self.entries(waiting.pop()).items():
                if entry.count("/") > _DEEPEST:
                    raise OSError(errno.EMLINK, "Folders are nested too deeply", entry[:200])
                if stat.S_ISDIR(found.st_mode):
                    waiting.append(entry)
                else:
                    yield entry, found

    def state(self, path: str, sink: Callable[[bytes], object] = len) -> State:
        """`sink` gets the very bytes that were hashed."""
        kind, file = self._open(path)
        if file is None:
            return kind
        digest = hashlib.sha256()
        with file:
            while chunk := file.read(CHUNK):
                digest.update(chunk)
                sink(chunk)
        return f"{kind}{digest.hexdigest()}"

    def read(self, path: str, most: int) -> tuple[State, bytes]:
        """A state, with the start of the content that it stands for."""
        start = bytearray()
        return self.state(path, lambda chunk: start.extend(chunk[: most - len(start)])), bytes(
            start
        )

    def text(self, path: str, most: int = CHUNK) -> str:
        """The start of a regular file, or nothing."""
        with suppress(OSError):
            kind, file = self._open(path)
            with file or io.BytesIO() as opened:
                return "" if kind == LINK else os.fsdecode(opened.read(most))
        return ""

    def _open(self, path: str) -> tuple[str | None, BinaryIO | None]:
        if (kind := self.kind(path)) not in (FILE, PROGRAM, LINK):
            return kind, None
        above, name = os.path.split(path)
        with self.folder(above) as folder:
            if kind == LINK:
                return kind, io.BytesIO(os.fsencode(os.readlink(name, dir_fd=folder)))
            handle = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        if (kind := kind_of(os.fstat(handle).st_mode)) in (FILE, PROGRAM):
            return kind, open(handle, "rb")
        os.close(handle)
        return kind, None


def save(path: str, text: str) -> None:
    """Replaces one of our own files, so that a crash leaves the old text or the new."""
    draft = f"{path}.{os.urandom(4).hex()}"
    with open(draft, "x", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file)
    os.replace(draft, path)
    sync(os.path.dirname(path))


def sync(path: str) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


@contextmanager
def _unless_absent() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_THERE:
            raise
