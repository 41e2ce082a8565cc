"""Imports the modules that a policy lists, and collects the user's tools."""

import hashlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from operator import attrgetter
from pathlib import Path
from pkgutil import iter_modules
from types import FunctionType, ModuleType
from typing import Any

from sandbox.errors import SandboxError, ToolError
from sandbox.isolation.runtime import is_library
from sandbox.policy import Policy
from sandbox.text import did_you_mean
from sandbox.tools.builtin.catalog import BUILTINS
from sandbox.tools.frameworks import as_tool, is_tool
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

    def __init__(self, policy: Policy, given: Iterable[object], *, dry: bool) -> None:
        self._policy = policy
        self._wanted = {entry.use for entry in policy.tools.values() if not entry.server}
        self._seen: list[str] = []
        self.namespaces: dict[str, Namespace] = {}  # of each tool
        by_folder: dict[str, Namespace] = {}
        for index, path in enumerate(policy.imports):
            folder, name = _locate(path)
            namespace = by_folder[folder] = by_folder.get(folder) or Namespace(folder)
            try:
                with namespace.active():
                    module = importlib.import_module(name) if name else _import_file(path)
            except Exception as error:
                why = error if isinstance(error, SandboxError) else repr(error)
                problem = f"Importing {name or path} failed: {why}"
                raise policy.error(("import", index), problem) from error
            for name, made in self._tools_of(module, is_file=path.suffix == ".py").items():
                if _origin(self.setdefault(name, made)) != _origin(made):
                    raise policy.error(("import", index), f"Two files define {name!r}. Rename one.")
                self.namespaces[name] = namespace
        passed = _by_name(given)
        for name in self._wanted - {*self, *passed, *BUILTINS} if dry else ():
            from sandbox.registry.declared import stand_in

            passed |= _by_name(filter(None, [stand_in(name, policy.path.parent)]))
        self.update(passed)
        self.namespaces |= dict.fromkeys(passed, Namespace())

    def hint(self, name: str, others: Iterable[str]) -> str:
        return did_you_mean(name, [*self, *self._seen, *others]) or (
            " List its module under `import:`, or pass it to Executor(tools=...)."
        )

    def _tools_of(self, module: ModuleType, *, is_file: bool) -> dict[str, AnyTool]:
        """Its tools, and those of its functions, methods and callables that the policy names."""
        plain: dict[str, AnyTool] = {}
        tools: dict[str, AnyTool] = {}
        for name, value in _members(module, self._wanted):
            if is_tool(value):
                self._seen.append(value.name)
                if value.name in self._wanted:
                    tools |= {made.name: made for made in filter(None, [as_tool(value)])}
            # Other objects are left alone: a proxy, such as Flask's request, fails when touched.
            elif type(value) is FunctionType or (
                name in self._wanted and _is_callable_object(value)
            ):
                home = getattr(getattr(value, "func", value), "__module__", None) or ""
                # A helper that a file merely imports does not replace a built-in tool.
                is_helper = is_file and name in BUILTINS and home != module.__name__
                if _is_offered(module, name, home) and not is_helper:
                    self._seen.append(name)
                    plain |= {name: Tool(value, name=name)} if name in self._wanted else {}
        return plain | tools


def _members(module: ModuleType, wanted: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """What its objects and lists hold, and then its globals, which win."""
    scope = dict(vars(module))
    for value in scope.values():
        kind = type(value)
        if kind in (list, tuple):
            yield from ((getattr(each, "__name__", ""), each) for each in value if callable(each))
            yield from (("", each) for each in value if is_tool(each))
        else:
            methods = (n for base in kind.__mro__ for n, v in vars(base).items() if type(v) is Tool)
            yield from ((name, getattr(value, name)) for name in methods)
    yield from scope.items()
    for name in wanted:  # such as `use: crm.find_customer`
        first, _, rest = name.partition(".")
        if rest and first in scope:
            with suppress(AttributeError):
                yield name, attrgetter(rest)(scope[first])


def _is_callable_object(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_offered(module: ModuleType, name: str, home: str) -> bool:
    """A library's function, such as `os.system`, is not a tool for having been imported."""
    file = getattr(sys.modules.get(home), "__file__", None)
    return (
        home.partition(".")[0] == module.__name__.partition(".")[0]
        or name in getattr(module, "__all__", ())
        or bool(file and not is_library(os.path.realpath(file)))
    )


def _origin(tool: AnyTool) -> object:
    return tool.function if tool.source is None else id(tool.source)


def _by_name(tools: Iterable[object]) -> dict[str, AnyTool]:
    found: dict[str, AnyTool] = {}
    for given in tools:
        if not (made := as_tool(given) or (Tool(given) if callable(given) else None)):
            raise ToolError(f"{str(given)[:80]} is not a tool. See Tool.from_openai.")
        if _origin(found.setdefault(made.name, made)) != _origin(made):
            raise ToolError(f"Two tools are named {made.name!r}. Give one another name=.")
    return found


def _locate(path: Path) -> tuple[str, str | None]:
    """The folder that an entry of `import:` is imported from, and its name as a module.

    A file has no such name unless it counts on being part of a package.
    """
    if path.suffix != ".py" and not path.is_dir():
        in_src = (path.parent / "src" / path.name.partition(".")[0]).is_dir()
        return os.path.realpath(path.parent / "src" if in_src else path.parent), path.name
    real = top = path.resolve()
    while (top.parent / "__init__.py").is_file() and top.parent.name.isidentifier():
        top = top.parent
    if not real.is_dir():
        uses_package = rf"^\s*(from\s+\.|(from|import)\s+{top.stem}\b)".encode()
        if (
            top == real
            or not real.is_file()
            or not re.search(uses_package, real.read_bytes(), re.MULTILINE)
        ):
            return str(real.parent), None
    name = ".".join(real.relative_to(top.parent).with_suffix("").parts)
    return str(top.parent), name.removesuffix(".__init__")


def _top_level(folder: str) -> set[str]:
    """With the folders that hold Python files and no __init__.py, which are packages too."""
    bare = {path.parent.name for path in Path(folder).glob("*/*.py")}
    return {name for name in bare | {m.name for m in iter_modules([folder])} if name.isidentifier()}


def _import_file(path: Path) -> ModuleType:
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
