"""The host's end of one worker: sends it a call, watches it, and kills it."""

import fcntl
import os
import select
import signal
import socket
import threading
import time
from contextlib import suppress

from sandbox import forks
from sandbox.grants import Grants
from sandbox.isolation import job
from sandbox.isolation.backend import Ending
from sandbox.isolation.child import messages
from sandbox.isolation.child.messages import HEADER
from sandbox.isolation.linux.group import Group
from sandbox.isolation.linux.meter import Meter
from sandbox.isolation.linux.procfs import process_state
from sandbox.isolation.linux.slots import Slot
from sandbox.models import Usage

_CHUNK = 1 << 16
_COLLECT_SECONDS = 10


class Worker(Group):
    def __init__(
        self, pid: int, slot: Slot, channel: socket.socket, grants: Grants, inherited: int
    ) -> None:
        self._switch = KillSwitch(pid)
        super().__init__(pid, slot.folder, self._switch.kill)
        self._grants = grants
        self._inherited = inherited
        self._meter: Meter | None = None
        self._cpu_before = 0.0  # what a session's earlier calls used
        self.slot = slot
        self.channel = channel
        self.cancelled = False
        self.stays = False  # for more calls, whose records take what it does in between
        self.collect_order = messages.encode(b"collect", pid)
        self.collected = threading.Event()
        self.exit_code: int | None = None
        self.final_usage = (0.0, 0)  # CPU seconds and peak memory, from the template
        self._status = os.open(f"/proc/{pid}/status", os.O_RDONLY)
        self._poll = select.poll()
        self._poll.register(channel, select.POLLIN)

    def has_died(self) -> bool:
        """Outside a call, a worker's channel is readable only once it has closed."""
        return bool(self._poll.poll(0))

    def cancel(self) -> None:
        self.cancelled = True
        self.kill()

    def exchange(self, request: bytes) -> Ending:
        """Send the call, and wait for the reply or a limit. The worker is left alive."""
        started, grants = time.monotonic(), self._grants
        if self._meter:
            self._cpu_before = max(self._used()[0], self._meter.cpu)
            self._meter.most_cpu = self._cpu_before + grants.limits.cpu
        send(self.channel, request)
        meter = self.meter()
        ending = self._receive(started, grants, meter)
        if ending.reply and grants.files.write and meter.has_written_too_much([self.pid]):
            ending = Ending(limit="disk")
        seconds = time.monotonic() - started
        cpu, peak = self._used()
        cpu = max(cpu, meter.cpu, self._cpu_before) - self._cpu_before
        ending.usage = Usage(seconds, cpu, max(peak, meter.peak_memory))
        self.is_recorded = not (self.stays and ending.reply)
        if self.connections or self.notes:
            ending.connections, ending.notes = drain(self.connections), drain(self.notes)
        if ending.reply and ending.reply.refused:
            ending.notes += (job.granted(grants),)
        return ending

    def meter(self) -> Meter:
        """Made once the first call is on its way, and kept for the worker's life."""
        self._meter = self._meter or Meter(self, self._grants, self._inherited)
        return self._meter

    def must_be_awaited(self, ending: Ending) -> bool:
        """Only once it is collected is it known how it died, and what its children used."""
        if ending.reply is None:
            return True
        was_brief = ending.usage.seconds < job.SAMPLE_SECONDS  # so its children used little
        return self.most_children > 0 and not (was_brief and self._is_alone())

    def await_end(self, ending: Ending) -> None:
        """Wait until the killed group is gone, and complete `ending`."""
        self.collected.wait(_COLLECT_SECONDS)
        (cpu, peak), usage = self.final_usage, ending.usage
        cpu = max(cpu - self._cpu_before, usage.cpu_seconds or 0)
        ending.usage = Usage(usage.seconds, cpu, max(peak, usage.peak_memory or 0))
        if ending.reply is not None or ending.limit or ending.problem:
            return
        if self.cancelled:
            ending.problem = job.CANCELLED
        elif cpu > self._grants.limits.cpu:
            ending.limit = "cpu"
        else:
            ending.problem = job.crashed(self.exit_code)

    def release(self) -> None:
        super().release()
        self._switch.close()
        self.channel.close()
        os.close(self._status)

    def _receive(self, started: float, grants: Grants, meter: Meter) -> Ending:
        deadline, next_sample = started + grants.limits.timeout, started + job.SAMPLE_SECONDS
        received = bytearray()
        while True:
            wait = min(deadline, next_sample) - time.monotonic()
            if self._poll.poll(max(wait, 0) * 1000):
                chunk = self._read()
                received += chunk
                length = int.from_bytes(received[:HEADER].ljust(HEADER, b"\0"))
                if length > messages.longest_reply(grants.limits.output):
                    return Ending(problem=messages.GARBLED)
                if len(received) >= HEADER + length and not self.limit:
                    return Ending(messages.read_reply(bytes(received[HEADER : HEADER + length])))
                if not chunk:
                    return Ending(limit=self.limit)
            now = time.monotonic()
            if now >= deadline:
                return Ending(limit=self.limit or "timeout")
            if now >= next_sample:
                if (limit := self.limit or meter.passed_limit()) or self._is_gone():
                    return Ending(limit=limit)
                next_sample = time.monotonic() + meter.pause()

    def _read(self) -> bytes:
        try:
            return self.channel.recv(_CHUNK)  # descriptors sent along are dropped
        except OSError:
            return b""

    def _is_alone(self) -> bool:
        """Orphans become its children, so with no child it has no descendant either."""
        with suppress(OSError), open(f"/proc/{self.pid}/task/{self.pid}/children", "rb", 0) as file:
            return not self.most_threads and not file.read(1)
        return False

    def _is_gone(self) -> bool:
        """A child may be holding the channel of a worker that has died."""
        return process_state(self.pid)[:1] in ([], [b"Z"]) and not self._poll.poll(0)

    def _used(self) -> tuple[float, int]:
        """From the kernel, since a worker could lie."""
        try:
            cpu = time.clock_gettime(~self.pid << 3 | 2)  # the process's CPU clock
            status = os.pread(self._status, 4096, 0)
            return cpu, int(status.split(b"\nVmHWM:", 1)[1].split(None, 1)[0]) * 1024
        except OSError, IndexError:
            return 0.0, 0


