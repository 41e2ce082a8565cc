"""RestrictedPython, tuned so that ordinary programs run. A first layer, never the wall."""

import ast
import builtins
import os
import re
import sys
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from RestrictedPython.Guards import safe_builtins
from RestrictedPython.transformer import INSPECT_ATTRIBUTES, RestrictingNodeTransformer

from sandbox.tools.builtin.setup import Setup

MODULES = """
    __future__ abc array base64 binascii bisect calendar cmath collections colorsys contextlib copy
    csv dataclasses datetime decimal difflib enum fractions functools graphlib hashlib heapq hmac
    html io ipaddress itertools json math numbers operator pprint random re secrets statistics
    string struct textwrap time tomllib typing unicodedata urllib.parse uuid zlib zoneinfo
""".split()
_BUILTINS = """
    aiter all anext any ascii bin bytearray bytes classmethod dict enumerate filter format frozenset
    hasattr int iter list map max memoryview min next NotImplemented object print property reversed
    set sorted staticmethod sum super tuple type zip
""".split()
_EXCEPTIONS = [name for name in dir(builtins) if re.search("Error|Exception|Warning|Stop", name)]
_HARMLESS = {"_"} | {
    f"__{name}__"
    for name in """
        name doc class init post_init repr str eq ne lt le gt ge hash len iter next contains
        getitem setitem delitem add sub mul enter exit
    """.split()
}
_REFLECTIVE = INSPECT_ATTRIBUTES | {"attrgetter", "methodcaller", "Formatter"}
_EVALUATES_TEXT = {"get_type_hints", "evaluate_forward_ref", "_eval_type"}
_OPENS_UNCHECKED = {"FileIO", "open_code"}
_CLOSED = _REFLECTIVE | _EVALUATES_TEXT | _OPENS_UNCHECKED
# A ForwardRef's methods. Ordinary programs use these names too, so `checked` goes by the value.
_EVALUATORS = {"evaluate", "_evaluate"}
_IMPORTED_BY_C_CODE = {"_strptime"}  # through the caller's own `__import__`


def _is_closed(name: str) -> bool:
    is_special = name.startswith("_") and name.endswith("_")
    return (is_special and name not in _HARMLESS) or name in _CLOSED


class _Policy(RestrictingNodeTransformer):
    def _keep(self, node: Any) -> Any:
        return self.node_contents_visit(node)

    # These reach nothing new, so they run as written: the stock policy refuses or rewrites them.
    visit_AnnAssign = visit_Assign = visit_Nonlocal = _keep
    visit_Call = visit_ClassDef = visit_For = visit_With = visit_comprehension = _keep
    visit_Match = visit_match_case = visit_MatchAs = visit_MatchMapping = visit_MatchOr = _keep
    visit_MatchSequence = visit_MatchSingleton = visit_MatchStar = _keep
    visit_Subscript = visit_NamedExpr = visit_MatMult = visit_Constant = visit_TryStar = _keep
    visit_Await = visit_AsyncFor = visit_AsyncWith = visit_TemplateStr = visit_Interpolation = _keep
    visit_TypeAlias = visit_TypeVar = visit_ParamSpec = visit_TypeVarTuple = _keep

    def visit_AsyncFunctionDef(self, node: Any) -> Any:
        return self.visit_FunctionDef(node)

    def check_name(self, node: Any, name: str | None, allow_magic_methods: bool = False) -> None:
        is_method = allow_magic_methods and name and name.startswith("__") and node.col_offset
        if name and _is_closed(name) and not is_method:
            self.error(node, f"{name} is not available here")

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id != "__slots__":
            self.check_name(node, node.id)
        return node

    def _check_unguarded(self, node: Any, name: str) -> None:
        """For an attribute that is read without passing through `checked`."""
        self.check_name(node, name)
        if name in _EVALUATORS:
            self.error(node, f"{name} is not available here")

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if isinstance(node.target, ast.Attribute):
            self._check_unguarded(node, node.target.attr)
        return self._keep(node)

    def visit_MatchValue(self, node: ast.MatchValue) -> Any:
        return node

    def visit_MatchClass(self, node: ast.MatchClass) -> Any:
        for name in node.kwd_attrs:
            self._check_unguarded(node, name)
        node.patterns = [self.visit(pattern) for pattern in node.patterns]
        node.kwd_patterns = [self.visit(pattern) for pattern in node.kwd_patterns]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        self.check_name(node, node.attr)
        node = self._keep(node)
        if not isinstance(node.ctx, ast.Load):
            return node
        return ast.copy_location(ast.Call(ast.Name("_checked_", ast.Load()), [node], []), node)

    def check_import_names(self, node: Any) -> Any:
        for alias in node.names:
            self.check_name(node, alias.name)
            self.check_name(node, alias.asname)
        return node

    def error(self, node: Any, info: str) -> None:
        raise SyntaxError(info, (None, getattr(node, "lineno", None), 1, None))


