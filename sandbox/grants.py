"""What a tool may touch and spend. The policy states it, and isolation enforces it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatch, translate
from functools import lru_cache

Patterns = tuple[tuple[str, str], ...]  # each is a folder, and a pattern relative to it

_GLOB_PARTS = re.compile(r"\*\*/|\[!?[^]/]+\]|.", re.S)
_WILDCARDS = {"**/": "(?:[^/]+/)*", "*": "[^/]*", "?": "[^/]"}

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
    hide_below: Patterns = ()  # what is hidden at any depth, such as ("/project", "**/.env")
    unhide: Patterns = ()  # exceptions to `hide_below`
    copy: str = ""  # the folder of the run's private copy, in which nothing is hidden or guarded

    @property
    def guarded(self) -> tuple[str, ...]:
        """The write grants in which `forbid` holds, and git's hooks and settings are protected."""
        return tuple(p for p in self.write if not self.in_copy(p)) if self.copy else self.write

    @property
    def screened(self) -> tuple[str, ...]:
        """The grants in which a hidden name can turn up in any folder."""
        folders = {folder for folder, _ in self.hide_below}
        return tuple(
            grant
            for grant in self.read + self.write
            if any(inside(grant, folder) or inside(folder, grant) for folder in folders)
            and not (self.in_copy(grant) or matches(self.unhide, grant))
        )

    def in_copy(self, path: str) -> bool:
        return bool(self.copy) and inside(path, self.copy)

    def hides(self, path: str) -> bool:
        is_named = self.hides_below(path) or any(covers(pattern, path) for pattern in self.hide)
        return is_named and not self.in_copy(path)

    def hides_below(self, path: str) -> bool:
        return matches(self.hide_below, path) and not matches(self.unhide, path)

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


def matches(patterns: Patterns, path: str) -> bool:
    """Whether `path` is, or lies below, something that one of the patterns names."""
    return bool(patterns and _compiled(patterns).match(path.replace(os.sep, "/")))


@lru_cache(maxsize=256)
def _compiled(patterns: Patterns) -> re.Pattern[str]:
    def translated(glob: str) -> str:
        return "".join(_WILDCARDS.get(part) or one(part) for part in _GLOB_PARTS.findall(glob))

    def one(part: str) -> str:
        """A plain character, or a choice such as [a-z]."""
        return f"(?!/){translate(part)[:-2]}" if part[1:] else re.escape(part)  # less its \Z

    # Patterns share their start, so that a path is searched once and not once for each.
    endings: dict[str, list[str]] = {}
    for folder, glob in patterns:
        name = glob.removeprefix("**/")
        start = re.escape(folder.replace(os.sep, "/").rstrip("/")) + "/"
        endings.setdefault(start + _WILDCARDS["**/"] * (name != glob), []).append(translated(name))
    either = "|".join(f"{start}(?:{'|'.join(names)})" for start, names in endings.items())
    return re.compile(rf"(?:{either})(?:/|\Z)", re.I)


def covers(pattern: str, path: str) -> bool:
    """Whether `path` is, or lies below, something that the hidden `pattern` names."""
    folder, name = os.path.split(pattern)
    if path == folder or not inside(path, folder):
        return False
    entry = path[len(folder) :].lstrip(os.sep).split(os.sep)[0]
    # Folded, because macOS and Windows open ".ENV" as ".env".
    return entry.casefold() == name.casefold() or fnmatch(entry.casefold(), name.casefold())
