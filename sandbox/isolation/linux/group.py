"""What the host knows of one process group: a worker with its descendants, or a template."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from sandbox.isolation.linux.procfs import group_of
from sandbox.models import JsonObject

MOST_THREADS = 256
_MOST_REFUSALS = 100
_MOST_RECORDED = 10_000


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
        self.is_recorded = False  # the call's record has been taken, so no request can join it
        self.secrets: Mapping[str, str] = {}  # the run's own credentials, for the proxy
        self.dialed: set[int] = set()  # the inodes of the sockets that it was handed
        # The files that it changed in guarded grants, by device and inode, with their first sizes.
        self.written: dict[tuple[int, int], int] = {}
        self.helpers = 0  # the host's threads that are working for it
        self.listeners: dict[int, Any] = {}  # what `listeners` knows of its sockets, by inode
        self.joined: dict[int, int] = {}  # for a process, the group that it believes it is in
        self.terminals: dict[str, int] = {}  # a handle for each one's path
        self.on_release: list[Callable[[Group], None]] = []

    def release(self) -> None:
        """Closes what the supervisor kept open for it."""
        while self.on_release:
            self.on_release.pop()(self)

    def stop_at(self, limit: str) -> None:
        self.limit = self.limit or limit
        self.kill()

    def members(self) -> list[int]:
        return [int(name) for name in os.listdir("/proc") if group_of(name) == self.pid]

    def record(self, host: str, port: int | None, address: str | None, refusal: str | None) -> None:
        """A flood of new destinations is cut short, but never hides an allowed connection."""
        entry = {"host": host, "port": port, "address": address, "allowed": not refusal}
        entry["reason"] = refusal
        room = _MOST_REFUSALS if refusal else 2 * _MOST_RECORDED  # more than the proxy can fill
        others = [each for each in self.connections if "method" not in each]
        if len(others) < room and entry not in others:
            self.connections.append(entry)

    def record_request(self, entry: JsonObject) -> bool:
        """False if it may be missing from the call's record. The proxy then does not send it."""
        if (count := len(self.connections)) >= _MOST_RECORDED:
            reason = f"was not asked, since a call may make at most {_MOST_RECORDED:,} requests"
            if all(each["reason"] != reason for each in self.connections[_MOST_RECORDED:]):
                self.connections.append(entry | {"allowed": False, "reason": reason})
        else:
            self.connections.append(entry)
        return count < _MOST_RECORDED and not self.is_recorded
