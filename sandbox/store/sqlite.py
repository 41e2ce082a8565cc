"""A store in one SQLite file, for the processes of one machine."""

import glob
import os
import sqlite3
import tempfile
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import ClassVar

from sandbox.errors import StoreError
from sandbox.store import database
from sandbox.store.database import Database, Row, SqlConnection, Statement, Unmet
from sandbox.store.liveness import Liveness

PAGE_SIZE = 2048  # a commit writes several whole pages, for a few hundred bytes
WAL_SIZE = 16_000_000  # bytes of write-ahead log past which it is folded into the database

# In place of RETURNING, which is slower, and newer than the SQLite of some systems.
_RETURNING = " -- gives its rowid"
_BEGIN = [Statement("BEGIN IMMEDIATE")]
_GONE = "its files were moved, replaced or deleted while it was open. Restart this program."


class _SqliteConnection:
    def __init__(self, uri: str) -> None:
        self.durable = False
        self.has_begun = False
        self._native = sqlite3.connect(
            uri,
            uri=True,
            timeout=database.PATIENCE,
            isolation_level=None,
            check_same_thread=False,
        )
        self._cursor = self._native.cursor()

    def run(self, statements: Sequence[Statement], /) -> list[list[Row]]:
        results, cursor = [], self._cursor
        for statement, parameters, required in statements:
            rows = cursor.execute(statement, parameters).fetchall()
            if required and not rows:
                raise Unmet
            results.append([(cursor.lastrowid,)] if statement.endswith(_RETURNING) else rows)
        return results

    def close(self) -> None:
        self._native.close()


class Sqlite(Database):
    failures = (sqlite3.Error, OSError)
    dialect: ClassVar = {
        "integer": "INTEGER",
        "clustered": "WITHOUT ROWID",
        "next_seq": "NULL",
        "returning": _RETURNING,
        **dict.fromkeys(("number_records", "number_on", "require_writer", "leases"), ""),
        "terms": "CREATE VIRTUAL TABLE terms"
        " USING fts5(text, content='', detail=none, columnsize=0, tokenize=ascii)",
        "index_terms": "",
        "add_terms": "INSERT INTO terms (rowid, text) VALUES (?, ?)",
        "remove_terms": "INSERT INTO terms (terms, rowid, text) VALUES ('delete', ?, ?)",
        "clear_terms": "INSERT INTO terms (terms) VALUES ('delete-all')",
        "find_terms": "SELECT rowid FROM terms WHERE terms MATCH replace(?, '''', '\"')"
        " AND rowid >= ? AND rowid < ? ORDER BY rowid DESC LIMIT ?",
        # Left to itself, a recent SQLite would read the index of statuses.
        "records_by_tool": "records INDEXED BY records_by_tool",
        "prefix": "*",
        "and": " AND ",
        "or": " OR ",
    }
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
        self.files = (*stores, path.with_name("*.db.key"), *([keys] if keys else []))
        self._liveness = Liveness(Path(f"{path}.live"))
        self._opened_files: list[int] = []  # as the calls' connection found them
        self._owner = 0
        self._wal = f"{path}-wal"
        self._copies = ExitStack()
        self._uri = f"{path.as_uri()}?mode=rw"
        if path.is_file() and not (os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)):
            self.read_only = True
            # With no write-ahead log nobody has it open, and SQLite would try to make one.
            mode = "mode=ro" if os.path.exists(self._wal) else "immutable=1"
            self._uri = f"{path.as_uri()}?{mode}"
        super().__init__()

    def close(self) -> None:
        super().close()
        self._owner = 0
        self._liveness.leave()
        self._copies.close()

    def tables(self) -> set[str]:
        if not self.path.exists():
            return set()
        return {row[0] for row in self.read("SELECT name FROM sqlite_master WHERE type = 'table'")}

    def prepare(self) -> None:
        if self.read_only:
            self._use_copy()
            return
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
        if not self._owner:
            if self.closed:
                raise self.failure("it has been closed")
            try:
                self._owner = self._liveness.enter()
            except OSError as error:
                raise self.failure(error) from error
        return self._owner

    def is_alive(self, owner: int) -> bool:
        return self._liveness.is_alive(owner)

    def settled(self) -> int:
        return int(self.read("SELECT coalesce(max(seq), 0) FROM records")[0][0])

    def compact(self, wipe: bool) -> None:
        # The index only notes a removal until its parts are merged. A step that finds nothing to
        # merge changes fewer than two rows.
        pages = -500
        while True:
            with self.one_of_many(()) as sql:
                [(before,)] = sql("SELECT total_changes()")
                sql("INSERT INTO terms (terms, rank) VALUES ('merge', ?)", (pages,))
                if sql("SELECT total_changes()")[0][0] - before < 2:
                    break
            pages = 500
        [(free,)], [(used,)] = self.read("PRAGMA freelist_count"), self.read("PRAGMA page_count")
        # Rows that moved between pages leave copies behind, which only a rewrite removes.
        if wipe or free > used / 10:
            self.search("VACUUM")
        deadline = time.monotonic() + 6 * database.PATIENCE
        while self._wal_is_in_use():
            if time.monotonic() > deadline:
                raise self.failure("a long read keeps its write-ahead log in use. Try again.")
            time.sleep(0.1)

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
            self._connection(self._searches).run([Statement("PRAGMA wal_checkpoint(PASSIVE)")])

    def _wal_is_in_use(self) -> bool:
        """Empties it if it can. It waits only briefly for readers, since calls wait for it."""
        with closing(sqlite3.connect(self._uri, uri=True, timeout=0.2)) as own:
            return bool(own.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])

    def _use_copy(self) -> None:
        """A read-only store of an older format is migrated in a private copy."""
        copy = Path(self._copies.enter_context(tempfile.TemporaryDirectory()), "store.db")
        with (
            closing(sqlite3.connect(self._uri, uri=True)) as source,
            closing(sqlite3.connect(copy)) as target,
        ):
            source.backup(target)
        self._calls.drop()
        self._uri = copy.as_uri()

    def _connect(self) -> SqlConnection:
        connection = _SqliteConnection(self._uri)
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
                connection.run([Statement(f"PRAGMA {setting}")])
        except BaseException:
            connection.close()
            raise
        return connection

    def _begin(
        self, connection: SqlConnection, durable: bool, locks: Collection[str] | None
    ) -> list[Statement]:
        own: _SqliteConnection = connection  # type: ignore[assignment]
        if own.durable != durable:
            own.run([Statement(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")])
            own.durable = durable
        own.run(_BEGIN)
        if not (own.has_begun or self.read_only):
            self._opened_files, own.has_begun = self._files(), True
        return []

    def check_in_place(self) -> None:
        # SQLite would go on writing to files that nobody can open any more.
        if self._files() != self._opened_files:
            raise self.failure(_GONE)

    def _begin_snapshot(self) -> list[Statement]:
        return [Statement("BEGIN")]

    def _files(self) -> list[int]:
        try:
            return [os.stat(self.name).st_ino, os.stat(self._wal).st_ino]
        except FileNotFoundError:
            raise self.failure(_GONE) from None

    def before_fork(self) -> None:
        super().before_fork()
        # A child would inherit SQLite's belief in locks that only the parent holds.
        for lane in self._lanes:
            lane.drop()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._owner = 0
            self._liveness.disown()
        super().after_fork(in_child)
