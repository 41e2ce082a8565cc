"""Brings a tool's code into a process that started empty."""

import os
import pickle  # nosec B403  # pickles only ever travel from the host to here
import sys
import time
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

from sandbox.isolation.child.messages import MOST_PRINTED
from sandbox.output import Capture

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

printed = Capture(MOST_PRINTED)  # stands in for standard output and error, and goes to the log


class _AsTheHostRead(SourceFileLoader):
    """Gives the source that the host imported, whatever has happened to the file since."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> Any:
        return self.source_to_code(self._source, self.path)


class _ProjectFinder:
    """Finds the project's modules from a list, since their folders cannot be listed."""

    def __init__(self, modules: dict[str, str], sources: dict[str, bytes]) -> None:
        self.modules = modules
        self.sources = sources

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        location = self.modules.get(name)
        if location is None:
            return None
        if os.path.isdir(location):
            return ModuleSpec(name, None, is_package=True)
        from importlib.util import spec_from_file_location

        source = self.sources.get(location)
        loader = None if source is None else _AsTheHostRead(name, location, source)
        return spec_from_file_location(name, location, loader=loader)


class AfterImport:
    """Patches a library if the tool imports it."""

    def __init__(self, patches: Mapping[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any = None, target: object = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name in self._patches else None
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._patches[name](module))
        return spec


def read_message(stream: Any) -> Any:
    return pickle.load(stream)  # nosec B301  # from the host


def silence_descriptors() -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)
    os.close(null)
    sys.stdout = sys.stderr = printed.as_stream()


def move_in(scratch: str, homes: list[str], workdir: str | None) -> None:
    for name in homes:
        os.environ[name] = scratch
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]
    os.chdir(workdir or scratch)


def _fork_by_default(multiprocessing: Any) -> None:
    """The other start methods begin with a new interpreter, which would not find a tool's code."""
    # Not `set_start_method`, since the tool could then no longer call that itself.
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")


def load(setup: dict[str, Any]) -> Any:
    os.environ.update(setup["environment"])
    if sys.platform != "win32":
        time.tzset()  # the C library read the zone when the environment was still empty
    move_in(setup["scratch"], setup["homes"], setup["workdir"])
    if certificate := os.environ.pop("SANDBOX_PROXY_CERTIFICATE", None):
        from sandbox.isolation.child import trust

        trust.install(certificate)
    sys.path[:] = setup["path"]
    sys.meta_path.insert(0, _ProjectFinder(setup["modules"], setup["sources"]))
    if setup["has_children"] and sys.platform == "linux":
        sys.meta_path.insert(0, AfterImport({"multiprocessing": _fork_by_default}))
    entry = pickle.loads(setup["entry"])  # nosec B301  # from the host
    entry.prepare()
    printed.take()
    return entry
