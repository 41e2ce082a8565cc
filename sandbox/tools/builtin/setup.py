"""What a built-in tool is told about its policy."""

import os
from dataclasses import dataclass
from typing import Any

from sandbox.grants import Destination, Files, Limits


@dataclass(frozen=True)
class Setup:
    workdir: str
    files: Files
    network: tuple[Destination, ...]
    limits: Limits
    options: dict[str, Any]
    confined: bool

    def readable(self, path: str) -> str:
        """Resolve `path` within the grants. Unconfined, this check is all there is."""
        resolved = os.path.realpath(os.path.join(self.workdir, path))
        if not self.files.can_read(resolved):
            raise self._refusal(path, resolved, "read", self.files.read + self.files.write)
        return resolved

    def writable(self, path: str, *, follow: bool = True) -> str:
        folder, name = os.path.split(os.path.join(self.workdir, path))
        if follow or name in ("", ".", ".."):
            resolved = os.path.realpath(os.path.join(folder, name))
        else:
            resolved = os.path.join(os.path.realpath(folder), name)
        if not self.files.can_write(resolved):
            raise self._refusal(path, resolved, "change", self.files.write)
        return resolved

    def _refusal(self, path: str, resolved: str, verb: str, grants: tuple[str, ...]) -> OSError:
        if self.files.hides(resolved):
            return PermissionError(f"{path!r} is hidden from this tool.")
        # A path is given from the working folder, unless the full one is shorter.
        names = (min(os.path.relpath(grant, self.workdir), grant, key=len) for grant in grants)
        problem = (
            f"This tool may not {verb} {path!r}. It may {verb}: {', '.join(names) or 'nothing'}"
        )
        if self.files.copy:
            problem += ". You work in a private copy of the project, so give a relative path."
        return PermissionError(problem)
