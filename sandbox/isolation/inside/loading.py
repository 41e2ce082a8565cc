"""Brings a tool's code into a process that started empty."""

from __future__ import annotations

import io
import os
import pickle  # nosec B403  # pickles only ever travel from the host to here
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MOST_PRINTED = 10_000  # characters


class Printed(io.TextIOBase):
    """Stands in for standard output and error. The start of it goes to the log."""

    encoding = "utf-8"
    text = ""

    def write(self, text: str) -> int:
        self.text += text[: MOST_PRINTED - len(self.text)]
        return len(text)

    def fileno(self) -> int:
        return 1

    @property
    def buffer(self) -> Any:
        return sys.__stdout__ and sys.__stdout__.buffer


printed = Printed()


class _ProjectFinder:
    """Finds the project's modules from a list, since their folders cannot be listed."""

    def __init__(self, modules: dict[str, str]) -> None:
        self.modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        location = self.modules.get(name)
        if location is None:
            return None
        if os.path.isdir(location):
            return ModuleSpec(name, None, is_package=True)
        from importlib.util import spec_from_file_location

        loader = SourceFileLoader(name, location) if location.endswith(".py") else None
        return spec_from_file_location(name, location, loader=loader)


def read_message(stream: Any) -> Any:
    return pickle.load(stream)  # nosec B301  # from the host


def silence_descriptors() -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)
    os.close(null)
    sys.stdout = sys.stderr = printed


def move_in(scratch: str, workdir: str | None) -> None:
    for name in ("HOME", "TMPDIR"):
        os.environ[name] = scratch
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
    os.chdir(workdir or scratch)


def load(setup: dict[str, Any]) -> Any:
    os.environ.update(setup["environment"])
    move_in(setup["scratch"], setup["workdir"])
    sys.path[:] = setup["path"]
    sys.meta_path.insert(0, _ProjectFinder(setup["modules"]))
    entry = pickle.loads(setup["entry"])  # nosec B301  # from the host
    entry.prepare()
    printed.text = ""
    return entry
