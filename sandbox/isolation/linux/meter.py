"""Samples what a call's whole tree uses. The kernel's own limits see one process or one file."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import suppress

from sandbox.grants import Grants
from sandbox.isolation.job import SAMPLE_SECONDS, WATCH_SECONDS
from sandbox.isolation.linux import procfs
from sandbox.isolation.linux.group import Group
from sandbox.isolation.linux.procfs import process_state, read_fields

_TICK = 1 / os.sysconf("SC_CLK_TCK")
_BLOCK = 4096  # the least that a file is charged, so that empty ones count too
_PIPE_BUFFER = 16 * os.sysconf("SC_PAGESIZE")
# A tool cannot enlarge a Unix socket's buffer, but its last write may pass the end.
_SOCKET_BUFFER = (procfs.setting("net/core/wmem_default") or 212_992) * 5 // 4
_CORES = os.cpu_count() or 1
_FASTEST_FILL = 10e9 * _CORES  # bytes a second, of memory or of the disk's cache


class Meter:
    """`inherited` is the template's memory, which is not the call's doing."""

    def __init__(self, group: Group, grants: Grants, inherited: int) -> None:
        self._group = group
        self._limits = grants.limits
        self._inherited = inherited
        self._folders = (group.scratch, *grants.files.write)
        self._granted = grants.files
        self._free = [_free_space(folder) for folder in self._folders]
        self._began = time.time_ns() - 20_000_000  # file times lag the clock by a tick
        self._own_cpu: dict[int, float] = {}
        self._next_walk = 0.0
        self._next_buffer_count = time.monotonic() + WATCH_SECONDS
        self._memory_left = self._disk_left = 0
        self._buffers = 0
        self.cpu = 0.0
        self.most_cpu = grants.limits.cpu  # a session gets more with each call
        self.peak_memory = 0

    def passed_limit(self) -> str | None:
        members = self._group.members() if self._limits.processes else [self._group.pid]
        if len(members) - 1 > self._limits.processes:
            return "processes"
        if self._cpu(members) > self.most_cpu:
            return "cpu"
        if self._has_too_much_memory(members):
            return "memory"
        return "disk" if self.has_written_too_much(members) else None

    def pause(self) -> float:
        """Seconds until the next sample: longer while no limit could be reached that soon."""
        filled = min(self._memory_left, self._disk_left) / _FASTEST_FILL
        spent = (self.most_cpu - self.cpu) / _CORES
        return max(SAMPLE_SECONDS, min(filled, spent, WATCH_SECONDS))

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
        if (now := time.monotonic()) >= self._next_buffer_count:  # counting them is slow
            self._next_buffer_count = now + WATCH_SECONDS
            self._buffers = _buffers(self._group, members, small=self._limits.memory // 50)
        allowed = self._limits.memory + self._inherited - self._group.shared_memory - self._buffers
        used = sum(_memory(pid, exact=False) for pid in members)
        # Forks share pages. The exact share is slow to read, and is read twice because a child
        # between vfork and exec shows all of its parent's memory as its own.
        for _ in range(2 if len(members) > 1 else 0):
            if used > allowed:
                used = sum(_memory(pid, exact=True) for pid in members)
        self.peak_memory = max(self.peak_memory, used + self._group.shared_memory)
        self._memory_left = allowed - used
        return used > allowed

    def has_written_too_much(self, members: list[int]) -> bool:
        """Free space is cheap to read. Only once it has shrunk are files searched for the cause."""
        limit = self._limits.disk
        shrunk = {}
        for folder, (device, before) in zip(self._folders, self._free, strict=True):
            shrunk[device] = max(
                then - now for then, now in zip(before, _free_space(folder)[1], strict=True)
            )
        self._disk_left = limit - sum(max(0, amount) for amount in shrunk.values())
        if self._disk_left >= 0:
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
        for found, size_before in self._files(members):
            if found.st_ctime_ns >= self._began and (found.st_dev, found.st_ino) not in counted:
                counted.add((found.st_dev, found.st_ino))
                total += max(found.st_blocks * 512 - size_before, _BLOCK)
                if total > limit:
                    return True
        return False

    def _files(self, members: list[int]) -> Iterator[tuple[os.stat_result, int]]:
        """Others write in a guarded grant too, but there the supervisor knows the call's files."""
        for pid in members:
            held = procfs.open_files(procfs.living_folder(pid)).values()
            yield from ((found, 0) for found in held if found.st_nlink == 0)
        written = self._group.written
        for folder in self._folders:
            if folder not in self._granted.guarded:
                yield from ((found, 0) for found in _walk(folder))
            elif written:
                for found in _walk(folder):
                    if (size_before := written.get((found.st_dev, found.st_ino))) is not None:
                        yield found, size_before


def _walk(top: str) -> Iterator[os.stat_result]:
    waiting = [top]
    while waiting:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(waiting.pop()) as scan:
            for entry in scan:
                with suppress(FileNotFoundError):
                    yield entry.stat(follow_symlinks=False)
                if entry.is_dir(follow_symlinks=False):
                    waiting.append(entry.path)


def _memory(pid: int, *, exact: bool) -> int:
    folder = procfs.living_folder(pid)
    status = read_fields(f"{folder}/status")
    shares = read_fields(f"{folder}/smaps_rollup") if exact else {}
    resident = shares.get("Pss_Anon", status.get("RssAnon", 0))
    return resident + shares.get("SwapPss", status.get("VmSwap", 0)) + status.get("VmPTE", 0)


def _buffers(group: Group, members: list[int], small: int) -> int:
    """The kernel's memory in pipes and sockets, and in connections that wait at its listeners."""
    sizes, tcp = {}, set()
    for folder in map(procfs.living_folder, members):
        for number, found in procfs.open_files(folder).items():
            if stat.S_ISFIFO(found.st_mode):
                sizes[found.st_ino] = _PIPE_BUFFER
            elif stat.S_ISSOCK(found.st_mode):
                # Only a Unix socket says how many descriptors are on their way through it.
                if (passing := read_fields(f"{folder}/fdinfo/{number}").get("scm_fds")) is None:
                    tcp.add(found.st_ino)
                else:
                    sizes[found.st_ino] = _SOCKET_BUFFER * (1 + passing)
    listeners = group.listeners.copy()
    ports = {listener.port for listener in listeners.values() if listener.port}
    names = {b"socket-%d" % inode for inode, listener in listeners.items() if not listener.port}
    waiting = procfs.unaccepted_unix_sockets(names) if names else 0
    queued = _tcp_bytes(tcp, ports, small) if tcp or ports else 0
    return sum(sizes.values()) + waiting * _SOCKET_BUFFER + queued


def _tcp_bytes(inodes: set[int], ports: set[int], small: int) -> int:
    """Listing sockets is slow, so while the whole machine's amount is `small`, that is charged."""
    if (total := procfs.all_tcp_bytes()) is not None and total <= small:
        return total
    held = sum(each.queued for inode, each in procfs.tcp_sockets().items() if inode in inodes)
    return held + (procfs.unheld_tcp_bytes(ports) if ports else 0)


def _free_space(folder: str) -> tuple[int, tuple[int, int]]:
    try:
        found = os.statvfs(folder)
    except OSError:
        return 0, (0, 0)
    return found.f_fsid, (found.f_bfree * found.f_frsize, found.f_ffree * _BLOCK)
