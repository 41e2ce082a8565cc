"""A store in one SQLite file, for the processes of one machine."""

import glob
import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, cast

from sandbox.errors import StoreError
from sandbox.store import database
from sandbox.store.database import Connection, Database, Row
from sandbox.store.liveness import Liveness

PAGE_SIZE = 2048  # a commit writes several whole pages, for a few hundred bytes
WAL_SIZE = 16_000_000  # bytes of write-ahead log past which it is folded into the database

_GONE = "its files were moved, replaced or deleted while it was open. Restart this program."


class _Connection:
    def __init__(self, path: Path) -> None:
        self.durable = False
        self.files: list[int] = []
        self._native = sqlite3.connect(
            f"{path.as_uri()}?mode=rw",
            uri=True,
            timeout=database.PATIENCE,
            isolation_level=None,
            check_same_thread=False,
        )
        self._cursor = self._native.cursor()

    def run(self, statement: str, parameters: Sequence[object] = (), /) -> list[Row]:
        return self._cursor.execute(statement, parameters).fetchall()

    def close(self) -> None:
        self._native.close()


class Sqlite(Database):
    failures = (sqlite3.Error, OSError)
    dialect: ClassVar = {"integer": "INTEGER", "clustered": "WITHOUT ROWID"}
    shared = False

    def __init__(self, path: Path, keys: Path | None) -> None:
        self.path = path = path.expanduser().resolve()
        self.name = str(path)
        self.key_file = (keys or path.parent) / f"{path.name}.key"
        self.head_file = self.key_file.with_suffix(".head")
        # Other stores in this folder are known by their heads, or their folders of live processes.
        marks = (*path.parent.glob("*.live"), *path.parent.glob("*.head"))
        names = {path.name, *(mark.stem for mark in marks if mark.with_suffix("").is_file())}
        stores = [path.with_name(f"{glob.escape(name)}*") for name in sorted(names)]
        self.files = (*stores, *([keys] if keys else []))
        self._liveness = Liveness(Path(f"{path}.live"))
        self._wal = f"{path}-wal"
        super().__init__()

    def close(self) -> None:
        super().close()
        self._liveness.leave()

    def tables(self) -> set[str]:
        if not self.path.exists():
            return set()
        return {row[0] for row in self.read("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def prepare(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Exclusive, since closing a file that SQLite has open would release SQLite's locks.
        with suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        self.path.chmod(0o600)  # SQLite gives its other files the same mode
        deadline = time.monotonic() + database.PATIENCE
        while True:
            try:
                self.read("PRAGMA journal_mode = WAL")
                return
            except StoreError as error:
                # This one statement does not wait for a process that is doing the same.
                if "locked" not in str(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)

    def owner_id(self) -> int:
        if self.closed:
            raise self.failure("it has been closed")
        try:
            return self._liveness.enter()
        except OSError as error:
            raise self.failure(error) from error

    def is_alive(self, owner: int) -> bool:
        return self._liveness.is_alive(owner)

    def flush(self) -> None:
        # Syncing the file from outside takes no lock, so no call waits for the disk.
        with suppress(FileNotFoundError), open(self._wal, "r+b") as wal:
            os.fsync(wal.fileno())
            if os.fstat(wal.fileno()).st_size > WAL_SIZE:
                self._fold_wal()

    def index_damage(self) -> str | None:
        [(finding,), *_] = self.search("PRAGMA integrity_check(records)")
        return None if finding == "ok" else str(finding)

    def _fold_wal(self) -> None:
        # Under the writers' lock. The log starts over only once all of it is folded; and some
        # versions of SQLite can lose a commit that starts it over while a checkpoint begins.
        with self._searches.lock, self.transaction():
            self._connection(self._searches).run("PRAGMA wal_checkpoint(PASSIVE)")

    def _connect(self) -> Connection:
        connection = _Connection(self.path)
        try:
            for setting in (
                f"page_size = {PAGE_SIZE}",
                "synchronous = NORMAL",
                "fullfsync = ON",
                "secure_delete = ON",
                f"journal_size_limit = {WAL_SIZE}",
                # `flush` folds the log in the background. This is for a writer that outruns it.
                f"wal_autocheckpoint = {16 * WAL_SIZE // PAGE_SIZE}",
            ):
                connection.run(f"PRAGMA {setting}")
        except BaseException:
            connection.close()
            raise
        return connection

    def _begin(self, connection: Connection, durable: bool) -> None:
        own = cast(_Connection, connection)
        if own.durable != durable:
            own.run(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            own.durable = durable
        own.run("BEGIN IMMEDIATE")
        own.files = own.files or self._files()

    def _commit(self, connection: Connection) -> None:
        # SQLite would go on writing to files that nobody can open any more.
        if self._files() != cast(_Connection, connection).files:
            raise self.failure(_GONE)
        connection.run("COMMIT")

    def _files(self) -> list[int]:
        try:
            return [os.stat(self.name).st_ino, os.stat(self._wal).st_ino]
        except FileNotFoundError:
            raise self.failure(_GONE) from None

    def before_fork(self) -> None:
        super().before_fork()
        # A child would inherit SQLite's belief in locks that only the parent holds.
        self._searches.drop()
        self._calls.drop()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._liveness.disown()
        super().after_fork(in_child)