def send(channel: socket.socket, message: bytes) -> None:
    """If the other end has died, that shows when it is next read."""
    try:
        channel.sendall(message, socket.MSG_NOSIGNAL)
    except OSError:
        return


def drain[T](items: list[T]) -> tuple[T, ...]:
    """The supervisor may be adding more meanwhile."""
    taken = tuple(items)
    del items[: len(taken)]
    return taken


class _Switches:
    """A forked host closes its copies, which would keep its parent's workers alive."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.open: set[KillSwitch] = set()
        forks.register(self)

    def before_fork(self) -> None:
        self.lock.acquire()

    def after_fork(self, in_child: bool) -> None:
        if not in_child:
            self.lock.release()
            return
        self.lock = threading.RLock()
        for switch in list(self.open):
            switch.close()


_switches = _Switches()


class KillSwitch:
    """A pipe whose "ready" signal is SIGKILL, addressed to the group.

    Only the host holds its ends, so no worker can undo it. Whichever end closes first makes the
    other ready. The kernel remembers the group itself, so a reused id is never hit.
    """

    def __init__(self, group: int) -> None:
        with _switches.lock:
            self._ends: tuple[int, ...] = os.pipe()
            _switches.open.add(self)
        for end in self._ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -group)
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)

    def kill(self) -> None:
        with _switches.lock:
            try:
                if self._ends:
                    os.write(self._ends[1], b"!")
            except BlockingIOError:  # it has been pulled often enough
                return

    def close(self) -> None:
        with _switches.lock:
            for end in self._ends:
                os.close(end)
            self._ends = ()
            _switches.open.discard(self)
