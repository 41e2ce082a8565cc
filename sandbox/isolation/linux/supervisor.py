"""Answers the few system calls that neither Landlock nor a filter can judge."""

import errno
import os
import struct
from collections.abc import Callable, Mapping

from seccompy.notify import Listener

from sandbox.grants import Grants
from sandbox.isolation.linux import egress, listeners, metadata, signals, sockets, syscalls, writes
from sandbox.isolation.linux.caller import Caller, failure
from sandbox.isolation.linux.group import MOST_THREADS, Group
from sandbox.isolation.linux.procfs import group_of, read_fields, tcp_sockets
from sandbox.isolation.linux.questions import Questions, Screen
from sandbox.isolation.linux.view import View


class Supervisor:
    """One for each template. A process is known by its group, which it cannot leave."""

    def __init__(
        self,
        descriptor: int,
        grants: Grants,
        groups: Mapping[int, Group],
        template: Group,
        view: View | None = None,
        relay: int | None = None,
    ) -> None:
        """A `view` goes with the filter for ordinary programs, and `relay` with their triage."""
        self.listener = Listener(descriptor)
        self.questions, self._relay = Questions(descriptor, relay), relay
        self._grants, self._view = grants, view
        self._groups = groups
        self._template = template
        table: dict[str, Callable[[Caller], None]] = {
            syscalls.METADATA: lambda caller: metadata.change(caller, grants.files),
            syscalls.SIGNALS: signals.send,
            "setsid setpgid": self._join_group,
            "getpgrp getpgid": signals.report_group,
            "connect": self._connect,
            "getsockopt": lambda caller: egress.report_error(caller, self.questions.last_loss),
            "mmap": self._share_memory,
            "clone fork vfork": self._start_process,
            "rt_sigaction": signals.restart_after_handler,
        }
        if grants.files.guarded:
            table[syscalls.WRITES] = lambda caller: writes.perform(caller, grants)
        self._screens = bool(grants.files.screened)
        if self._screens:
            table[f"open openat {syscalls.DELETES}"] = lambda caller: writes.perform(caller, grants)
        if view:
            table["bind"] = lambda caller: listeners.bind(caller, view, grants)
            table["listen"] = lambda caller: listeners.listen(caller, view, grants)
            table["getsockname getpeername"] = lambda caller: listeners.report_name(caller, view)
        self._handlers = {
            name: handler for names, handler in table.items() for name in names.split()
        }
        self._names = syscalls.numbers(" ".join([*self._handlers, *syscalls.PATHS]))
        self.template_pid = template.pid
        if view and relay is not None:
            self.template_pid = self.questions.start_triage(self._triage_table(view))

    def close(self) -> None:
        self.listener.close()
        if self._relay is not None:
            os.close(self._relay)

    def answer_next(self) -> None:
        if not (asked := self.questions.receive()):
            return
        name = self._names[asked.number]
        is_plain_read = syscalls.only_reads(name, asked.arguments) and not self._screens
        handler = None if is_plain_read else self._handlers.get(name)
        view = self._view if asked.may_differ else None
        pid = group_of(asked.thread) or 0
        group = self._template if pid == self._template.pid else self._groups.get(pid)
        caller = Caller(self.listener, asked, name, group or self._template)
        try:
            # A worker reopens its template's files before the host knows its group.
            if group is None and handler and name not in syscalls.OPEN_FLAGS:
                raise failure(errno.EPERM)
            if not (group and view and view.answer(caller)):
                (handler or Caller.let_through)(caller)
        except OSError as error:
            caller.answer(error.errno or errno.EPERM)
        except ValueError, OverflowError, struct.error:
            caller.answer(errno.EINVAL)

    def _triage_table(self, view: View) -> dict[int, Screen]:
        read_flags = {} if self._screens else syscalls.OPEN_FLAGS
        actions = Screen((1,), signals.LACKS_RESTART, is_handled=False)
        return dict.fromkeys(syscalls.numbers("rt_sigaction"), actions) | {
            number: Screen(
                paths, view.differing(name), name in self._handlers, read_flags.get(name)
            )
            for number, name in self._names.items()
            if (paths := syscalls.PATHS.get(name))
        }

    def _connect(self, caller: Caller) -> None:
        address, inode = sockets.read_address(caller), sockets.inode(caller)
        is_dialed = inode in caller.group.dialed and inode not in caller.group.listeners
        if is_dialed and (existing := tcp_sockets().get(inode)):
            raise failure(errno.EALREADY if existing.is_connecting else errno.EISCONN)
        if not (self._view and listeners.connect(caller, address, self._view)):
            egress.connect(caller, address, self._grants, has_loopback=bool(self._view))

    def _join_group(self, caller: Caller) -> None:
        if caller.group is self._template and caller.name == "setpgid":
            caller.let_through()  # this is how a new worker becomes a group
        else:
            signals.join_group(caller)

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
