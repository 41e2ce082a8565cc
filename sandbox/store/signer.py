"""The store's slow work, kept off the callers' path: syncing the disk and signing the log."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable

from sandbox.errors import SandboxError
from sandbox.store.database import Database
from sandbox.store.keys import Checkpoint, Key, read_head, staged
from sandbox.store.records import to_json

INTERVAL = 1.0  # seconds

log = logging.getLogger("sandbox.store")


class Signer:
    """Belongs to one process. Its thread runs only while there is work."""

    def __init__(self, database: Database, key: Key) -> None:
        self._database = database
        self._key = key
        self._lock = threading.Lock()
        self._working = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        # What this process wrote is signed, not whatever the database holds by then.
        self.written = self._signed = (0, "")
        self._warned = False
        self._owed: deque[Callable[[], object]] = deque()

    def wrote(self, seq: int, record_hash: str) -> None:
        with self._lock:
            self.written = max(self.written, (seq, record_hash))
            self._wake()

    def retry(self, write: Callable[[], object]) -> None:
        """Repeat a write that failed, until the store takes it."""
        with self._lock:
            self._owed.append(write)
            self._wake()

    def work(self) -> None:
        with self._working:
            while self._owed:
                self._owed[0]()
                self._owed.popleft()
            written = self.written
            if written != self._signed:
                # First, so that a power cut cannot leave the head ahead of the records.
                self._database.flush()
                self._publish(self._key.sign(*written))
                self._signed = written

    def stop(self) -> None:
        self._stopping.set()
        if (thread := self._thread) is not None:
            thread.join()
        self._try_work()

    def _wake(self) -> None:
        if self._thread is None and not self._stopping.is_set():
            thread = threading.Thread(target=self._loop, name="sandbox-store", daemon=True)
            try:
                thread.start()
                self._thread = thread
            except RuntimeError as error:  # the commit stands; the next one tries again
                log.warning("The log's signing has to wait: %s", error)

    def _loop(self) -> None:
        while not self._stopping.wait(INTERVAL):
            with self._lock:
                if self.written == self._signed and not self._owed:
                    self._thread = None
                    return
            self._try_work()

    def _try_work(self) -> None:
        try:
            self.work()
        except (SandboxError, OSError) as error:
            log.error("The log could not be brought up to date: %s", error)

    def _publish(self, checkpoint: Checkpoint) -> None:
        path = self._database.head_file
        with (
            staged(path, to_json(checkpoint._asdict())) as new_head,
            self._database.transaction() as sql,  # also keeps other processes off the head
        ):
            if sql("SELECT 1 FROM records WHERE seq = ? AND hash = ?", checkpoint[:3:2]):
                sql(
                    "INSERT INTO checkpoints VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", checkpoint
                )
            head = read_head(path)
            # A head that no longer fits is the evidence, so it stays.
            fits = head is None or head.fits(sql, self._key)
            if fits and (head is None or head.seq < checkpoint.seq):
                os.replace(new_head, path)
        if not fits and not self._warned:
            self._warned = True
            log.error("The log no longer fits its head %s. Run `sandbox audit verify`.", path)
