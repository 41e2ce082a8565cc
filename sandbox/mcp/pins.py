"""Tool definitions as they were first seen, or last accepted. No tool can reach their folder."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sandbox.errors import StoreError
from sandbox.models import JsonObject
from sandbox.store import state_folder
from sandbox.store.keys import staged

_NAMES = ""  # the pin that lists the names. No tool of a policy has an empty name.


def default_folder() -> Path:
    return state_folder() / "pins"


def spelled(definition: JsonObject) -> str:
    """One text for each definition. Comparing the values would take `true` for `1`."""
    return json.dumps(definition, sort_keys=True, indent=2, ensure_ascii=False)


class Pins:
    """Those of one server in one policy file. Each has its own file, so none needs a lock."""

    def __init__(self, folder: Path, policy: Path, server: str) -> None:
        self._folder = folder
        self._owner = [os.path.realpath(policy), server]

    def get(self, tool: str) -> JsonObject | None:
        path = self._path(tool)
        try:
            return dict(json.loads(path.read_bytes())["definition"])
        except FileNotFoundError:
            return None
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise StoreError(
                f"The pinned definition of {tool} in {path} cannot be read ({error!r}). Restore "
                "the file, or remove it to trust what the server now says."
            ) from None

    def put(self, tool: str, definition: JsonObject, *, replaces: bool = False) -> None:
        """Unless it `replaces`, the first of the processes that start together wins."""
        path = self._path(tool)
        text = json.dumps({"of": self._owner, "definition": definition}, indent=2)
        try:
            with staged(path, text) as name, suppress(FileExistsError):
                (os.replace if replaces else os.link)(name, path)
        except OSError as error:
            raise StoreError(f"The definition of {tool} cannot be pinned: {error}") from None

    def names(self) -> list[str] | None:
        """The tools that a pattern can offer: those first seen, and those accepted since."""
        pin = self.get(_NAMES)
        return None if pin is None else list(pin)

    def put_names(self, names: Iterable[str], *, replaces: bool = False) -> None:
        self.put(_NAMES, dict.fromkeys(names), replaces=replaces)

    @property
    def login_folder(self) -> Path:
        """For the server's OAuth tokens, which no tool may reach either."""
        return self._folder / "logins" / self._path(_NAMES).stem

    def _path(self, tool: str) -> Path:
        name = hashlib.sha256(json.dumps([*self._owner, tool]).encode()).hexdigest()[:32]
        return self._folder / f"{name}.json"
