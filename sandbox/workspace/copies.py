"""Gives each run of one policy its copy, and keeps all copies within their disk limit."""

import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from sandbox.errors import ChangesError, Refusal
from sandbox.grants import Files, Grants, inside
from sandbox.isolation.runtime import outermost
from sandbox.text import one_line, size
from sandbox.workspace import environment, journal, making
from sandbox.workspace.copy import Copy, Origin
from sandbox.workspace.review import review
from sandbox.workspace.tree import Tree

KEPT_SECONDS = 7 * 86_400  # an unused copy with no unapplied work, while there is room
IN_USE_SECONDS = 3_600  # after its run's last call, unless the run was closed
_MOST_REMEMBERED = 1_000
_MAKE_ROOM = (
    "Tell the user. `sandbox changes list` shows the copies, `sandbox changes discard` removes "
    "one, and SANDBOX_WORKSPACE_LIMIT sets the limit."
)


@dataclass
class _Opened:
    copy: Copy
    variables: dict[str, str]
    # While the disk has this much free, the copy cannot have grown past the limit.
    least_free: float = float("inf")


class Copies:
    """Thread-safe."""

    def __init__(self, origin: Origin, limit: int) -> None:
        self._origin = origin
        self._limit = limit  # bytes, for all of this user's copies together
        self._opened: dict[str, _Opened] = {}

    def concern(self, grants: Grants) -> bool:
        """Whether a tool with these grants works in the copy."""
        top, granted = self._origin.top, grants.files.read + grants.files.write
        is_near = any(inside(path, top) or inside(top, path) for path in granted)
        return is_near and not grants.files.copy

    def grants(self, grants: Grants, run_id: str) -> Grants:
        """The same grants in the run's copy, which is made if need be. Raises Refusal."""
        try:
            opened = self._open(run_id)
        except (ChangesError, OSError) as error:
            raise Refusal(one_line(f"This run's private copy cannot be used: {error}")) from None
        copy, origin, files = opened.copy, self._origin, grants.files
        top = copy.top_for(origin)

        def moved(path: str) -> str:
            return copy.counterpart(origin, path)

        read, write = list(map(moved, files.read)), list(map(moved, files.write))
        read += [top] * any(inside(origin.top, path) for path in files.read)
        variables = dict(opened.variables)
        # Git and build tools write above workdir too. Such changes do not come back.
        if any(inside(origin.workdir, path) for path in files.write):
            write += [top, copy.home, copy.temporary]
            variables["HOME"] = copy.home
        return replace(
            grants,
            workdir=moved(grants.workdir),
            files=replace(files, read=outermost(read), write=outermost(write), copy=copy.work),
            env={**variables, **grants.env},
        )

    def end_run(self, run_id: str) -> None:
        if opened := self._opened.pop(run_id, None):
            with suppress(OSError):
                os.utime(opened.copy.path("origin.json"), (0, time.time() - IN_USE_SECONDS))

    def _open(self, run_id: str) -> _Opened:
        opened = self._opened.get(run_id)
        if not opened or not _mark_as_used(opened.copy):
            copy = Copy(run_id)
            with copy.locked():
                if _mark_as_used(copy):
                    self._check_origin(copy)
                else:
                    self._make(copy)
            if len(self._opened) >= _MOST_REMEMBERED:
                self._opened.clear()
            opened = self._opened[run_id] = _Opened(copy, environment.variables(copy, self._origin))
            self._allow_growth(opened)
        if shutil.disk_usage(opened.copy.folder).free < opened.least_free:
            opened.copy.set_note("size", str(_measure(opened.copy)))
            self._allow_growth(opened)
        return opened

    def _allow_growth(self, opened: _Opened) -> None:
        if self._room() < 0:
            clear_away(IN_USE_SECONDS)
        if (room := self._room()) < 0:
            raise ChangesError(f"all copies together are over {size(self._limit)}. {_MAKE_ROOM}")
        opened.least_free = shutil.disk_usage(opened.copy.folder).free - room

    def _room(self) -> int:
        return self._limit - sum(copy.size() for copy in Copy.all())

    def _make(self, copy: Copy) -> None:
        for idle in (KEPT_SECONDS, IN_USE_SECONDS):
            clear_away(idle)
            copy.empty()
            try:
                free = shutil.disk_usage(copy.folder).free * 9 // 10
                return making.make(copy, self._origin, min(self._room(), free))
            except making.NoRoom:
                copy.empty()
            except BaseException:
                copy.remove()
                raise
        copy.remove()
        raise ChangesError(
            f"with a copy of {self._origin.top}, all copies together would be over "
            f"{size(self._limit)}, or fill the disk. {_MAKE_ROOM}"
        )

    def _check_origin(self, copy: Copy) -> None:
        """A run may be resumed under a policy that has been edited."""
        then, now = copy.origin, self._origin
        if (then.top, then.workdir) != (now.top, now.workdir):
            raise ChangesError(f"it is a copy of {then.workdir}. Start a new run.")
        if _hiding(then.files) != _hiding(now.files):
            for path, _ in copy.tree.files(""):
                absolute = os.path.join(now.top, path)
                if now.files.hides(absolute) and not then.files.hides(absolute):
                    raise ChangesError(f"it holds {path}, which is now hidden. Start a new run.")
        if then != now:
            copy.set_origin(now)


def clear_away(idle: float) -> None:
    """Removes the copies that nobody has used for so many seconds, but none with unapplied work."""
    for copy in Copy.all():
        if copy.idle_seconds() < idle:
            continue
        with suppress(OSError, ChangesError), copy.locked(wait=False):
            # Comparing takes a while, in which the run may have come back.
            if not (copy.exists() and _has_work(copy)) and copy.idle_seconds() >= idle:
                copy.remove()


def _has_work(copy: Copy) -> bool:
    """A copy with work is compared once, and not again until it has been used or applied."""
    last_use = str(os.stat(copy.path("origin.json")).st_mtime_ns)
    if copy.note("has work") == last_use or journal.interrupted(copy):
        return True
    found = review(copy, with_diffs=False)
    if has_work := found.has_work():
        copy.set_note("has work", last_use)
    return has_work


def _mark_as_used(copy: Copy) -> bool:
    try:
        os.utime(copy.path("origin.json"))
    except FileNotFoundError:
        return False
    return True


def _measure(copy: Copy) -> int:
    return sum(max(found.st_size, making.BLOCK) for _, found in Tree(copy.folder).files(""))


def _hiding(files: Files) -> Files:
    return replace(files, read=(), write=(), forbid=())
