"""What the host knows of one process group: a worker with its descendants, or a template."""

import os
from collections.abc import Callable

from sandbox.isolation.linux.procfs import group_of
from sandbox.models import JsonObject

MOST_THREADS = 256
_MOST_RECORDED = 100


class Group:
    def __init__(self, pid: int, scratch: str, kill: Callable[[], None]) -> None:
        self.pid = pid
        self.scratch = scratch
        self.kill = kill
        self.limit: str | None = None  # the one that it was killed for
        self.shared_memory = 0
        self.most_children = 0  # these two are upper bounds, so /proc is read only near a limit
        self.most_threads = 0
        self.names: dict[str, set[str]] = {}  # for each address, the names that resolved to it
        self.connections: list[JsonObject] = []
        self.notes: list[str] = []  # for the model, about the call that is under way
        self.run_id: str | None = None  # set before its call is sent
        self.dialed: set[int] = set()  # the inodes of the sockets that it was handed
        # The files that it changed in guarded grants, by device and inode, with their first sizes.
        self.written: dict[tuple[int, int], int] = {}
        self.helpers = 0  # the host's threads that are resolving or connecting for it

    def stop_at(self, limit: str) -> None:
        self.limit = self.limit or limit
        self.kill()

    def members(self) -> list[int]:
        return [int(name) for name in os.listdir("/proc") if group_of(name) == self.pid]

    def record(self, host: str, port: int | None, address: str | None, refusal: str | None) -> None:
        """A flood of new destinations is cut short, but never hides an allowed connection."""
        entry = {"host": host, "port": port, "address": address, "allowed": not refusal}
        entry["reason"] = refusal
        room = _MOST_RECORDED * (1 if refusal else 10)
        if len(self.connections) < room and entry not in self.connections:
            self.connections.append(entry)
