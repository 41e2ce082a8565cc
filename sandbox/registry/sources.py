"""The user's own Python: importing a policy's tools, and finding the modules that they use."""

import hashlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from sandbox.errors import SandboxError
from sandbox.grants import inside
from sandbox.isolation import runtime
from sandbox.isolation.job import PACKAGE
from sandbox.policy import Policy
from sandbox.tools.tool import Tool

MOST_ENTRIES = 20_000  # looked at in a search; modules that are already imported need none


def imported_tools(policy: Policy) -> tuple[dict[str, Tool[..., Any]], list[str]]:
    """Each file's `Tool`s, also those in a list, and its plain functions that the policy names.

    With them come the names of all its plain functions, for a hint at a misspelled one.
    """
    wanted = {entry.use for entry in policy.tools.values()}
    found: dict[str, Tool[..., Any]] = {}
    names: list[str] = []
    for index, path in enumerate(policy.imports):
        try:
            module = _import(path)
        except Exception as error:
            problem = error if isinstance(error, SandboxError) else repr(error)
            raise policy.error(("import", index), f"Importing {path} failed: {problem}") from error
        functions = {
            name: value
            for name, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        }
        names += functions
        own = {name: Tool(value, name=name) for name, value in functions.items() if name in wanted}
        for value in list(vars(module).values()):
            members = value if isinstance(value, list | tuple) else [value]
            own |= {member.name: member for member in members if isinstance(member, Tool)}
        for name, made in own.items():
            if found.setdefault(name, made).function is not made.function:
                raise policy.error(("import", index), f"Two files define {name!r}. Rename one.")
    return found, names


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


def project_modules(writable: Sequence[str]) -> dict[str, str]:
    """What a tool may import. The main script is left out: that is where keys are written."""
    modules: dict[str, str] = {}
    for root in reversed(search_path()[1]):
        modules |= _search(root, writable)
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


def as_imported(modules: dict[str, str]) -> dict[str, bytes]:
    """The text of those that the host has imported, by file."""
    files = {modules[name] for name in loaded_modules() if modules.get(name, "").endswith(".py")}
    return {file: Path(file).read_bytes() for file in files}


def _is_projects(top: str, modules: dict[str, str]) -> bool:
    """Whether the host, asked to import this name, would take the project's and no library's."""
    if top in sys.stdlib_module_names or top == "sandbox":
        return False
    origin = getattr(PathFinder.find_spec(top), "origin", None)
    return origin is None or os.path.realpath(origin) == os.path.realpath(modules.get(top, ""))


def _search(root: str, writable: Sequence[str]) -> Iterator[tuple[str, str]]:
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


def _import(path: Path) -> Any:
    location = os.path.realpath(path)
    folder = os.path.dirname(location)
    if folder not in sys.path:
        sys.path.append(folder)
    already = sys.modules.get(path.stem)
    if os.path.realpath(getattr(already, "__file__", None) or "") == location:
        return already
    # Under a name of its own, since two policies may each have a tools.py.
    name = f"policy_import_{hashlib.sha256(os.fsencode(location)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, location)
    if not spec or not spec.loader or not os.path.isfile(location):
        raise SandboxError("there is no such Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
