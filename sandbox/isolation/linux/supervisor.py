"""Answers the few system calls that neither Landlock nor a filter can judge."""

import errno
import struct
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from seccompy.notify import Listener

from sandbox import pidfd
from sandbox.grants import Grants
from sandbox.isolation.linux import egress, metadata, syscalls, writes
from sandbox.isolation.linux.caller import Caller, failure
from sandbox.isolation.linux.group import MOST_THREADS, Group
from sandbox.isolation.linux.procfs import group_of, read_fields

_SA_RESTART = 0x10000000


class Supervisor:
    """One for each template. A process is known by its group, which it cannot leave."""

    def __init__(
        self, descriptor: int, grants: Grants, groups: Mapping[int, Group], template: Group
    ) -> None:
        self.listener = Listener(descriptor)
        self._grants = grants
        self._groups = groups
        self._template = template
        self._next_id = 0
        self._last_loss = float("-inf")
        table: dict[str, Callable[[Caller], None]] = {
            syscalls.WRITES: lambda caller: writes.perform(caller, grants),
            syscalls.METADATA: lambda caller: metadata.change(caller, grants.files),
            syscalls.SIGNALS: _signal,
            "connect": lambda caller: egress.connect(caller, grants),
            "getsockopt": lambda caller: egress.report_error(caller, self._last_loss),
            "mmap": self._share_memory,
            "clone fork vfork": self._start_process,
            "rt_sigaction": _restart_after_child_signal,
        }
        self._handlers = {
            number: (name, handler)
            for names, handler in table.items()
            for number, name in syscalls.numbers(names).items()
        }

    def answer_next(self) -> None:
        try:
            asked = self.listener.recv()
        except OSError:  # the thread died while it waited
            return
        if self._next_id not in (0, asked.id):  # a signal took back the question before this one
            self._last_loss = time.monotonic()
        self._next_id = asked.id + 1
        pid = group_of(asked.pid) or 0
        group = self._template if pid == self._template.pid else self._groups.get(pid)
        name, handler = self._handlers[asked.nr]
        caller = Caller(self.listener, asked, name, group or self._template)
        try:
            if group is None:
                raise failure(errno.EPERM)
            handler(caller)
        except OSError as error:
            caller.answer(error.errno or errno.EPERM)
        except (ValueError, OverflowError, struct.error):
            caller.answer(errno.EINVAL)

    def _share_memory(self, caller: Caller) -> None:
        """Charged in full and for good: such pages can outlive their mapping."""
        group = caller.group
        group.shared_memory += caller.arguments[1]
        if group is not self._template and group.shared_memory > self._grants.limits.memory:
            group.stop_at("memory")
            raise failure(errno.ENOMEM)
        caller.let_through()

    def _start_process(self, caller: Caller) -> None:
        if caller.name == "clone" and caller.arguments[0] & syscalls.CLONE_THREAD:
            _start_thread(caller)
            return
        group, most = caller.group, self._grants.limits.processes
        if group is not self._template and group.most_children >= most:
            group.most_children = len(group.members()) - 1
            if group.most_children >= most:
                group.stop_at("processes")
                raise failure(errno.EAGAIN)
        group.most_children += 1
        caller.let_through()


def _start_thread(caller: Caller) -> None:
    group = caller.group
    if group.most_threads >= MOST_THREADS:
        counts = (read_fields(f"/proc/{pid}/status").get("Threads", 1) for pid in group.members())
        group.most_threads = sum(count - 1 for count in counts)
        if group.most_threads >= MOST_THREADS:
            raise failure(errno.EAGAIN)
    group.most_threads += 1
    caller.let_through()


def _signal(caller: Caller) -> None:
    target, group = caller.integer(0), caller.group
    if caller.name == "kill" and target in (0, -group.pid):
        # Programs such as `timeout` signal what they take for their own group. That should
        # not end the worker, which has their output.
        _send(caller, [pid for pid in group.members() if pid != group.pid])
    elif (theirs := group_of(abs(target))) != group.pid:
        raise failure(errno.EPERM if theirs else errno.ESRCH)
    elif target > 0:
        caller.let_through()
    elif caller.name == "kill":
        _send(caller, [-target])  # it believes that it leads a group, since setsid "worked"
    else:
        raise failure(errno.EINVAL)


def _send(caller: Caller, pids: list[int]) -> None:
    """The sender's own signal comes after its answer, which it would otherwise interrupt."""
    sender = read_fields(f"/proc/{caller.thread}/status").get("Tgid")
    for pid in sorted(pids, key=lambda pid: pid == sender):
        if pid == sender:
            caller.answer()
        with suppress(OSError), open(pidfd.open_process(pid), "rb", buffering=0) as pinned:
            if group_of(pid) == caller.group.pid:
                pidfd.send_signal(pinned.fileno(), caller.integer(1))
    caller.answer()


def _restart_after_child_signal(caller: Caller) -> None:
    """A signal interrupts the wait for our answer, and no shell expects that of `fork`.

    So a handler of SIGCHLD gets SA_RESTART. A tool that dodges this only harms itself.
    """
    with suppress(OSError, struct.error):
        handler, flags = struct.unpack("2Q", caller.read(caller.arguments[1], 16))
        if handler > 1 and not flags & _SA_RESTART:
            caller.write(caller.arguments[1] + 8, struct.pack("Q", flags | _SA_RESTART))
    caller.let_through()
