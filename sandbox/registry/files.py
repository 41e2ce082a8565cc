"""Resolves the paths of a policy's file grants, and refuses those that cannot be enforced."""

import glob
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from sandbox.grants import Files, Patterns, covers, inside
from sandbox.isolation import forbidden, runtime, scratch
from sandbox.policy import FilesSpec, Policy, units
from sandbox.policy.document import Where
from sandbox.registry import sources

if TYPE_CHECKING:
    from sandbox.workspace.copies import Copies

log = logging.getLogger(__name__)

_IMPORTED_FROM = "what Python imports from"
_REMEDY = "Grant only the subfolders that the tool needs, or set `workspace: copy`."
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
        self._granted = {request: self._granted_by(request) for request in distinct}
        granted = {path for read, write in self._granted.values() for path in read | write}
        self.copied = self._folder_to_copy(granted) if policy.workspace else None
        self._unhide = self._patterns(distinct, granted, exceptions=True)
        self._hide_below = self._patterns(distinct, granted, exceptions=False)
        self._forbid = tuple({name: 0 for request in distinct for name in request.spec.forbid})
        self._everything_hidden = [*self._always, *(p for ps in self._hidden.values() for p in ps)]
        resolved = {request: self._resolve(request) for request in set(requests.values())}
        written = [path for files in resolved.values() for path in files.write]
        self.writable = runtime.outermost([path for path in written if not self._is_copied(path)])
        for request in resolved:
            self._refuse_planted_links(request)
        self.by_tool = {name: resolved[request] for name, request in requests.items()}

    def copies(self, immovable: Iterable[str]) -> Copies | None:
        """The private copies, if the policy asks for them. `immovable` tools cannot work in one."""
        if not self.copied:
            return None
        from sandbox.workspace.copies import Copies
        from sandbox.workspace.copy import Origin

        for name in immovable:
            if any(map(self._is_copied, self.by_tool[name].write)):
                problem = f"{name} cannot work in a private copy, and would write the original."
                raise self._policy.error(("workspace",), f"{problem} Remove its write grant.")
        try:
            limit = units.byte_count(os.environ.get("SANDBOX_WORKSPACE_LIMIT") or "20GB")
        except ValueError as error:
            raise self._policy.error(("workspace",), f"SANDBOX_WORKSPACE_LIMIT: {error}") from None
        everyones = self.by_tool.values()
        files = Files(
            runtime.outermost([path for files in everyones for path in files.read]),
            runtime.outermost([path for files in everyones for path in files.write]),
            tuple(sorted(set(self._everything_hidden))),
            self._forbid,
            self._hide_below,
            self._unhide,
        )
        code = [*self._policy.imports, *map(Path, sources.loaded_modules().values())]
        named = dict.fromkeys(code, "a tool's code")
        named |= dict.fromkeys(self._policy.sources, "the policy")
        real = {os.path.realpath(path): what for path, what in named.items()}
        sensitive = {path: what for path, what in real.items() if self._is_copied(path)}
        return Copies(Origin(self.copied, self.workdir, files, sensitive), limit)

    def _folder_to_copy(self, granted: set[str]) -> str:
        from sandbox.workspace.git import checkout_of

        if sys.platform == "win32":
            raise self._policy.error(("workspace",), "Private copies do not work on Windows.")
        checkout = checkout_of(self.workdir)
        return checkout if checkout and checkout in granted else self.workdir

    def _is_copied(self, path: str) -> bool:
        return self.copied is not None and inside(path, self.copied)

    def _granted_by(self, request: Request) -> tuple[dict[str, Where], dict[str, Where]]:
        read, write = self._existing(request, "read"), self._existing(request, "write")
        return (read | write, {}) if request.read_only else (read, write)

    def _resolve(self, request: Request) -> Files:
        read, write = self._granted[request]
        for path, where in write.items():
            self._check_writable(path, where)
        # As with other hidden paths, a tool that does not hide one itself may be given it by name.
        anywhere = Files(hide_below=self._hide_below, unhide=self._unhide)
        given = [path for path in read | write if anywhere.hides(path)]
        for path in given:
            if path in write or any(map(_is_deep, request.spec.hide)):
                problem = f"{path} is hidden, so it cannot be granted."
                raise self._policy.error((read | write)[path], problem)
        unhide = (*self._unhide, *((os.path.dirname(p), glob.escape(Path(p).name)) for p in given))
        hide = set(self._everything_hidden)
        for path, where in read.items():
            for pattern in [pattern for pattern in hide if covers(pattern, path)]:
                exposes_more = any(inside(os.path.dirname(pattern), other) for other in read)
                is_binding = pattern in (*self._always, *self._hidden[request])
                if is_binding or (exposes_more and pattern != path):
                    raise self._policy.error(where, f"{path} is hidden, so it cannot be granted.")
                hide.remove(pattern)
        grants = runtime.outermost([*read]), runtime.outermost([*write])
        files = Files(*grants, tuple(sorted(hide)), self._forbid, self._hide_below, unhide)
        for path in files.screened:
            if path == os.sep or (inside(path, "/sys") and os.path.isdir(path)):
                problem = f"Patterns in `hide` cannot hold in {path}. Grant narrower folders."
                raise self._policy.error((read | write)[path], problem)
        return files

    def _check_writable(self, path: str, where: Where) -> None:
        if threatened := self._threatened_by(path):
            problem = f"Writing in {path} would let a tool change {threatened}."
            is_imported = threatened.startswith(_IMPORTED_FROM)
            raise self._policy.error(where, f"{problem} {_REMEDY}{_OWN_PYTHON * is_imported}")

    def _threatened_by(self, grant: str) -> str | None:
        """A tool must not be able to change what confines it, or what its owner will run."""
        if self._is_copied(grant):
            hidden = (pattern for pattern in self._everything_hidden if covers(pattern, grant))
            return next((f"the hidden path {pattern}" for pattern in hidden), None)
        if self.copied and inside(self.copied, grant):
            return f"the original of its private copy, {self.copied}"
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
            if not os.path.exists(path) and _names_a_file(path):
                log.warning("%s is granted, but does not exist at present.", path)
            elif not os.path.exists(path):
                advice = "Grants take no patterns: name a folder." if "*" in path else "Create it."
                problem = f"{path} does not exist (paths are relative to workdir)."
                raise self._policy.error(where, f"{problem} {advice}")
            if path == "/dev" or inside(path, "/proc"):
                raise self._policy.error(where, f"{path} leads past every grant. Leave it out.")
            found[path] = where
        return found

    def _hide(self, request: Request) -> Iterator[str]:
        for index, written in enumerate(request.spec.hide):
            if "**" in written.replace("/**/", "/").removeprefix("!").removeprefix("**/"):
                raise self._policy.error(
                    (*request.where, "hide", index),
                    "** stands for whole folders before a name, as in **/.env. "
                    "To hide all that is in a folder, name the folder.",
                )
            if not _is_deep(written):
                yield from _spellings(self._absolute(written))

    def _patterns(
        self, requests: Iterable[Request], granted: set[str], *, exceptions: bool
    ) -> Patterns:
        """A pattern that starts with **/ holds in every grant."""
        everywhere = runtime.outermost(
            [self.copied or self.workdir, *filter(os.path.isdir, granted)]
        )
        found: dict[tuple[str, str], None] = {}
        for written in (w for request in requests for w in request.spec.hide if _is_deep(w)):
            if written.startswith("!") != exceptions:
                continue
            parts = Path(written.removeprefix("!")).parts
            if parts[:1] == ("**",):
                found |= {(folder, "/".join(parts)): None for folder in everywhere}
                continue
            plain = len(list(takewhile(lambda part: not glob.has_magic(part), parts)))
            folder = os.path.realpath(self._absolute(str(Path(*parts[:plain]))))
            rest = "/".join(parts[plain:])
            found[(folder, rest) if rest else os.path.split(folder)] = None
        return tuple(found)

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


def _is_deep(written: str) -> bool:
    """Whether an entry of `hide` is for `Files.hide_below` or `Files.unhide`."""
    return written.startswith("!") or glob.has_magic(os.path.dirname(written.rstrip("/")))


def _names_a_file(path: str) -> bool:
    """Files come and go. A missing folder is more likely a mistake in the policy."""
    return "." in os.path.basename(path) and not glob.has_magic(path) and Path(path).parent.is_dir()


def _spellings(path: Path) -> Iterator[str]:
    """The path itself and, for each link that it names, where that leads."""
    if path.name in ("", os.pardir):
        path = path.resolve()
    folder = path.parent.resolve()
    yield str(folder / path.name)
    for match in {path, *(folder.glob(path.name) if glob.has_magic(path.name) else ())}:
        if os.path.islink(match):
            yield os.path.realpath(match)