def compile_code(tree: ast.Module, filename: str) -> CodeType:
    checked = ast.fix_missing_locations(_Policy().visit(tree))
    program: CodeType = compile(checked, filename, "exec", dont_inherit=True)
    return program


def _opener(setup: Setup) -> object:
    def guarded_open(file: Any, mode: str = "r", *more: Any, **options: Any) -> Any:
        """Opens only what is granted, even where there is no wall."""
        resolve = setup.writable if set(mode) & set("wax+") else setup.readable
        options["opener"] = None  # one could hand back any descriptor
        return open(resolve(os.fsdecode(file)), mode, *more, **options)

    return guarded_open


def _module_behind(value: object) -> str | None:
    """The module that must be on the list before code may hold this value."""
    function = value.__func__ if type(value) is MethodType else value
    if type(function) is FunctionType and function.__module__ == "annotationlib":
        return "annotationlib"  # `typing` hands out its ForwardRef, whose methods evaluate text
    return value.__name__ if isinstance(value, ModuleType) else None


def names(setup: Setup) -> dict[str, Any]:
    """The globals that restricted code starts with."""
    allowed = {*MODULES, *(name.partition(".")[0] for name in setup.options["imports"])}
    guarded_open = _opener(setup)

    def permit(module: str) -> None:
        if module.partition(".")[0] not in allowed and module not in (*allowed, "urllib"):
            available = ", ".join(sorted(allowed - {"__future__"}))
            raise ImportError(f"{module} is not available here. These are: {available}.")

    def checked(value: object) -> object:
        """Keeps `statistics.sys` and its like from getting round the list."""
        if (module := _module_behind(value)) is not None:
            permit(module)
        return guarded_open if value is open else value

    def guarded_import(name: str, _globals: Any, _locals: Any, members: Any, level: int) -> Any:
        # C code passes a list, and looks the module up by itself; a statement passes a tuple.
        if members == [] and name in _IMPORTED_BY_C_CODE:
            __import__(name)
            return None
        permit(name)
        module = __import__(name, fromlist=members or ())
        if name == "io":  # a copy, so that `from io import open` gives the guarded one
            public = {n: checked(getattr(module, n)) for n in module.__all__ if not _is_closed(n)}
            vars(module := ModuleType(name)).update(public)
        if members == ("*",):
            members = getattr(module, "__all__", [n for n in dir(module) if n[0] != "_"])
        for member in members or ():
            checked(getattr(module, member, None))
        return module

    def guarded_getattr(value: object, name: str, *default: object) -> object:
        if type(name) is not str or _is_closed(name):
            raise AttributeError(f"{name} is not available here")
        return checked(getattr(value, name, *default))

    available = safe_builtins | {
        name: getattr(builtins, name) for name in (*_BUILTINS, *_EXCEPTIONS)
    }
    available |= {"__import__": guarded_import, "getattr": guarded_getattr, "setattr": setattr}
    available |= {"open": guarded_open, "exit": sys.exit, "quit": sys.exit}
    return {"__builtins__": available, "__name__": "__main__", "_checked_": checked}
