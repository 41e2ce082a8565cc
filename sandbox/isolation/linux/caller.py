"""A thread of a tool, stopped in a system call until the supervisor answers."""

import errno
import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from ctypes import c_int
from functools import cached_property

from seccompy.notify import AddFdFlag, Listener, RespFlag

from sandbox.isolation.linux.group import Group
from sandbox.isolation.linux.procfs import read_fields
from sandbox.isolation.linux.questions import Question

AT_FDCWD = -100
MOST_HELPERS = 128  # threads of the host that work for one call
_PATH_MAX = 4096
_OWN = re.compile(r"^/proc/(?:thread-)?self/|^/dev/(?=fd/)")
_STREAMS = {"/dev/stdin": "/dev/fd/0", "/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}

_counting = threading.Lock()


class Caller:
    """Whatever is read from its memory is a copy: the supervisor acts on that copy by itself."""

    def __init__(self, listener: Listener, asked: Question, name: str, group: Group) -> None:
        self._listener = listener
        self._id = asked.id
        self.thread = asked.thread
        self.arguments = asked.arguments
        self.name = name
        self.group = group

    def integer(self, index: int) -> int:
        """An argument that the kernel reads as a C int."""
        return c_int(self.arguments[index]).value

    def read(self, address: int, length: int) -> bytes:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, length, address)
        except OSError, OverflowError:
            raise failure(errno.EFAULT) from None
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            self.confirm()
            os.pwrite(memory, data, address)
        finally:
            os.close(memory)

    def read_path(self, address: int) -> str:
        path, ended, _ = self.read(address, _PATH_MAX).partition(b"\0")
        if not ended:
            raise failure(errno.ENAMETOOLONG)
        return os.fsdecode(path)

    def spell(self, path: str, folder: int = AT_FDCWD) -> str:
        """Its `path`, relative to its descriptor `folder`, as a path that leads the host there."""
        own, folder = f"/proc/{self.thread}/", c_int(folder).value
        start = own + ("cwd" if folder == AT_FDCWD else f"fd/{folder}")
        return os.path.join(start, _OWN.sub(own, _STREAMS.get(path, path))) if path else start

    @cached_property
    def socket_flags(self) -> int:
        """Of its first argument. They are read once, since another thread may change them."""
        fields = read_fields(f"/proc/{self.thread}/fdinfo/{self.integer(0)}")
        if "flags" not in fields:
            raise failure(errno.EBADF)
        return int(str(fields["flags"]), 8)

    def confirm(self) -> None:
        """Call before acting: if the thread has died, its id may now be another's."""
        if not self._listener.valid(self._id):
            raise failure(errno.ESRCH)

    def in_background(self, work: Callable[[], None]) -> None:
        """For work that may wait, which must not hold up the supervisor."""
        group = self.group

        def run() -> None:
            try:
                work()
            except (OSError, ValueError, RuntimeError) as error:
                self.answer(getattr(error, "errno", None) or errno.ETIMEDOUT)
            finally:
                with _counting:
                    group.helpers -= 1

        with _counting:
            if group.helpers >= MOST_HELPERS:
                raise failure(errno.ENOBUFS)
            group.helpers += 1
        threading.Thread(target=run, name="sandbox-helper", daemon=True).start()

    def replace_descriptor(self, number: int, ours: int, flags: int) -> None:
        self._listener.addfd(self._id, ours, flags=AddFdFlag.SETFD, newfd=number, newfd_flags=flags)

    def answer(self, error: int = 0, value: int = 0) -> None:
        with suppress(OSError, RuntimeError):  # it has died, or its template has
            self._listener.respond(self._id, error=error, val=value)

    def answer_with(self, ours: int, flags: int) -> None:
        """The call returns a descriptor for the file that we have opened."""
        number = self._listener.addfd(self._id, ours, newfd_flags=flags)
        self._listener.respond(self._id, val=number)

    def let_through(self) -> None:
        """Only for a call that was judged by its registers, or that Landlock judges anyway."""
        with suppress(OSError):
            self._listener.respond(self._id, flags=RespFlag.CONTINUE)


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))
