"""The host's end of one worker."""

import os
import select
import socket
import threading
import time
from contextlib import suppress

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


class Worker(Group):
    def __init__(self, pid: int, slot: Slot, channel: socket.socket) -> None:
        super().__init__(pid, slot.folder)
        self.slot = slot
        self.channel = channel
        self.cancelled = False
        self.collected = threading.Event()
        self.exit_code: int | None = None
        self.final_usage = (0.0, 0)  # CPU seconds and peak memory, from the template
        self._status = os.open(f"/proc/{pid}/status", os.O_RDONLY)
        self._poll = select.poll()
        self._poll.register(channel, select.POLLIN)

    def has_died(self) -> bool:
        """Before its call, a worker's channel is readable only once it has closed."""
        return bool(self._poll.poll(0))

    def is_alone(self) -> bool:
        """Orphans become its children, so with no child it has no descendant either."""
        with suppress(OSError), open(f"/proc/{self.pid}/task/{self.pid}/children", "rb", 0) as file:
            return not self.most_threads and not file.read(1)
        return False

    def cancel(self) -> None:
        self.cancelled = True
        self.kill_switch.kill()

    def exchange(self, request: bytes, grants: Grants, inherited: int) -> Ending:
        """Send the call, and wait for the reply or a limit. The worker is left alive."""
        started = time.monotonic()
        with suppress(OSError):  # its death shows below
            self.channel.sendall(request, socket.MSG_NOSIGNAL)
        meter = Meter(self, grants, inherited)
        ending = self._receive(started, grants, meter)
        if ending.reply and grants.files.write and meter.has_written_too_much([self.pid]):
            ending = Ending(limit="disk")
        seconds = time.monotonic() - started
        cpu, peak = self._used()
        ending.usage = Usage(seconds, max(cpu, meter.cpu), max(peak, meter.peak_memory))
        ending.connections = tuple(self.connections)
        return ending

    def release(self) -> None:
        self.kill_switch.close()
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
                next_sample = time.monotonic() + job.SAMPLE_SECONDS

    def _read(self) -> bytes:
        try:
            return self.channel.recv(_CHUNK)  # descriptors sent along are dropped
        except OSError:
            return b""

    def _is_gone(self) -> bool:
        """A child may be holding the channel of a worker that has died."""
        return process_state(self.pid)[:1] in ([], [b"Z"]) and not self._poll.poll(0)

    def _used(self) -> tuple[float, int]:
        """From the kernel, since a worker could lie."""
        try:
            cpu = time.clock_gettime(~self.pid << 3 | 2)  # the process's CPU clock
            status = os.pread(self._status, 4096, 0)
            return cpu, int(status.split(b"\nVmHWM:", 1)[1].split(None, 1)[0]) * 1024
        except (OSError, IndexError):
            return 0.0, 0
