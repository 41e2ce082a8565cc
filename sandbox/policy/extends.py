"""Lays a policy over the base that it `extends`."""

import hashlib
import os
from pathlib import Path

from sandbox.models import Json
from sandbox.policy.document import Document, Where
from sandbox.policy.shape import check_shape

MOST_BASES = 8
# These lists grow, so that no file loses a restriction of its base. Any other list is replaced.
_JOINED = {"rules", "budget", "hide", "forbid", "sensitive", "destinations", "about"}
_JOINED_AT_TOP = {"import", "tests"}


def read_policy(
    path: Path, content: bytes | None = None, extended_by: tuple[Path, ...] = ()
) -> Document:
    """The file with all its bases, as one document that knows where each key was written."""
    document = Document(path, content)
    check_shape(document)
    if "extends" not in document.data:
        return document
    base_path = path.parent / os.path.expanduser(document.data["extends"])
    chain = (*extended_by, path.resolve())
    if not base_path.is_file():
        raise document.error(("extends",), f"there is no file {base_path}.")
    if base_path.resolve() in chain or len(chain) > MOST_BASES:
        problem = f"the bases form a loop, or there are more than {MOST_BASES} of them."
        raise document.error(("extends",), problem)
    base = read_policy(base_path, None, chain)
    _anchor_paths(base.data, base_path.parent.absolute())
    base.data = _Overlay(base, document).merge(base.data, document.data, ())
    base.name, base.content = document.name, document.content
    base.sources = (*document.sources, *base.sources)
    base.digest = hashlib.sha256((base.digest + document.digest).encode()).hexdigest()
    return base


def _anchor_paths(data: Json, folder: Path) -> None:
    """`workdir` and `import` stay relative to the file in which they were written."""
    if "workdir" in data:
        data["workdir"] = str(folder / os.path.expanduser(data["workdir"]))
    for index, written in enumerate(data.get("import", ())):
        if written.endswith(".py"):
            data["import"][index] = str(folder / os.path.expanduser(written))


class _Overlay:
    def __init__(self, base: Document, document: Document) -> None:
        self._base = base
        self._document = document

    def merge(self, under: Json, over: Json, where: Where) -> Json:
        section = where[2:] if where[:1] == ("servers",) else where
        if section == ("tools",):
            under, over = under or {}, over or {}
        if len(section) == 2 and section[0] == "tools":
            under, over = ({"default": e} if isinstance(e, str) else e for e in (under, over))
        elif _is_joined(section):
            return self._join(under, over, where)
        if not (isinstance(under, dict) and isinstance(over, dict)) or section[2:] == ("schema",):
            return self._take(over, where, where)
        for key, value in over.items():
            place = (*where, key)
            under[key] = (
                self.merge(under[key], value, place)
                if key in under
                else self._take(value, place, place)
            )
        return under

    def _join(self, under: Json, over: Json, where: Where) -> Json:
        items = under if isinstance(under, list) else [under]  # one budget needs no list
        if isinstance(over, dict):
            return [*items, self._take(over, where, (*where, len(items)))]
        for index, item in enumerate(over):
            items.append(self._take(item, (*where, index), (*where, len(items))))
        return items

    def _take(self, value: Json, source: Where, target: Where) -> Json:
        self._base.places[target] = self._document.place(source)
        if isinstance(value, dict | list):
            for key in value if isinstance(value, dict) else range(len(value)):
                self._take(value[key], (*source, key), (*target, key))
        return value


def _is_joined(section: Where) -> bool:
    keys = section[2:] if section[:1] == ("tools",) else section
    keys = keys[1:] if keys[:1] == ("files",) else keys
    return len(keys) == 1 and (keys[0] in _JOINED or section[0] in _JOINED_AT_TOP)
