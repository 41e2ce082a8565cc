"""Signals and process groups within one call.

A call is one real process group, which no process can leave. The groups that its programs make
are only noted here: a process is in the one that it joined, or else in its parent's.
"""

import errno
import re
import struct
from contextlib import suppress

from sandbox import pidfd
from sandbox.isolation.linux.caller import Caller, failure
from sandbox.isolation.linux.group import Group
from sandbox.isolation.linux.procfs import group_of, process_of, process_state

_SA_RESTART = 0x10000000
_WITHOUT_IT = re.escape(bytes(byte for byte in range(256) if not byte << 24 & _SA_RESTART))
# A `struct sigaction` that names a handler, and whose flags lack SA_RESTART.
LACKS_RESTART = re.compile(rb"(?![\0\1]\0{7}).{11}[%b]" % _WITHOUT_IT, re.S)
_MANY_JOINED = 256


def send(caller: Caller) -> None:
    target, group = caller.integer(0), caller.group
    if target > 0:
        _own(caller, target)
        caller.let_through()
        return
    if caller.name != "kill":
        raise failure(errno.EINVAL)
    # Never the worker, which has the output of the programs that signal their own group.
    leader, others = -target or _leader(group, _own(caller, 0)), set(group.members()) - {group.pid}
    pids = [pid for pid in others if _leader(group, pid) == leader]
    if not pids and leader != group.pid:
        raise failure(errno.EPERM if group_of(leader) not in (None, group.pid) else errno.ESRCH)
    _send_each(caller, pids)


def join_group(caller: Caller) -> None:
    """Answers `setsid` and `setpgid`."""
    group, is_session = caller.group, caller.name == "setsid"
    pid = _own(caller, 0 if is_session else caller.integer(0))
    if len(group.joined) >= _MANY_JOINED:
        group.joined = {p: to for p, to in group.joined.items() if group_of(p) == group.pid}
    group.joined[pid] = pid if is_session else caller.integer(1) or pid
    caller.answer(value=pid if is_session else 0)


def report_group(caller: Caller) -> None:
    """Answers `getpgrp` and `getpgid`."""
    pid = 0 if caller.name == "getpgrp" else caller.integer(0)
    if caller.group.joined and (not pid or group_of(pid) == caller.group.pid):
        caller.answer(value=_leader(caller.group, _own(caller, pid)))
    else:
        caller.let_through()


def restart_after_handler(caller: Caller) -> None:
    """A signal interrupts the wait for our answer, and no shell expects that of `fork`.

    So handlers of the signals that are not meant to end a wait get SA_RESTART. A tool that dodges
    this only harms itself.
    """
    with suppress(OSError, struct.error):
        if LACKS_RESTART.match(action := caller.read(caller.arguments[1], 16)):
            _, flags = struct.unpack("2Q", action)
            caller.write(caller.arguments[1] + 8, struct.pack("Q", flags | _SA_RESTART))
    caller.let_through()


def _own(caller: Caller, pid: int) -> int:
    """The process, or the caller's for 0. Raises unless it belongs to the call."""
    pid = pid or process_of(caller.thread) or caller.thread
    if (theirs := group_of(pid)) != caller.group.pid:
        raise failure(errno.EPERM if theirs else errno.ESRCH)
    return pid


def _leader(group: Group, pid: int) -> int:
    while pid not in group.joined:
        state = process_state(pid)
        if not state or int(state[2]) != group.pid:
            return group.pid
        pid = int(state[1])
    return group.joined[pid]


def _send_each(caller: Caller, pids: list[int]) -> None:
    """The sender's own signal comes after its answer, which it would otherwise interrupt."""
    sender, group = process_of(caller.thread), caller.group
    # Once their parents have ended, nothing else would say which group these are in.
    group.joined |= {pid: _leader(group, pid) for pid in pids}
    # Parents first, so that none sees its child end and goes on as if it had not been signalled.
    for pid in sorted(pids, key=lambda pid: (pid == sender, pid)):
        if pid == sender:
            caller.answer()
        with suppress(OSError), open(pidfd.open_process(pid), "rb", buffering=0) as pinned:
            if group_of(pid) == group.pid:
                pidfd.send_signal(pinned.fileno(), caller.integer(1))
    caller.answer()
