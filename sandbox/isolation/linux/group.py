"""What the host knows of one process group: a worker with its descendants, or a template."""

import os
from contextlib import suppress

from sandbox.isolation.linux.lifeline import Lifeline
from sandbox.models import JsonObject

MOST_THREADS = 256
_MOST_RECORDED = 100


class Group:
    def __init__(self, pid: int, scratch: str) -> None:
        self.pid = pid
        self.scratch = scratch
        self.lifeline = Lifeline(pid)
        self.limit: str | None = None  # the one that it was killed for
        self.shared_memory = 0
        self.most_children = 0  # upper bounds, so that /proc is read only near a limit
        self.most_threads = 0
        self.names: dict[str, set[str]] = {}  # for each address, the names that resolved to it
        self.connections: list[JsonObject] = []
        self.helpers = 0  # the host's threads that are resolving or connecting for it

    def stop_at(self, limit: str) -> None:
        self.limit = self.limit or limit
        self.lifeline.kill()

    def members(self) -> list[int]:
        return [int(name) for name in os.listdir("/proc") if group_of(name) == self.pid]

    def record(self, host: str, port: int | None, address: str | None, refusal: str | None) -> None:
        """A flood of new destinations is cut short, but never hides an allowed connection."""
        entry = {"host": host, "port": port, "address": address, "allowed": not refusal}
        entry["reason"] = refusal
        room = _MOST_RECORDED * (1 if refusal else 10)
        if len(self.connections) < room and entry not in self.connections:
            self.connections.append(entry)


def group_of(pid: int | str) -> int | None:
    with suppress(ValueError, OSError, OverflowError):
        return os.getpgid(int(pid))
    return None


def read_fields(path: str) -> dict[str, int]:
    """The numbers in a /proc file of "Name: value" lines, with sizes in bytes."""
    fields = {}
    with suppress(OSError), open(path, "rb") as file:
        for line in file.read().split(b"\n"):
            name, *rest = line.decode("latin-1").split() or [""]
            if rest and rest[0].isascii() and rest[0].isdigit():
                fields[name[:-1]] = int(rest[0]) * (1024 if rest[1:] == ["kB"] else 1)
    return fields
