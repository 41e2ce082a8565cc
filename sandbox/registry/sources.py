"""Finds the project's own modules, which are neither libraries nor part of this package."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from importlib.machinery import PathFinder
from pathlib import Path

from sandbox.grants import inside
from sandbox.isolation import runtime
from sandbox.isolation.job import PACKAGE
from sandbox.registry.code_digest import CodeDigests
from sandbox.registry.source_code import SourceCode

MOST_ENTRIES = 20_000  # looked at in a search; modules that are already imported need none


class Project:
    """The modules as the host's import system finds them when it is first asked."""

    def __init__(self, writable: Sequence[str]) -> None:
        self.modules = _importable(writable)
        self.source = SourceCode(self.modules | loaded_modules())
        self.digests = CodeDigests(self.source)

    def packages(self, modules: Iterable[str]) -> set[str]:
        """The folders of the top-level packages that these modules may import."""
        reached = self.source.with_imports(modules, late=True) & self.modules.keys()
        files = ((name, Path(self.modules[name])) for name in reached)
        depths = ((file, name.count(".") - (file.name != "__init__.py")) for name, file in files)
        return {
            str(file.parents[depth]) for file, depth in depths if 0 <= depth < len(file.parents) - 1
        }

    @cached_property
    def homes(self) -> dict[int, tuple[str, str]]:
        """The module and name of each global object, by its id: the first module that had it."""
        loaded = [name for name in loaded_modules() if name in self.modules]
        return {
            id(value): (module, name)
            for module in reversed(loaded)
            for name, value in list(vars(sys.modules[module]).items())
            if type(value).__module__ != "builtins"
        }

    @cached_property
    def sources(self) -> dict[str, bytes]:
        """The text of those that the host has imported, by file."""
        files = {self.modules.get(name, "") for name in loaded_modules()}
        return {file: Path(file).read_bytes() for file in files if file.endswith(".py")}


def search_path() -> tuple[list[str], list[str]]:
    """`sys.path`, as the folders of libraries and those of the project."""
    folders = [os.path.realpath(entry) for entry in sys.path if os.path.isdir(entry or ".")]
    libraries = [folder for folder in folders if runtime.is_library(folder)]
    return libraries, [folder for folder in dict.fromkeys(folders) if folder not in libraries]


def loaded_modules() -> dict[str, str]:
    """The project's modules that the host has imported, with their files as they were found."""
    known = tuple(os.path.join(folder, "") for folder in (*search_path()[0], PACKAGE))
    files = {
        name: getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
    }
    return {
        name: os.path.abspath(file)
        for name, file in files.items()
        if isinstance(file, str) and not file.startswith(known) and os.path.isfile(file)
        if not os.path.realpath(file).startswith(known)
    }


def _importable(writable: Sequence[str]) -> dict[str, str]:
    """What a tool may import. The main script is left out: that is where keys are written."""
    modules: dict[str, str] = {}
    for root in reversed(search_path()[1]):
        modules |= search(root, writable)
    loaded = loaded_modules()
    script = os.path.realpath(loaded.get("__main__", os.devnull))
    is_ours = {top: _is_projects(top, modules) for top in {n.partition(".")[0] for n in modules}}
    modules = {name: path for name, path in modules.items() if is_ours[name.partition(".")[0]]}
    modules |= loaded
    resolved = {name: os.path.realpath(path) for name, path in modules.items()}
    kept = {
        name: path
        for name, path in resolved.items()
        if path != script and not any(inside(path, folder) for folder in writable)
    }
    # A folder without __init__.py is a package too.
    for name, path in list(kept.items()):
        while "." in name:
            name = name.rpartition(".")[0]
            kept.setdefault(name, os.path.dirname(path))
    return kept


def _is_projects(top: str, modules: dict[str, str]) -> bool:
    """Whether the host, asked to import this name, would take the project's and no library's."""
    if top in sys.stdlib_module_names or top == "sandbox":
        return False
    origin = getattr(PathFinder.find_spec(top), "origin", None)
    return origin is None or os.path.realpath(origin) == os.path.realpath(modules.get(top, ""))


def search(root: str, writable: Sequence[str] = ()) -> Iterator[tuple[str, str]]:
    """The modules below a folder, with their files."""
    waiting, seen = [(root, "", True)], 0
    for folder, prefix, in_package in waiting:
        try:
            entries = list(os.scandir(folder))
        except OSError:
            continue
        seen += len(entries)
        for entry in entries:
            stem, extension = os.path.splitext(entry.name)
            if extension == ".py" and stem.isidentifier():
                yield (prefix[:-1] if stem == "__init__" and prefix else prefix + stem), entry.path
            elif entry.name.isidentifier() and entry.is_dir(follow_symlinks=False):
                is_package = os.path.isfile(os.path.join(entry.path, "__init__.py"))
                is_open = seen < MOST_ENTRIES and entry.path not in writable
                if is_open and (is_package or in_package or prefix + entry.name in sys.modules):
                    waiting.append((entry.path, f"{prefix}{entry.name}.", is_package))
