"""What a person can do with a run's copy: look, apply, undo, take the commits, or discard."""

import getpass
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from sandbox.errors import ChangesError
from sandbox.grants import inside
from sandbox.models import JsonObject
from sandbox.store import Store
from sandbox.store.changes import record
from sandbox.text import one_line
from sandbox.workspace import git, journal
from sandbox.workspace.branch import make_branch
from sandbox.workspace.copy import Copy, copies_folder, lock
from sandbox.workspace.review import Change, Review, review


class Changes:
    """The changes that one run has made in its private copy. It is `run.changes`.

    `by` is a name for the log, by default that of the user. Every failure is a ChangesError.
    """

    def __init__(self, store: Store | None, run_id: str) -> None:
        self._store = store  # None: the caller is a call, which is itself on record
        self.run_id = run_id

    def exists(self) -> bool:
        """A copy is made at the first call that needs one."""
        return Copy(self.run_id).exists()

    def review(self) -> Review:
        if not self.exists():
            return Review("", [], {}, has_commits=False, can_undo=False)
        with self._open() as copy:
            self._recover(copy)
            return review(copy)

    def diff(self) -> str:
        """The changes as text. A later `apply()` with no digest applies these, or nothing."""
        shown = self.review()
        if self.exists():
            with self._open() as copy:
                copy.set_note("shown", shown.digest)
        return shown.diff()

    def was_shown(self) -> bool:
        """Whether `diff` has been called since the last apply or undo."""
        return bool(Copy(self.run_id).note("shown"))

    def apply(
        self,
        digest: str | None = None,
        *,
        by: str | None = None,
        paths: Iterable[str] | None = None,
    ) -> list[str]:
        """Change the owner's files, all or none, and return their paths.

        `digest` is that of the review that was shown. `paths` picks some of its files or folders.
        """
        with self._open() as copy, lock(copies_folder()):  # two runs may share a folder
            self._recover(copy)
            present = review(copy, with_diffs=False)
            if (digest or copy.note("shown") or present.digest) != present.digest:
                raise ChangesError(
                    "Files have changed since the diff was shown, so nothing was applied. "
                    "Look at the changes again."
                )
            chosen = _chosen(present.changes, paths)
            if conflicts := [change.path for change in chosen if change.conflict]:
                raise ChangesError(
                    f"Nothing was applied, since you too have changed {_listed(conflicts)}. "
                    "Apply the other paths by name, or put your own edits aside first."
                )
            if not chosen:
                return []
            files = [change.path for change in chosen]
            self._record(copy, "apply", by, files=files, digest=present.digest)
            try:
                journal.begin(
                    copy, (journal.Step(c.path, c.old, c.new) for c in chosen)
                ).carry_out()
            except BaseException:
                self._recover(copy, failed=True)
                raise
            copy.set_note("shown", "")
            if len(chosen) == len(present.changes):
                checkouts = {"", *copy.manifest.checkouts}
                _know(copy, *(git.head(copy.tree, checkout) for checkout in checkouts))
            return files

    def undo(self, *, by: str | None = None) -> list[str]:
        """Take back the last apply, and return its paths. The changes stay in the copy."""
        with self._open() as copy, lock(copies_folder()):
            if restored := self._recover(copy):
                return restored
            if not (applies := journal.finished(copy)):
                raise ChangesError("Nothing has been applied, so there is nothing to undo.")
            if edited := applies[-1].edited_since():
                raise ChangesError(
                    f"Nothing was undone, since {_listed(edited)} changed after the apply."
                )
            files = [step.path for step in applies[-1].steps]
            self._record(copy, "undo", by, files=files)
            applies[-1].roll_back()
            copy.set_note("shown", "")
            return files

    def branch(self, name: str | None = None, *, by: str | None = None) -> str:
        """Put the run's commits on a branch of the owner's repository, and return its name."""
        name = name or f"sandbox/{self.run_id}"
        with self._open() as copy:
            if "" not in copy.manifest.checkouts:
                raise ChangesError(
                    f"{copy.origin.top} is not the top of a git checkout, so no branch can be made."
                )
            if not (commit := git.head(copy.tree)) or commit == copy.note("first commit"):
                raise ChangesError("The run has made no commits.")
            self._record(copy, "branch", by, branch=name, digest=commit)
            try:
                make_branch(copy, commit, name)
            except ChangesError:
                self._record(copy, "branch failed", by, branch=name)
                raise
            _know(copy, commit)
        return name

    def discard(self, *, by: str | None = None) -> None:
        """Remove the copy with all that is in it. What was applied stays, and cannot be undone."""
        with self._open() as copy:
            self._recover(copy)
            self._record(copy, "discard", by)
            copy.remove()

    @contextmanager
    def _open(self) -> Iterator[Copy]:
        copy = Copy(self.run_id)
        missing = ChangesError(f"The run {self.run_id} has no private copy on this machine.")
        if not copy.exists():
            raise missing
        try:
            with copy.locked():
                if not copy.exists():
                    raise missing
                os.utime(copy.path("origin.json"))
                yield copy
        except OSError as error:
            raise ChangesError(
                one_line(f"The files could not be read or changed: {error}")
            ) from None

    def _recover(self, copy: Copy, *, failed: bool = False) -> list[str]:
        """Rolls back what a crash or an error interrupted, and returns its paths."""
        files = []
        for unfinished in journal.interrupted(copy):
            unfinished.roll_back()
            files += [step.path for step in unfinished.steps]
        if files or failed:
            self._record(copy, "rolled back", None, files=files)
        return files

    def _record(self, copy: Copy, action: str, by: str | None, **more: str | list[str]) -> None:
        if self._store is not None:
            body: JsonObject = {"action": action, "by": by or getpass.getuser()}
            record(self._store, self.run_id, {**body, "folder": copy.origin.top, **more})


def _know(copy: Copy, *commits: str | None) -> None:
    copy.set_note("known commits", " ".join([copy.note("known commits"), *filter(None, commits)]))


def _chosen(changes: list[Change], paths: Iterable[str] | None) -> list[Change]:
    if paths is None:
        return changes
    wanted = [os.path.normpath(path) for path in ([paths] if isinstance(paths, str) else paths)]
    if unknown := [p for p in wanted if not any(inside(change.path, p) for change in changes)]:
        raise ChangesError(f"Nothing was applied, since there is no change to {_listed(unknown)}.")
    return [change for change in changes if any(inside(change.path, path) for path in wanted)]


def _listed(paths: list[str]) -> str:
    more = f" and {len(paths) - 5} more" if len(paths) > 5 else ""
    return one_line(", ".join(paths[:5])) + more
