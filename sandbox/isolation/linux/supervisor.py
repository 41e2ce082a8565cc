"""Answers the few system calls that neither Landlock nor a filter can judge."""

import errno
import struct
from collections.abc import Callable, Mapping
from contextlib import suppress

from seccompy.notify import Listener

from sandbox import pidfd
from sandbox.grants import Grants
from sandbox.isolation.linux import egress, listeners, metadata, sockets, syscalls, writes
from sandbox.isolation.linux.caller import Caller, failure
from sandbox.isolation.linux.group import MOST_THREADS, Group
from sandbox.isolation.linux.procfs import group_of, process_of, read_fields, tcp_sockets
from sandbox.isolation.linux.questions import Questions
from sandbox.isolation.linux.view import View

_SA_RESTART = 0x10000000


class Supervisor:
    """One for each template. A process is known by its group, which it cannot leave."""

    def __init__(
        self,
        descriptor: int,
        grants: Grants,
        groups: Mapping[int, Group],
        template: Group,
        view: View | None = None,
    ) -> None:
        """With a `view`, the filter is the one for ordinary programs, and asks about more."""
        self.listener = Listener(descriptor)
        self._questions = Questions(self.listener)
        self._grants, self._view = grants, view
        self._groups = groups
        self._template = template
        table: dict[str, Callable[[Caller], None]] = {
            syscalls.METADATA: lambda caller: metadata.change(caller, grants.files),
            syscalls.SIGNALS: _signal,
            "connect": self._connect,
            "getsockopt": lambda caller: egress.report_error(caller, self._questions.last_loss),
            "mmap": self._share_memory,
            "clone fork vfork": self._start_process,
            "rt_sigaction": _restart_after_signal,
        }
        if grants.files.guarded:
            table[syscalls.WRITES] = lambda caller: writes.perform(caller, grants)
        if view:
            table["bind"] = lambda caller: listeners.bind(caller, view, grants)
            table["listen"] = lambda caller: listeners.listen(caller, view, grants)
            table["getsockname"] = listeners.report_name
        self._handlers = {
            name: handler for names, handler in table.items() for name in names.split()
        }
        self._names = syscalls.numbers(" ".join([*self._handlers, *syscalls.PATHS]))

    def answer_next(self) -> None:
        if not (asked := self._questions.receive()):
            return
        name = self._names[asked.number]
        handler = None if syscalls.only_reads(name, asked.arguments) else self._handlers.get(name)
        view = self._view if self._view and self._view.may_differ(name, asked) else None
        if not (handler or view):
            self._questions.let_through(asked)
            return
        pid = group_of(asked.thread) or 0
        group = self._template if pid == self._template.pid else self._groups.get(pid)
        caller = Caller(self.listener, asked, name, group or self._template)
        try:
            if group is None and handler:
                raise failure(errno.EPERM)
            if not (group and view and view.answer(caller)):
                (handler or Caller.let_through)(caller)
        except OSError as error:
            caller.answer(error.errno or errno.EPERM)
        except (ValueError, OverflowError, struct.error):
            caller.answer(errno.EINVAL)

    def _connect(self, caller: Caller) -> None:
        address, inode = sockets.read_address(caller), sockets.inode(caller)
        is_dialed = inode in caller.group.dialed and inode not in caller.group.listeners
        if is_dialed and (existing := tcp_sockets().get(inode)):
            raise failure(errno.EALREADY if existing.is_connecting else errno.EISCONN)
        if not (self._view and listeners.connect(caller, address, self._view)):
            egress.connect(caller, address, self._grants, has_loopback=bool(self._view))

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
    sender = process_of(caller.thread)
    for pid in sorted(pids, key=lambda pid: pid == sender):
        if pid == sender:
            caller.answer()
        with suppress(OSError), open(pidfd.open_process(pid), "rb", buffering=0) as pinned:
            if group_of(pid) == caller.group.pid:
                pidfd.send_signal(pinned.fileno(), caller.integer(1))
    caller.answer()


def _restart_after_signal(caller: Caller) -> None:
    """A signal interrupts the wait for our answer, and no shell expects that of `fork`.

    So handlers of the signals that are not meant to end a wait get SA_RESTART. A tool that dodges
    this only harms itself.
    """
    with suppress(OSError, struct.error):
        handler, flags = struct.unpack("2Q", caller.read(caller.arguments[1], 16))
        if handler > 1 and not flags & _SA_RESTART:
            caller.write(caller.arguments[1] + 8, struct.pack("Q", flags | _SA_RESTART))
    caller.let_through()
