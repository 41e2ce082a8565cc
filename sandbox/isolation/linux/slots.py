"""Each worker's scratch folder, with the Landlock rules that keep it out of the others'."""

import fcntl
import glob
import itertools
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from landlockpy import Ruleset

from sandbox.grants import inside
from sandbox.isolation import scratch
from sandbox.isolation.linux import paths
from sandbox.isolation.runtime import outermost

_MOST_CLEARING = 16


class Slot:
    def __init__(self, folder: str, rules: list[paths.PathRule]) -> None:
        os.mkdir(folder, 0o700)
        self.folder = folder
        self.ruleset = paths.ruleset([*rules, *paths.writing([folder])])
        self._as_made = self._state()

    def is_untouched(self) -> bool:
        with suppress(OSError):
            return self._state() == self._as_made and not os.listdir(self.folder)
        return False

    def _state(self) -> tuple[int, ...]:
        found = os.lstat(self.folder)
        return found.st_mode, found.st_ctime_ns, found.st_mtime_ns


class Slots:
    """Building rules is slow, so a slot is used again if its worker left no trace in it."""

    def __init__(
        self, rules: list[paths.PathRule], sources: list[str], on_cleared: Callable[[], None]
    ) -> None:
        self._on_cleared = on_cleared
        self._clearing: set[threading.Thread] = set()
        self._root = scratch.make()
        # Held for as long as the host lives, which is how a later one knows what to clear away.
        self._lock = os.open(self._root, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.for_template = os.path.join(self._root, "import")
        os.mkdir(self.for_template)
        self._template_rules = [*rules, *paths.reading(sources), *paths.writing([self._root])]
        # A worker has only what both layers allow, so its own can name whole folders of source.
        folders = [
            p if inside(self._root, os.path.dirname(p)) else os.path.dirname(p) for p in sources
        ]
        self._rules = [*rules, *paths.reading([*outermost(folders), self.for_template])]
        self._numbers = itertools.count()
        self._free: list[Slot] = []
        self._all: set[Slot] = set()
        self._clear(_remove_abandoned)

    def template_ruleset(self) -> Ruleset:
        return paths.ruleset(self._template_rules)

    def take(self) -> Slot:
        if self._free:
            return self._free.pop()
        slot = Slot(os.path.join(self._root, str(next(self._numbers))), self._rules)
        self._all.add(slot)
        return slot

    def give_back(self, slot: Slot) -> None:
        if slot.is_untouched():
            self._free.append(slot)
            return
        self._all.remove(slot)
        slot.ruleset.close()
        self._clear(lambda: scratch.remove(slot.folder))

    def is_backed_up(self) -> bool:
        """Whether calls leave files behind faster than they can be removed."""
        return len(self._clearing) >= _MOST_CLEARING

    def close(self) -> None:
        for thread in list(self._clearing):
            thread.join()
        for slot in self._all:
            slot.ruleset.close()
        with suppress(OSError):
            scratch.remove(self._root)
        os.close(self._lock)

    def _clear(self, remove: Callable[[], None]) -> None:
        """Removing can take seconds, and the template's thread has other calls to supervise."""

        def work() -> None:
            with suppress(OSError):
                remove()
            self._clearing.discard(thread)
            self._on_cleared()

        thread = threading.Thread(target=work, name="sandbox-clearing", daemon=True)
        self._clearing.add(thread)
        try:
            thread.start()
        except RuntimeError:  # the interpreter is exiting, or has no thread to spare
            work()


def _remove_abandoned() -> None:
    """The folders of hosts that were killed."""
    for root in glob.glob(scratch.pattern()):
        with suppress(OSError):
            lock = os.open(root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                # A root gets its "import" folder only once it is locked.
                if os.fstat(lock).st_uid == os.geteuid() and "import" in os.listdir(lock):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    scratch.remove(root)
            finally:
                os.close(lock)
