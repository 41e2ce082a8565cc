"""Pickles a tool for its template, and keeps the host's secrets out of the pickle."""

import dataclasses
import functools
import io
import sys
from collections.abc import Collection, Mapping
from enum import Enum
from itertools import starmap
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAliasType

import cloudpickle

from sandbox.errors import ToolError
from sandbox.redaction import looks_secret, masked, spellings
from sandbox.tools import lazy, variables
from sandbox.tools.entry import Entry, decorated, imported
from sandbox.tools.frameworks import as_tool, is_tool
from sandbox.tools.tool import Tool

_Cached = type(functools.cache(print))
_CODE = (FunctionType, MethodType, ModuleType, type, functools.partial)
_NOT_PRIVATE = (*_CODE, Tool, int, float, type(None))  # tools that share a template may see these
_LONG = 8  # characters: the other spellings of a shorter secret would turn up by chance


class Packed(NamedTuple):
    data: bytes
    modules: set[str]  # that loading it imports
    carried: frozenset[int]  # the ids of the application's objects that it holds copies of


class Packer:
    """For one tool, which has the secrets `granted` and may not hold the values of `withheld`.

    `masks` has the placeholders of those that the policy names. `homes` has the module and name
    of each object that the project holds as a global, by its id.
    """

    def __init__(
        self,
        project: Collection[str],
        homes: Mapping[int, tuple[str, str]],
        withheld: Mapping[str, str],
        masks: Mapping[str, str],
        granted: Mapping[str, str],
    ) -> None:
        self._granted = granted
        self._project, self._homes, self._withheld, self._masks = project, homes, withheld, masks
        self._spellings = {
            spelling.encode(errors="surrogatepass"): name
            for name, value in withheld.items()
            for spelling in (spellings(value) if len(value) >= _LONG else [value])
        }
        self._by_name: dict[int, bool] = {}

    def pack(self, name: str, entry: Entry) -> Packed:
        named = variables.named_by(entry.function, self._project, self.goes_by_name)
        for variable, value, module in named:
            subject = f"Tool {name!r} uses {variable!r}, which"
            if variable and isinstance(value, str):
                self._check_text(subject, variable, value, is_copied=module is None)
            if module and not variable.startswith("__"):
                # The application may have set it since the import, which the template repeats.
                entry.module_state |= self._state((module, variable), value, subject)
            elif self.goes_by_name(value):
                entry.module_state |= self._state(self._homes[id(value)], value, subject)
        try:
            data, pickler = self._dump(entry, f"Tool {name!r}", entry.types.values())
        except ToolError:
            # Innermost first, so that the blame falls on the value, not on a helper that names it.
            for variable, value, module in named:
                if variable and module is None:
                    self._dump(value, f"Tool {name!r} uses {variable!r}, which")
            raise
        # A class brings its methods, also where only a hint names it.
        for variable, value, module in variables.named_by(pickler.functions, (), self.goes_by_name):
            if variable and isinstance(value, str):
                subject = f"Tool {name!r} uses {variable!r}, which"
                self._check_text(subject, variable, value, is_copied=module is None)
        copied = (v.value for v in named if v.module is None and not self.goes_by_name(v.value))
        carried = frozenset(id(each) for each in copied if not isinstance(each, _NOT_PRIVATE))
        return Packed(data, pickler.modules | {place[0] for place in entry.module_state}, carried)

    def goes_by_name(self, value: object) -> bool:
        """Whether the template takes it from its own import, as it must a client or a lock."""
        if id(value) not in self._homes or issubclass(type(value), _CODE):
            return False
        if id(value) not in self._by_name:
            self._by_name[id(value)] = is_tool(value)
            if not is_tool(value):
                try:
                    is_clean = not self._secret_in(_Pickler(self).dumps(value))
                except Exception:
                    is_clean = False
                self._by_name[id(value)] = not is_clean
        return self._by_name[id(value)]

    def home(self, value: object) -> tuple[str, str]:
        return self._homes[id(value)]

    def _check_text(self, subject: str, variable: str, text: str, *, is_copied: bool) -> None:
        held = [name for name, value in self._withheld.items() if value in text]
        if held and not any(name in self._granted for name in held):
            raise _leak(f"{subject} holds the secret {held[0]}", held[0])
        if is_copied and self._has_unknown_secret(variable, text):
            raise _leak(f"{subject} looks like a secret", variable.upper())

    def _has_unknown_secret(self, name: object, value: object) -> bool:
        """One that is not from the environment, such as a token that the application fetched."""
        if isinstance(value, str):
            known = (*self._withheld.values(), *self._granted.values())
            return looks_secret(str(name), value) and not any(
                each in value for each in known if each
            )
        if isinstance(value, list | tuple | set | frozenset):
            return any(self._has_unknown_secret(name, item) for item in value)
        members = vars(value) if self._is_ours(value) and not isinstance(value, Enum) else value
        return isinstance(members, dict) and any(starmap(self._has_unknown_secret, members.items()))

    def _state(
        self, path: tuple[str, ...], value: object, subject: str
    ) -> dict[tuple[str, ...], object]:
        """Plain data as a whole, and of the project's own objects the attributes that are."""
        if not self._is_ours(value) or isinstance(value, Enum):
            parts = {path: value}
        else:
            parts = {(*path, name): held for name, held in vars(value).items()}
        state = {}
        for place, held in parts.items():
            is_attribute = place != path
            if self._is_data(held) and not (
                is_attribute and self._has_unknown_secret(place[-1], held)
            ):
                # What was derived from a secret is left to the import, which has the placeholder.
                if not (name := self._secret_in(_MaskingPickler(self, self._masks).dumps(held))):
                    state[place] = held
                elif not is_attribute and name not in self._granted:
                    raise _leak(f"{subject} holds the secret {name}", name)
        return state

    def _is_ours(self, value: object) -> bool:
        kind = type(value)
        return (
            kind.__module__ in self._project
            and "<" not in kind.__qualname__
            and hasattr(value, "__dict__")
        )

    def _is_data(self, value: Any, depth: int = 0) -> bool:
        if type(value) is dict:
            value = list(value.items())
        elif self._is_ours(value) and type(value).__eq__ is not vars(object)["__eq__"]:  # a record
            value = [] if isinstance(value, Enum) else list(vars(value).values())
        if type(value) in (list, tuple, set, frozenset):
            return depth < 20 and all(self._is_data(item, depth + 1) for item in value)
        is_simple = type(value).__module__.partition(".")[0] in ("pathlib", "datetime", "decimal")
        is_simple |= value is None or type(value) in (str, bytes, int, float, bool)
        return is_simple or (isinstance(value, Enum) and self._is_ours(value))

    def _dump(
        self, value: object, subject: str, types: Collection[object] = ()
    ) -> tuple[bytes, _Pickler]:
        try:
            pickler = _Pickler(self, types)
            data = pickler.dumps(value)
            if self._secret_in(data):
                data = _MaskingPickler(self, self._masks, types).dumps(value)
        except Exception as error:
            raise ToolError(
                f"{subject} cannot be sent to a confined process ({error}). Create the object "
                "inside the function or at the top of an imported module, or give the tool "
                "`runs_in: host` in the policy."
            ) from None
        if name := self._secret_in(data):
            raise _leak(f"{subject} holds the secret {name}", name)
        return data, pickler

    def _secret_in(self, data: bytes) -> str | None:
        return next((name for spelling, name in self._spellings.items() if spelling in data), None)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, packer: Packer, types: Collection[object] = ()) -> None:
        self._packer, self._buffer = packer, io.BytesIO()
        self._lazy = lazy.Reducer(types)
        self._script: dict[str, object] = {}
        self.functions: dict[int, FunctionType] = {}  # those of the script
        self.modules: set[str] = set()
        super().__init__(self._buffer)

    def dumps(self, value: object) -> bytes:
        """Two pickles: the value, then what it holds of the script, by name."""
        self.dump(value)
        self.dump(dict(self._script))
        return self._buffer.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if value is dataclasses.MISSING:  # compared by identity
            return getattr, (dataclasses, "MISSING")
        if isinstance(value, FunctionType | type | _Cached) and value.__module__ == "__main__":
            self._note(value)
        if self._packer.goes_by_name(value):
            self.modules.add(self._packer.home(value)[0])
            return imported, self._packer.home(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif (callable(value) or type(value) is TypeAliasType) and variables.is_imported(value):
            name = getattr(value, "__qualname__", "")
            holder = getattr(sys.modules[value.__module__], name, None)
            if "<" not in name:
                self.modules.add(value.__module__)
            if (tool := as_tool(holder)) and tool.function is value:
                return decorated, (value.__module__, name)
        elif isinstance(value, _Cached):
            return functools.cache, (value.__wrapped__,)
        return self._lazy.reduce(value, super().reducer_override)

    def _note(self, value: Any) -> None:
        if type(value) is FunctionType:
            self.functions[id(value)] = value
        name = getattr(value, "__qualname__", "")
        if vars(sys.modules["__main__"]).get(name) is value:
            self._script[name] = value
        elif isinstance(value, type):  # the copy of an inner class does not know what held it
            self._script.setdefault(value.__name__, value)


class _MaskingPickler(_Pickler):
    def __init__(
        self, packer: Packer, masks: Mapping[str, str], types: Collection[object] = ()
    ) -> None:
        super().__init__(packer, types)
        self._masks = masks

    def persistent_id(self, value: object) -> str | None:
        """The only hook that pickle offers for text."""
        if type(value) is str and (changed := masked(value, self._masks)) != value:
            return changed
        return None


def _leak(problem: str, variable: str) -> ToolError:
    return ToolError(
        f"{problem}. If the tool needs it, put it in the environment or .env and add "
        f"`secrets: [{variable}]` to the tool in the policy. If not, keep it out of the function."
    )
