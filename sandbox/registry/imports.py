"""Imports the files that a policy lists, and collects the user's tools."""

import hashlib
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import Any

from sandbox.errors import SandboxError, ToolError
from sandbox.isolation.runtime import is_library
from sandbox.policy import Policy
from sandbox.text import did_you_mean
from sandbox.tools.tool import Tool

AnyTool = Tool[..., Any]

_SWAPPING = threading.RLock()


class Namespace:
    """A folder's modules. Two policies may each have a helpers.py, and Python knows only one.

    Where a name is already taken by another folder, the host goes on seeing the other module, and
    this folder's stands in only while the namespace is `active`.
    """

    def __init__(self, folder: str | None = None) -> None:
        self._folder = folder or ""
        self._modules: dict[str, ModuleType] = {}
        if folder and folder not in sys.path:
            sys.path.append(folder)
        self.clashes = frozenset(filter(self._is_taken, _top_level(folder) if folder else ()))

    @contextmanager
    def active(self) -> Iterator[None]:
        with _SWAPPING:
            if not self.clashes:
                yield
                return
            others = self._swap(self._modules)
            sys.path.insert(0, self._folder)
            try:
                yield
            finally:
                sys.path.remove(self._folder)
                self._modules = self._swap(others)

    def _swap(self, modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self.clashes]
        taken = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(modules)
        return taken

    def _is_taken(self, name: str) -> bool:
        """By another project. A library's module wins, as it does for the folder's own code."""
        if name in sys.stdlib_module_names or name in ("__main__", "sandbox"):
            return False
        spec = getattr(sys.modules.get(name), "__spec__", None) or PathFinder.find_spec(name)
        places = (spec.submodule_search_locations or [spec.origin]) if spec else []
        folders = {os.path.realpath(os.path.dirname(place)) for place in places if place}
        return any(folder != self._folder and not is_library(folder) for folder in folders)


class OwnTools(dict[str, AnyTool]):
    """The user's tools by name: those that the policy imports, and those `given`, which win."""

    def __init__(self, policy: Policy, given: Iterable[AnyTool | Callable[..., Any]]) -> None:
        self._policy = policy
        self._function_names: list[str] = []
        self.namespaces: dict[str, Namespace] = {}  # of each tool
        by_folder: dict[str, Namespace] = {}
        for index, path in enumerate(policy.imports):
            folder = os.path.dirname(os.path.realpath(path))
            namespace = by_folder[folder] = by_folder.get(folder) or Namespace(folder)
            for name, made in self._tools_of(index, path, namespace).items():
                if self.setdefault(name, made).function is not made.function:
                    raise policy.error(("import", index), f"Two files define {name!r}. Rename one.")
                self.namespaces[name] = namespace
        passed = _by_name(given)
        self.update(passed)
        self.namespaces |= dict.fromkeys(passed, Namespace())

    def hint(self, name: str, others: Iterable[str]) -> str:
        return did_you_mean(name, [*self, *self._function_names, *others]) or (
            " List its file under `import:`, or pass it to Executor(tools=...)."
        )

    def _tools_of(self, index: int, path: Path, namespace: Namespace) -> dict[str, AnyTool]:
        """The file's `Tool`s, also those in a list, and its functions that the policy names."""
        try:
            with namespace.active():
                module = _import(path)
        except Exception as error:
            why = error if isinstance(error, SandboxError) else repr(error)
            raise self._policy.error(
                ("import", index), f"Importing {path} failed: {why}"
            ) from error
        wanted = {entry.use for entry in self._policy.tools.values()}
        plain, tools = {}, {}
        for name, value in list(vars(module).items()):
            if inspect.isfunction(value) and value.__module__ == module.__name__:
                self._function_names.append(name)
                if name in wanted:
                    plain[name] = Tool(value, name=name)
            members = value if isinstance(value, list | tuple) else [value]
            tools |= {member.name: member for member in members if isinstance(member, Tool)}
        return plain | tools


def _by_name(tools: Iterable[AnyTool | Callable[..., Any]]) -> dict[str, AnyTool]:
    found: dict[str, AnyTool] = {}
    for given in tools:
        if not callable(given):
            raise ToolError(f"{str(given)[:80]} is not a tool. See Tool.from_openai.")
        made = given if isinstance(given, Tool) else Tool(given)
        if found.setdefault(made.name, made).function is not made.function:
            raise ToolError(f"Two tools are named {made.name!r}. Give one another name=.")
    return found


def _top_level(folder: str) -> set[str]:
    """With the folders that hold Python files and no __init__.py, which are packages too."""
    bare = {path.parent.name for path in Path(folder).glob("*/*.py")}
    return {name for name in bare | {m.name for m in iter_modules([folder])} if name.isidentifier()}


def _import(path: Path) -> ModuleType:
    location = os.path.realpath(path)
    already = sys.modules.get(path.stem)
    if already and os.path.realpath(getattr(already, "__file__", None) or "") == location:
        return already
    # Under a name of its own, since two policies may each have a tools.py.
    name = f"policy_import_{hashlib.sha256(os.fsencode(location)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, location)
    if not spec or not spec.loader or not os.path.isfile(location):
        raise SandboxError("there is no such Python file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
