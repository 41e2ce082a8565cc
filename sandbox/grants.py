"""What a tool may touch and spend. The policy states it, and isolation enforces it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch

PLACEHOLDER = "placeholder_for_"
# Some clients tell a kind of key by how it starts, as with sk_test_ and xoxb-.
_KIND_OF_KEY = re.compile(r"[a-z]{2,6}[-_](?:(?:test|live|proj|ant)[-_])?(?=.{20})")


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
    requests: tuple[tuple[str, str], ...] = ()  # methods and path patterns; empty allows all
    inspect: bool = True  # False: TLS runs from end to end, so the proxy sees only its name

    def names(self, host: str) -> bool:
        return host.endswith(self.host[1:]) if self.host.startswith("*.") else host == self.host

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        ports = "" if self.ports in ((), (80, 443)) else f":{','.join(map(str, self.ports))}"
        requests = ", ".join(map(" ".join, self.requests))
        return host + ports + (f" ({requests})" if requests else "")


@dataclass(frozen=True, slots=True)
class Credential:
    """A value that only the proxy holds, and sends only to these hosts."""

    name: str
    value: str | None = field(repr=False)  # None: each run brings its own
    hosts: tuple[Destination, ...]  # one with no ports means any port
    usable: bool  # by this tool; the value is taken out of the hosts' replies for every tool


@dataclass(frozen=True, slots=True)
class Grants:
    workdir: str
    files: Files = Files()
    network: tuple[Destination, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    limits: Limits = Limits()
    credentials: tuple[Credential, ...] = ()


def placeholder(name: str, value: str | None) -> str:
    """What a tool sees in place of a value that it may not hold."""
    kind = _KIND_OF_KEY.match(value or "")
    return f"{kind[0] if kind else ''}{PLACEHOLDER}{name}"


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
