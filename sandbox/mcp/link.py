"""What a local and a remote server have in common: a way to reach it, and a cap on what it says."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from sandbox.errors import SandboxError
from sandbox.grants import PLACEHOLDER, Grants
from sandbox.models import JsonObject

if TYPE_CHECKING:
    from mcp.client import Transport

MOST_BYTES = 16_000_000  # for one request, beside twice the output limit
MOST_VALUES = 500_000  # a parsed value takes some fifty times the room of "[],"
MOST_LINES = 20_000

AS_JSON: JsonObject = {"mode": "json", "by_alias": True, "exclude_none": True}

Streams = tuple[Any, Any]  # the SDK's messages, coming and going; it exports no name for these


class ServerFailure(SandboxError):
    """A server gave no answer. The message may hold its words."""


class LoginNeeded(ServerFailure):
    def __str__(self) -> str:
        return "its login has ended, or allows too little. Run `sandbox servers login`."


class Link(Protocol):
    def transport(self, on_list_changed: Callable[[], object]) -> Transport: ...

    def use_secrets(self, secrets: Mapping[str, str]) -> None:
        """Those that the run brought. Raises ServerFailure if the link lacks one."""

    def is_current(self) -> bool: ...

    def take_limit(self) -> str | None:
        """The limit that the server has passed, if any."""

    def take_connections(self) -> tuple[JsonObject, ...]: ...

    def last_errors(self) -> str: ...

    def scrub(self, text: str) -> str:
        """Without the secrets that only this link knows."""
        return text

    def close(self) -> None: ...


def is_per_run(name: str, grants: Grants) -> bool:
    """Whether a secret of a server at a URL has no value but the one that each run brings."""
    return PLACEHOLDER + name in grants.secrets[name]


class Quota:
    """What a server may send for one request. It is counted before anything is parsed."""

    def __init__(self, output: int) -> None:
        self.bytes = MOST_BYTES + 2 * output
        self._values = MOST_VALUES + output
        self._lines = MOST_LINES + output // 10

    def admits(self, data: bytes) -> bool:
        self.bytes -= len(data)
        self._values -= sum(map(data.count, (b",", b"[", b"{")))
        self._lines -= data.count(b"\n")
        return min(self.bytes, self._values, self._lines) >= 0
