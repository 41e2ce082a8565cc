"""Makes and opens files for a tool, in write grants where some names are forbidden.

Landlock cannot refuse a name, so there it lets a tool only read and delete. The supervisor does
the rest, once `forbidden` has no objection. Any other call continues to Landlock, which is safe
whatever the tool does to its memory meanwhile.

In a screened grant, where a hidden name can turn up anywhere, the supervisor reads and deletes too.
"""

import ctypes
import errno
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from sandbox.grants import Files, Grants, inside
from sandbox.isolation import forbidden
from sandbox.isolation.linux import syscalls
from sandbox.isolation.linux.caller import AT_FDCWD, Caller, failure

_AT_SYMLINK_FOLLOW, _RENAME_NOREPLACE = 0x400, 1
_AT_REMOVEDIR = 0x200
_MOST_LINKS = 40
_RETRY_SECONDS = 0.02

# Each old call as its modern form: a number is an argument's index, and a tuple holds a constant.
_CWD = (AT_FDCWD,)
_FORMS: dict[str, tuple[str, list[int | tuple[int]]]] = {
    "open": ("openat", [_CWD, 0, 1, 2]),
    "creat": ("openat", [_CWD, 0, (os.O_WRONLY | os.O_CREAT | os.O_TRUNC,), 1]),
    "mkdir": ("mkdirat", [_CWD, 0, 1]),
    "mknod": ("mknodat", [_CWD, 0, 1]),
    "symlink": ("symlinkat", [0, _CWD, 1]),
    "link": ("linkat", [_CWD, 0, _CWD, 1, (0,)]),
    "unlink": ("unlinkat", [_CWD, 0, (0,)]),
    "rmdir": ("unlinkat", [_CWD, 0, (_AT_REMOVEDIR,)]),
    "rename": ("renameat2", [_CWD, 0, _CWD, 1, (0,)]),
    "renameat": ("renameat2", [0, 1, 2, 3, (0,)]),
}

_libc = ctypes.CDLL(None, use_errno=True)
_lock = threading.Lock()  # no other tool may change a folder between the check and the change


class _Place(NamedTuple):
    path: str  # resolved
    pinned: str  # the same name in the folder that was checked, wherever that has moved since


class _Elsewhere(Exception):
    """The call names nothing in a guarded grant."""


class _NoReaderYet(Exception):
    """Opening a named pipe waits for its other end, and the supervisor must not."""


def perform(caller: Caller, grants: Grants) -> None:
    name, form = _FORMS.get(caller.name, (caller.name, range(5)))
    values = [caller.arguments[item] if isinstance(item, int) else item[0] for item in form]
    with _lock, ExitStack() as handles:
        write = _Write(caller, grants, handles)
        try:
            getattr(write, name)(*values)
        except _Elsewhere:
            caller.let_through()
        except _NoReaderYet:
            threading.Timer(_RETRY_SECONDS, perform, (caller, grants)).start()
        except OSError as error:
            caller.answer(error.errno or errno.EACCES)


def make_socket_file(caller: Caller, grants: Grants, path: str) -> os.stat_result:
    """The file that stands for a Unix socket. Nothing listens on the file itself."""
    with _lock, ExitStack() as handles:
        return _Write(caller, grants, handles).socket_file(path)


