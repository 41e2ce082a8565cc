"""The template: confines itself, imports one tool, and then only forks and collects workers.

It never sees a call's arguments or result, so a worker inherits nothing of an earlier call.
"""

import _socket
import gc
import os
import resource
import sys

from sandbox.isolation.child import hooks

hooks.hold_back()  # here, since `kernel` imports `ctypes`, and that imports `threading`

from sandbox.isolation.child import kernel, loading, messages, reply, signals, worker  # noqa: E402
from sandbox.isolation.child.inheritance import MOST_DESCRIPTORS, Inheritance  # noqa: E402

_RIGHTS = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS)


def main() -> None:
    control = _socket.socket(fileno=int(sys.argv.pop()))
    stage = b""
    try:
        setup = loading.read_message(sys.stdin.buffer)
        loading.silence_descriptors()
        _confine(control, setup["ruleset"], setup["filter"], unix=setup["unix"])
        signals.install()
        if setup["has_children"]:  # its workers may start threads and then fork in their turn
            hooks.release()
        stage = b"importing it failed while confined to its `files`, `env` and `secrets`: "
        entry = loading.load(setup)
        hooks.settle()
        prepared = worker.Prepared(entry, setup, Inheritance(control.fileno()))
    except BaseException as error:
        why = stage + reply.describe(error).encode(errors="replace")[:2000]
        control.send(messages.encode(b"failed", text=why))
        os._exit(1)
    gc.freeze()  # or each worker's first collection would copy every page
    control.send(b"started")
    try:
        _serve(control, prepared)
    except OSError:
        control.close()
    try:
        while True:
            os.wait()  # until it raises, with no child left
    finally:
        os._exit(0)


def _serve(control: _socket.socket, prepared: worker.Prepared) -> None:
    while True:
        order, attached, *_ = control.recvmsg(8192, _socket.CMSG_LEN(8))
        verb, numbers, text = messages.decode(order)
        if verb == b"fork":
            channel, ruleset = memoryview(attached[0][2]).cast("i")
            if os.fork() == 0:
                worker.live(prepared, control, channel, ruleset, text)
            os.close(channel)
            os.close(ruleset)
        elif verb == b"collect":
            control.send(_collect(*numbers))
        else:
            return


def _confine(control: _socket.socket, ruleset: int, program: bytes, *, unix: bool) -> None:
    kernel.limit(0, resource.RLIMIT_NOFILE, MOST_DESCRIPTORS)
    kernel.limit(0, resource.RLIMIT_STACK, 8 << 20)
    kernel.limit(0, resource.RLIMIT_SIGPENDING, 4096)
    kernel.limit(0, resource.RLIMIT_CORE, 0)
    kernel.drop_privileges()
    handed = []
    if unix:
        from sandbox.isolation.linux.questions import fork_triage

        handed.append(fork_triage())
    kernel.adopt_orphans()
    kernel.enter_landlock(ruleset)
    handed.insert(0, kernel.enter_seccomp(kernel.Filter(program), listener=True))
    rights = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in handed)
    control.sendmsg([b"confined"], [(*_RIGHTS, rights)])
    for descriptor in handed:
        os.close(descriptor)


def _collect(pid: int) -> bytes:
    """Wait until all of a killed worker's group is gone. Its id stays reserved until then."""
    code, cpu, peak = 0, 0.0, 0
    while True:
        try:
            ended, status, usage = os.wait4(-pid, 0x40000000)  # __WALL: however it was cloned
        except ChildProcessError:
            return messages.encode(b"collected", pid, code, cpu, peak * 1024)
        cpu += usage.ru_utime + usage.ru_stime
        peak = max(peak, usage.ru_maxrss)
        if ended == pid:
            code = os.waitstatus_to_exitcode(status)
