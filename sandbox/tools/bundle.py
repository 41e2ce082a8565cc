"""The user's tools that share one template. This is what the template unpickles."""

import io
import pickle  # nosec B403  # pickles only ever travel from the host to here
import sys
from types import CoroutineType, ModuleType

from sandbox.tools.entry import Entry

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from sandbox.tools.view import View


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, masked: object) -> object:
        """See `packing`, which sends text this way once it has put placeholders into it."""
        return masked


class Bundle:
    """The entries stay pickled until the view is in place, since loading one imports its code."""

    def __init__(self, view: View, pickles: dict[str, bytes]) -> None:
        self._view, self._pickles = view, pickles
        self._entries: dict[str, Entry] = {}
        self._scripts: dict[str, ModuleType] = {}
        self._failures: dict[str, BaseException] = {}

    def prepare(self) -> None:
        self._view.install()
        for name, data in self._pickles.items():
            try:
                unpickler = _Unpickler(io.BytesIO(data))
                entry = unpickler.load()
                if names := unpickler.load():
                    self._scripts[name] = ModuleType("__main__")
                    vars(self._scripts[name]).update(names)
                entry.prepare()
                self._view.check()
                self._entries[name] = entry
            except BaseException as error:  # which must not take the other tools with it
                self._failures[name] = error
                if len(self._failures) == len(self._pickles):
                    raise
        self._view.is_importing = False

    def dummy(self) -> Bundle:
        """Takes the path of a real call, for the warm-up call of the tool named "tool"."""
        dummy = Bundle(self._view, {})
        dummy._entries["tool"] = Entry(print).dummy()
        return dummy

    def __call__(self, arguments: dict[str, Any], info: list[Any]) -> Any:
        if info[4] in self._failures:
            raise self._failures[info[4]]
        if info[4] in self._scripts:  # where pickle looks. Each tool has copies of its own.
            sys.modules["__main__"] = self._scripts[info[4]]
        self._view.check()
        try:
            value = self._entries[info[4]](arguments, info)
        finally:
            self._view.check()
        return self._checked(value) if isinstance(value, CoroutineType) else value

    async def _checked(self, pending: Any) -> Any:
        try:
            return await pending
        finally:
            self._view.check()
