"""The store's slow work, kept off the callers' path: syncing, signing and indexing the log."""

import logging
import os
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from sandbox.errors import SandboxError
from sandbox.store.database import Database, Sql, Statement
from sandbox.store.head import Head, Mark, read_head
from sandbox.store.keys import Checkpoint, Key, Keys, staged
from sandbox.store.records import GENESIS, NEVER, advance

INTERVAL = 1.0  # seconds
MOST_SIGNED = 5_000  # records under one checkpoint
QUIET = 200  # records in an interval, below which there is time to index them
INDEXING = 0.03  # the share of this process's time that the index of text may take

ADD_CHECKPOINT = "INSERT INTO checkpoints VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING"
_UNSIGNED = "SELECT seq, writer, hash, seal FROM records WHERE seq > ? AND seq <= ? ORDER BY seq"
_IS_STILL_LAST = (
    "SELECT 1 FROM signer WHERE key = ? AND restored = 0"
    " AND NOT EXISTS (SELECT 1 FROM checkpoints WHERE seq > ?)"
)

log = logging.getLogger("sandbox.store")


class Signer:
    """Belongs to one process. Its thread runs only while there is work."""

    def __init__(self, database: Database, keys: Keys) -> None:
        # The writer sets `written`, and then calls `wake` if the signer is idle.
        self.written = Mark()
        self.is_idle = True
        self._database = database
        self._keys = keys
        self._lock = threading.Lock()
        self._working = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._seen: Checkpoint | None = None
        self._due = 0  # if another process signs this record in time, this one need not sign
        self._index_again = 0.0
        self._warned = False
        self._owed: deque[Callable[[], object]] = deque()

    def retry(self, write: Callable[[], object]) -> None:
        """Repeat a write that failed, until the store takes it."""
        self._owed.append(write)
        self.wake()

    def wake(self) -> None:
        with self._lock:
            if self.is_idle and not self._stopping.is_set():
                thread = threading.Thread(target=self._loop, name="sandbox-store", daemon=True)
                try:
                    thread.start()
                    self._thread, self.is_idle, self._due = thread, False, self.written.seq
                except RuntimeError as error:  # the commit stands; the next one tries again
                    log.warning("The log's signing has to wait: %s", error)

    def work(self, at_once: bool = True, everything: bool = False) -> None:
        with self._working:
            while self._owed:
                self._owed[0]()
                self._owed.popleft()
            if everything or self._is_behind():
                try:
                    self._sign(at_once)
                finally:
                    self.save_head()

    def save_head(self) -> None:
        path, own = self._database.head_file, Head(self.written, self._seen)
        self._database.flush()  # first, so that a power cut cannot leave the head ahead
        head = read_head(path)
        # Such a head is the evidence, so it stays. And a loss that this process sees becomes one.
        while not head.lost(self._database.read, self._keys):
            new = own if own.lost(self._database.read, self._keys) else head.merged(own)
            # The lock keeps the machine's other processes off the file.
            with (
                staged(path, new.as_text()) as name,
                self._database.transaction(locks=[f"head {socket.gethostname()}"]) as sql,
            ):
                sql("SELECT 1")
                before, head = head, read_head(path)
                if head == before:
                    os.replace(name, path)
                    return

    def stop(self) -> None:
        self._stopping.set()
        if (thread := self._thread) is not None:
            thread.join()
        self._try(self.work)

    def _is_behind(self) -> bool:
        return self.written.seq > (self._seen.seq if self._seen else 0)

    def _loop(self) -> None:
        start = self.written.seq
        while not self._stopping.wait(INTERVAL):
            self._try(lambda: self.work(at_once=False))
            if self.written.seq - start < QUIET:
                self._try(self._index)
            start = self.written.seq
            with self._lock:
                self.is_idle = True  # before the check, so that no wake is missed
                if not (self._owed or (self._is_behind() and not self._warned)):
                    return
                self.is_idle = False

    def _index(self) -> None:
        from sandbox.store import fulltext

        if (start := time.monotonic()) >= self._index_again:
            fulltext.catch_up(self._database, INDEXING * INTERVAL / 2)
            self._index_again = start + (time.monotonic() - start) / INDEXING

    def _try(self, work: Callable[[], object]) -> None:
        try:
            work()
        except (SandboxError, OSError) as error:
            log.error("The log could not be brought up to date: %s", error)

    def _sign(self, at_once: bool) -> None:
        """Any process can sign for all, since each record has its seal."""
        database, keys, end = self._database, self._keys, 0
        heads = {read_head(database.head_file), Head(self.written, self._seen)}
        if any(head.lost(database.read, keys) for head in heads):
            self._warn(f"The log no longer fits its head {database.head_file}.")
            return
        while True:
            last = last_checkpoint(database.read)
            if last and last.key != keys.current.public:
                keys.reload()
                last = last_checkpoint(database.read)
            if last and not (last.key == keys.current.public and last.is_genuine()):
                self._warn("The log's last checkpoint is forged.")
                return
            self._seen, self._warned, signed = last, False, last.seq if last else 0
            if not (at_once or end) and signed >= self._due:
                self._due = signed + 1
                return
            if not database.head_file.exists():
                self.save_head()  # a log with a checkpoint and no head fails to verify
            end = end or database.settled()
            if signed >= end or not self._extend(last, end):
                self._due = signed + 1
                return

    def _extend(self, last: Checkpoint | None, end: int) -> bool:
        """False if there is nothing to sign."""
        key = self._keys.current
        if (new := next_checkpoint(self._database.search, key, last, end)) is None:
            return False
        with self._database.transaction(locks=()) as sql:
            if sql(_IS_STILL_LAST, (key.public, last.seq if last else 0)):
                sql.commit([Statement(ADD_CHECKPOINT, new)])
                return True
        return last_checkpoint(self._database.read) != last

    def _warn(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            log.error("%s Run `sandbox audit verify`.", problem)


def last_checkpoint(sql: Sql, until: int = NEVER) -> Checkpoint | None:
    rows = sql("SELECT * FROM checkpoints WHERE seq <= ? ORDER BY seq DESC LIMIT 1", (until,))
    return Checkpoint(*rows[0]) if rows else None


def checkpoints(sql: Sql, after: int) -> Iterator[Checkpoint]:
    while rows := sql("SELECT * FROM checkpoints WHERE seq > ? ORDER BY seq LIMIT 500", (after,)):
        yield from map(Checkpoint._make, rows)
        after = rows[-1][0]


def next_checkpoint(sql: Sql, key: Key, last: Checkpoint | None, end: int) -> Checkpoint | None:
    """It leaves out a record that the key did not seal, which `verify` then finds."""
    start, log_hash = (last.seq, last.hash) if last else (0, GENESIS)
    signed = 0
    while not signed and (rows := sql(f"{_UNSIGNED} LIMIT {MOST_SIGNED}", (start, end))):
        for start, writer, record_hash, seal in rows:
            if seal == key.seal(str(record_hash)):
                signed, log_hash = start, advance(log_hash, start, writer, record_hash)
    return key.sign(signed, log_hash) if signed else None
