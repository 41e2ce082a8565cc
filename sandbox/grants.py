"""What a tool may touch and spend. The policy states it, and isolation enforces it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch


@dataclass(frozen=True, slots=True)
class Limits:
    timeout: float = 30.0  # seconds
    cpu: float = 30.0  # seconds
    memory: int = 512_000_000  # bytes, as are output and disk
    processes: int = 0  # children alive at once
    output: int = 100_000
    disk: int = 256_000_000


@dataclass(frozen=True, slots=True)
class Files:
    """Absolute paths with links resolved. The last part of a hidden one may be a pattern."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    hide: tuple[str, ...] = ()
    forbid: tuple[str, ...] = ()  # names that a call may not make in `write`

    @property
    def guarded(self) -> tuple[str, ...]:
        """The write grants in which `forbid` holds, and git's hooks and settings are protected."""
        return self.write

    def hides(self, path: str) -> bool:
        return any(covers(pattern, path) for pattern in self.hide)

    def can_read(self, path: str) -> bool:
        return not self.hides(path) and any(inside(path, p) for p in self.read + self.write)

    def can_write(self, path: str) -> bool:
        return not self.hides(path) and any(inside(path, p) for p in self.write)


@dataclass(frozen=True, slots=True)
class Destination:
    host: str  # a lower-case ASCII name, "*.name", or an IP address without brackets
    ports: tuple[int, ...] = (80, 443)
    private: bool = False  # the name may resolve to a private, loopback or link-local address

    def names(self, host: str) -> bool:
        return host.endswith(self.host[1:]) if self.host.startswith("*.") else host == self.host

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.ports == (80, 443) else f"{host}:{','.join(map(str, self.ports))}"


@dataclass(frozen=True, slots=True)
class Grants:
    workdir: str
    files: Files = Files()
    network: tuple[Destination, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    limits: Limits = Limits()


def inside(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies below it. Both are already resolved."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def covers(pattern: str, path: str) -> bool:
    """Whether `path` is, or lies below, something that the hidden `pattern` names."""
    folder, name = os.path.split(pattern)
    if path == folder or not inside(path, folder):
        return False
    entry = path[len(folder) :].lstrip(os.sep).split(os.sep)[0]
    # Folded, because macOS and Windows open ".ENV" as ".env".
    return entry.casefold() == name.casefold() or fnmatch(entry.casefold(), name.casefold())