class _Write:
    def __init__(self, caller: Caller, grants: Grants, handles: ExitStack) -> None:
        self._caller, self._handles = caller, handles
        self._files: Files = grants.files
        self._largest = grants.limits.disk
        self._is_from_scratch = False

    def openat(self, folder: int, address: int, flags: int, mode: int, *_: int) -> None:
        flags &= 0x7FFFFFFF
        if not flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC):
            self._read(self._resolve(folder, address, not flags & os.O_NOFOLLOW), flags)
            return
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        place = self._find(folder, address, follow=not (is_exclusive or flags & os.O_NOFOLLOW))
        if flags & os.O_PATH:
            raise _Elsewhere
        is_nameless = bool(flags & syscalls.O_TMPFILE)
        with self._changing(place, is_folder=is_nameless):
            more = os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            try:
                opened = os.open(place.pinned, flags | more, self._mode(mode))
            except OSError as error:
                is_waiting = error.errno == errno.ENXIO and not flags & os.O_NONBLOCK
                if is_waiting and stat.S_ISFIFO(os.lstat(place.pinned).st_mode):
                    raise _NoReaderYet from None
                raise
            self._handles.callback(os.close, opened)
        if stat.S_IFMT(os.fstat(opened).st_mode) not in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFDIR):
            raise failure(errno.EACCES)
        os.set_blocking(opened, not flags & os.O_NONBLOCK)
        self._caller.answer_with(opened, flags & os.O_CLOEXEC)

    def _read(self, place: _Place, flags: int) -> None:
        is_screened = any(inside(place.path, grant) for grant in self._files.screened)
        is_file = not flags & (os.O_PATH | os.O_DIRECTORY) and os.path.isfile(place.pinned)
        if not (is_screened and is_file) or self._files.hides(place.path):
            raise _Elsewhere
        self._caller.confirm()
        with _without_capabilities():
            opened = os.open(place.pinned, flags | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
        self._handles.callback(os.close, opened)
        if not stat.S_ISREG(os.fstat(opened).st_mode):
            raise _Elsewhere
        os.set_blocking(opened, not flags & os.O_NONBLOCK)
        self._caller.answer_with(opened, flags & os.O_CLOEXEC)

    def unlinkat(self, folder: int, address: int, flags: int, *_: int) -> None:
        place = self._resolve(folder, address, False)
        if self._files.hides(place.path) or not self._files.can_write(os.path.dirname(place.path)):
            raise _Elsewhere
        self._caller.confirm()
        with _without_capabilities():
            (os.rmdir if flags & _AT_REMOVEDIR else os.unlink)(place.pinned)
        self._caller.answer()

    def truncate(self, address: int, length: int, *_: int) -> None:
        place = self._find(AT_FDCWD, address, follow=True)
        with self._changing(place):
            if length > self._largest:
                raise failure(errno.EFBIG)
            opened = os.open(place.pinned, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            self._handles.callback(os.close, opened)
            os.ftruncate(opened, length)
        self._caller.answer()

    def mkdirat(self, folder: int, address: int, mode: int, *_: int) -> None:
        place = self._find(folder, address, is_new=True)
        with self._changing(place, is_folder=True):
            os.mkdir(place.pinned, self._mode(mode))
        self._caller.answer()

    def mknodat(self, folder: int, address: int, mode: int, *_: int) -> None:
        place = self._find(folder, address, is_new=True)
        if stat.S_IFMT(mode & 0xFFFF) not in (0, stat.S_IFREG, stat.S_IFIFO):
            raise failure(errno.EACCES)
        with self._changing(place):
            os.mknod(place.pinned, stat.S_IFMT(mode & 0xFFFF) | self._mode(mode))
        self._caller.answer()

    def socket_file(self, path: str) -> os.stat_result:
        try:
            place = self._locate(AT_FDCWD, path, False)
        except _Elsewhere:
            raise failure(errno.ENOENT) from None
        if os.path.lexists(place.pinned):
            raise failure(errno.EADDRINUSE)
        if not self._may_write_beside(place):
            raise failure(errno.EACCES)
        with self._changing(place):
            os.mknod(place.pinned, stat.S_IFSOCK | self._mode(0o777))
        return os.lstat(place.pinned)

    def symlinkat(self, target: int, folder: int, address: int, *_: int) -> None:
        place, text = self._find(folder, address, is_new=True), self._caller.read_path(target)
        with self._changing(place):
            os.symlink(text, place.pinned)
        self._caller.answer()

    def linkat(self, old_folder: int, old: int, folder: int, address: int, flags: int) -> None:
        follow = bool(flags & _AT_SYMLINK_FOLLOW)
        source, place = self._pair(self._resolve(old_folder, old, follow), folder, address)
        if self._is_guarded(source):  # a second name would be a way to write it
            forbidden.check(self._files, source.path)
        with self._changing(place):
            os.link(source.pinned, place.pinned, follow_symlinks=False)
        self._caller.answer()

    def renameat2(self, old_folder: int, old: int, folder: int, address: int, flags: int) -> None:
        source, place = self._pair(self._resolve(old_folder, old, False), folder, address)
        if flags & 0xFFFFFFFF & ~_RENAME_NOREPLACE:
            raise failure(errno.EINVAL)
        is_folder = stat.S_ISDIR(os.lstat(source.pinned).st_mode)
        if flags & _RENAME_NOREPLACE and os.path.lexists(place.pinned):
            raise failure(errno.EEXIST)
        if self._files.screened:
            forbidden.check_move(self._files, source.path, place.path)
        if is_folder and not self._is_guarded(source):  # nobody has checked what is in it
            raise failure(errno.EXDEV)
        with self._changing(place, is_folder=is_folder, source=source.pinned):
            if self._is_guarded(place) and forbidden.is_config(place.path):
                _renew_config(source.pinned, place.path)
            os.rename(source.pinned, place.pinned)
        self._caller.answer()

    @contextmanager
    def _changing(
        self, place: _Place, *, is_folder: bool = False, source: str | None = None
    ) -> Iterator[None]:
        self._caller.confirm()
        with _without_capabilities():
            if self._is_guarded(place):
                forbidden.check(self._files, place.path, is_folder=is_folder, source=source)
                config = os.path.join(os.path.dirname(place.path), "config")
                if forbidden.completes_repository(place.path) and os.path.lexists(config):
                    _renew_config(os.path.join(os.path.dirname(place.pinned), "config"), config)
            yield
        with suppress(FileNotFoundError):
            found = os.lstat(place.pinned)
            size = 0 if self._is_from_scratch else found.st_blocks * 512
            self._caller.group.written.setdefault((found.st_dev, found.st_ino), size)

    def _pair(self, source: _Place, folder: int, address: int) -> tuple[_Place, _Place]:
        """The two ends of a move or a link. One may lie in the call's scratch folder."""
        ends = source, self._resolve(folder, address, False)
        if not any(map(self._is_guarded, ends)):
            raise _Elsewhere
        for end in ends:
            if not self._may_write_beside(end):
                raise failure(errno.EXDEV if end is source else errno.EACCES)
        self._is_from_scratch = not self._is_guarded(source)
        return ends

    def _find(
        self, folder: int, address: int, *, follow: bool = False, is_new: bool = False
    ) -> _Place:
        place = self._resolve(folder, address, follow)
        if not self._is_guarded(place):
            raise _Elsewhere
        exists = os.path.lexists(place.pinned)
        if is_new and exists:
            raise failure(errno.EEXIST)
        if not exists and not self._files.can_write(os.path.dirname(place.path)):
            raise failure(errno.EACCES)  # the grant was one file, which is gone
        return place

    def _resolve(self, folder: int, address: int, follow: bool) -> _Place:
        return self._locate(folder, self._caller.read_path(address), follow)

    def _locate(self, folder: int, path: str, follow: bool) -> _Place:
        with suppress(OSError):  # the kernel will tell the tool what is wrong with its path
            for _ in range(_MOST_LINKS if path else 0):
                parent, name = os.path.split(self._caller.spell(path, folder).rstrip("/"))
                handle = os.open(parent, os.O_PATH | os.O_DIRECTORY)
                self._handles.callback(os.close, handle)
                start = f"/proc/self/fd/{handle}"
                pinned = os.path.join(start, name)
                if not (follow and os.path.islink(pinned)):
                    return _Place(os.path.normpath(os.path.join(os.readlink(start), name)), pinned)
                path = os.path.join(f"/proc/{os.getpid()}/fd/{handle}", os.readlink(pinned))
        raise _Elsewhere

    def _may_write_beside(self, place: _Place) -> bool:
        parent = os.path.dirname(place.path)
        return self._files.can_write(parent) or inside(parent, self._caller.group.scratch)

    def _is_guarded(self, place: _Place) -> bool:
        return any(inside(place.path, grant) for grant in self._files.guarded)

    def _mode(self, mode: int) -> int:
        with open(f"/proc/{self._caller.thread}/status", "rb") as status:
            umask = status.read(200).partition(b"\nUmask:")[2].split()[0]
        return mode & 0o1777 & ~int(umask, 8)


def _renew_config(pinned: str, config: str) -> None:
    """Replaces the file by a checked copy, since the tool may still hold it open."""
    data = forbidden.read_config(pinned)
    forbidden.check_config(data, config, is_update=forbidden.is_config(config))
    draft = f"{pinned}.{os.urandom(8).hex()}"
    with open(draft, "xb") as file:
        os.fchmod(file.fileno(), os.lstat(pinned).st_mode & 0o777)
        file.write(data)
    os.rename(draft, pinned)


@contextmanager
def _without_capabilities() -> Iterator[None]:
    """A host under root must not lend its powers. Each thread has capabilities of its own."""
    header, held = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if _libc.capget(header, held) or _libc.capset(header, type(held)(0, *held[1:3], 0, *held[4:])):
        raise failure(ctypes.get_errno())
    try:
        yield
    finally:
        _libc.capset(header, held)
