"""Samples what a call's whole tree uses. The kernel's own limits see one process or one file."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

from sandbox.grants import Grants
from sandbox.isolation.linux.group import Group, read_fields

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_BLOCK = 4096  # the least that a file is charged, so that empty ones count too


class Meter:
    """`inherited` is the template's memory, which is not the call's doing."""

    def __init__(self, group: Group, grants: Grants, inherited: int) -> None:
        self._group = group
        self._limits = grants.limits
        self._inherited = inherited
        self._folders = (group.scratch, *grants.files.write)
        self._free = [_free_space(folder) for folder in self._folders]
        self._began = time.time_ns() - 20_000_000  # file times lag the clock by a tick
        self._own_cpu: dict[int, float] = {}
        self._next_walk = 0.0
        self.cpu = 0.0
        self.peak_memory = 0

    def passed_limit(self) -> str | None:
        members = self._group.members() if self._limits.processes else [self._group.pid]
        if len(members) - 1 > self._limits.processes:
            return "processes"
        if self._cpu(members) > self._limits.cpu:
            return "cpu"
        if self._has_too_much_memory(members):
            return "memory"
        return "disk" if self.has_written_too_much(members) else None

    def _cpu(self, members: list[int]) -> float:
        with_collected = 0.0
        for pid in members:
            times = [int(ticks) * _TICK for ticks in process_state(pid)[11:15]]
            with_collected += sum(times)
            self._own_cpu[pid] = max(sum(times[:2]), self._own_cpu.get(pid, 0))
        # The second sum holds the children that ended with nobody waiting for them.
        self.cpu = max(self.cpu, with_collected, sum(self._own_cpu.values()))
        return self.cpu

    def _has_too_much_memory(self, members: list[int]) -> bool:
        allowed = self._limits.memory + self._inherited - self._group.shared_memory
        used = sum(_memory(pid, exact=False) for pid in members)
        # Forks share pages. The exact share is slow to read, and is read twice because a child
        # between vfork and exec shows all of its parent's memory as its own.
        for _ in range(2 if len(members) > 1 else 0):
            if used > allowed:
                used = sum(_memory(pid, exact=True) for pid in members)
        self.peak_memory = max(self.peak_memory, used + self._group.shared_memory)
        return used > allowed

    def has_written_too_much(self, members: list[int]) -> bool:
        """Free space is cheap to read. Only once it has shrunk are files searched for the cause."""
        limit = self._limits.disk
        shrunk = {}
        for folder, (device, before) in zip(self._folders, self._free, strict=True):
            shrunk[device] = max(
                then - now for then, now in zip(before, _free_space(folder)[1], strict=True)
            )
        if sum(max(0, amount) for amount in shrunk.values()) <= limit:
            return False
        counters = [read_fields(f"/proc/{pid}/io") for pid in members]
        if (
            sum(c.get("write_bytes", 0) - c.get("cancelled_write_bytes", 0) for c in counters)
            > limit
        ):
            return True
        started = time.monotonic()
        if started < self._next_walk:
            return False
        try:
            return self._changed_files_pass(limit, members)
        except OSError:  # a folder that was locked or nested out of our sight
            return True
        finally:
            self._next_walk = 2 * time.monotonic() - started

    def _changed_files_pass(self, limit: int, members: list[int]) -> bool:
        counted, total = set(), 0
        for found in self._files(members):
            if found.st_ctime_ns >= self._began and (found.st_dev, found.st_ino) not in counted:
                counted.add((found.st_dev, found.st_ino))
                total += max(found.st_blocks * 512, _BLOCK)
                if total > limit:
                    return True
        return False

    def _files(self, members: list[int]) -> Iterator[os.stat_result]:
        for pid in members:
            with suppress(OSError):
                for number in os.listdir(f"/proc/{pid}/fd"):
                    if (found := os.stat(f"/proc/{pid}/fd/{number}")).st_nlink == 0:
                        yield found
        waiting = list(self._folders)
        while waiting:
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(waiting.pop()) as scan:
                for entry in scan:
                    with suppress(FileNotFoundError):
                        yield entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)


def process_state(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat after the name, or none if the process is gone."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()
    return []


def _memory(pid: int, *, exact: bool) -> int:
    folder = f"/proc/{pid}"
    status = read_fields(f"{folder}/status")
    if "RssAnon" not in status:  # the first thread has ended, and the others may live on
        with suppress(OSError):
            folder += f"/task/{os.listdir(f'{folder}/task')[-1]}"
            status = read_fields(f"{folder}/status")
    shares = read_fields(f"{folder}/smaps_rollup") if exact else {}
    resident = shares.get("Pss_Anon", status.get("RssAnon", 0))
    return resident + shares.get("SwapPss", status.get("VmSwap", 0)) + status.get("VmPTE", 0)


def _free_space(folder: str) -> tuple[int, tuple[int, int]]:
    try:
        found = os.statvfs(folder)
    except OSError:
        return 0, (0, 0)
    return found.f_fsid, (found.f_bfree * found.f_frsize, found.f_ffree * _BLOCK)
