"""Resolves the paths of a policy's file grants, and refuses those that cannot be enforced."""

import glob
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from sandbox.grants import Files, covers, inside
from sandbox.isolation import forbidden, runtime, scratch
from sandbox.policy import FilesSpec, Policy
from sandbox.policy.document import Where
from sandbox.registry import sources

_IMPORTED_FROM = "what Python imports from"
_REMEDY = "Grant only the subfolders that the tool needs, or let it work in a clone."
_OWN_PYTHON = " Or run this program from a Python environment that does not import from there."


@dataclass(frozen=True)
class Request:
    """The `files` that apply to a tool, and where the policy says so."""

    spec: FilesSpec
    where: Where
    read_only: bool = False


class FileGrants:
    """What one tool hides is hidden from all, but for a tool that is given that very path."""

    def __init__(
        self, policy: Policy, requests: Mapping[str, Request], protected: Sequence[Path]
    ) -> None:
        self._policy = policy
        self.workdir = os.path.realpath(policy.workdir)
        always = [*protected, policy.path.with_name(".env")]
        self._always = [*(p for path in always for p in _spellings(path)), scratch.pattern()]
        distinct = dict.fromkeys([Request(policy.files, ("files",)), *requests.values()])
        self._hidden = {request: list(self._hide(request)) for request in distinct}
        self._forbid = tuple({name: 0 for request in distinct for name in request.spec.forbid})
        self._everything_hidden = [*self._always, *(p for ps in self._hidden.values() for p in ps)]
        resolved = {request: self._resolve(request) for request in set(requests.values())}
        self.writable = runtime.outermost([p for files in resolved.values() for p in files.write])
        for request in resolved:
            self._refuse_planted_links(request)
        self.by_tool = {name: resolved[request] for name, request in requests.items()}

    def _resolve(self, request: Request) -> Files:
        read, write = self._existing(request, "read"), self._existing(request, "write")
        if request.read_only:
            read, write = read | write, {}
        for path, where in write.items():
            self._check_writable(path, where)
        hide = set(self._everything_hidden)
        for path, where in read.items():
            for pattern in [pattern for pattern in hide if covers(pattern, path)]:
                exposes_more = any(inside(os.path.dirname(pattern), other) for other in read)
                is_binding = pattern in (*self._always, *self._hidden[request])
                if is_binding or (exposes_more and pattern != path):
                    raise self._policy.error(where, f"{path} is hidden, so it cannot be granted.")
                hide.remove(pattern)
        outermost = runtime.outermost
        return Files(outermost([*read]), outermost([*write]), tuple(sorted(hide)), self._forbid)

    def _check_writable(self, path: str, where: Where) -> None:
        if threatened := self._threatened_by(path):
            problem = f"Writing in {path} would let a tool change {threatened}."
            is_imported = threatened.startswith(_IMPORTED_FROM)
            raise self._policy.error(where, f"{problem} {_REMEDY}{_OWN_PYTHON * is_imported}")

    def _threatened_by(self, grant: str) -> str | None:
        """A tool must not be able to change what confines it, or what its owner will run."""
        for pattern in self._everything_hidden:
            if covers(pattern, grant) or inside(pattern, grant):
                return f"the hidden path {pattern}"
        for folder in (*runtime.readable(), *sources.search_path()[0], "/proc", "/sys"):
            if inside(grant, folder) or inside(folder, grant):
                return f"the interpreter or the system ({folder})"
        if os.path.dirname(grant) == "/dev" and not os.path.isdir(grant):
            return f"the device {grant}"
        for place in (p for root in Path(grant).parents for p in forbidden.hook_places(str(root))):
            if inside(place, grant) or (place.endswith(os.sep) and grant.startswith(place)):
                return f"git's hooks or settings ({place})"
        for what, places in self._trusted:
            if any(inside(place, grant) for place in places):
                return what
        return None

    @cached_property
    def _trusted(self) -> list[tuple[str, list[str]]]:
        code = [*map(str, self._policy.imports), *sources.loaded_modules().values()]
        named: list[tuple[str, str | Path]] = [
            ("the policy", self._policy.path),
            ("the interpreter", sys.executable),
            *(("the code in", path) for path in code),
            *((_IMPORTED_FROM, entry or os.getcwd()) for entry in sys.path),
        ]
        return [(f"{what} {path}", forbidden.route(path)) for what, path in named]

    def _existing(self, request: Request, kind: str) -> dict[str, Where]:
        found: dict[str, Where] = {}
        for index, written in enumerate(getattr(request.spec, kind)):
            where = (*request.where, kind, index)
            path = os.path.realpath(self._absolute(written))
            if not os.path.isdir(self.workdir):
                raise self._policy.error(("workdir",), f"There is no folder {self.workdir}.")
            if not os.path.exists(path):
                advice = "Grants take no patterns: name a folder." if "*" in path else "Create it."
                problem = f"{path} does not exist (paths are relative to workdir)."
                raise self._policy.error(where, f"{problem} {advice}")
            if path == "/dev" or inside(path, "/proc"):
                raise self._policy.error(where, f"{path} leads past every grant. Leave it out.")
            found[path] = where
        return found

    def _hide(self, request: Request) -> Iterator[str]:
        for index, written in enumerate(request.spec.hide):
            if "**" in written or glob.has_magic(os.path.dirname(written.rstrip("/"))):
                raise self._policy.error(
                    (*request.where, "hide", index),
                    "Only the last part of a hidden path may be a pattern, as in config/*.pem. "
                    "List each folder.",
                )
            yield from _spellings(self._absolute(written))

    def _refuse_planted_links(self, request: Request) -> None:
        for kind in ("read", "write"):
            for index, written in enumerate(getattr(request.spec, kind)):
                for place in forbidden.route(self._absolute(written)):
                    if os.path.islink(place) and any(inside(place, w) for w in self.writable):
                        raise self._policy.error(
                            (*request.where, kind, index),
                            f"{place} is a link in a folder that a tool can write, so a tool may "
                            "have made it. Check where it leads, and grant the real path.",
                        )

    def _absolute(self, written: str) -> Path:
        return self._policy.workdir / os.path.expanduser(written)


def _spellings(path: Path) -> Iterator[str]:
    """The path itself and, for each link that it names, where that leads."""
    if path.name in ("", os.pardir):
        path = path.resolve()
    folder = path.parent.resolve()
    yield str(folder / path.name)
    for match in {path, *(folder.glob(path.name) if glob.has_magic(path.name) else ())}:
        if os.path.islink(match):
            yield os.path.realpath(match)
