"""Opening a store, and appending to its log."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from sandbox import extras
from sandbox.errors import StoreError
from sandbox.models import JsonObject
from sandbox.store import schema
from sandbox.store.database import Database, Sql
from sandbox.store.keeper import Keeper
from sandbox.store.keys import Key, key_of
from sandbox.store.records import GENESIS, Record, digest, now, to_json

_APPEND = "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_LAST = "SELECT seq, time, hash FROM records ORDER BY seq DESC LIMIT 1"


class Writer:
    """One transaction."""

    def __init__(self, sql: Sql, key: Key) -> None:
        self.sql = sql
        self.last: Record | None = None
        self._key = key

    def append(
        self,
        kind: str,
        run_id: str,
        body: JsonObject,
        call_id: str = "",
        tool: str = "",
        status: str = "",
    ) -> Record:
        [(seq, time, previous)] = self.sql(_LAST) or [(0, 0, GENESIS)]
        clock = now()
        # Times never fall, so a search by time needs no index. A clock far behind is noted.
        if clock < time - 1_000_000:
            body = {**body, "clock": clock}
        row = (seq + 1, max(clock, time), kind, run_id, call_id, tool, str(status), to_json(body))
        self.last = record = Record(*row)
        record.hash = digest(previous + record.line())
        record.seal = self._key.seal(record.hash)
        self.sql(_APPEND, (*row, record.hash, record.seal))
        return record


class Store:
    """Thread-safe, and usable on both sides of a fork."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.name = database.name
        self._key: Key | None = None
        self._keepers: dict[int, Keeper] = {}
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def protected(self) -> tuple[Path, ...]:
        """What must be hidden from every tool."""
        return self.database.files

    @property
    def key(self) -> Key:
        if self._key is None:
            self._key = key_of(self.database)
        return self._key

    def prepare_to_write(self) -> None:
        """Fail at start-up, and not at the first call. The files to protect then all exist."""
        self._own_keeper()
        self.database.presence()
        head = self.database.head_file
        if not os.access(head.parent, os.W_OK):
            raise StoreError(f"The log's head {head} cannot be written. Make its folder writable.")

    def is_intact(self, record: Record) -> bool:
        """Whether one record fits its hash and its seal."""
        rows = self.database.read("SELECT hash FROM records WHERE seq = ?", (record.seq - 1,))
        if digest((rows[0][0] if rows else GENESIS) + record.line()) != record.hash:
            return False
        return record.seal == self.key.seal(record.hash)

    @contextmanager
    def write(self, durable: bool = False) -> Iterator[Writer]:
        key = self.key
        with self.database.transaction(durable) as sql:
            writer = Writer(sql, key)
            yield writer
        if writer.last is not None:
            self._own_keeper().wrote(writer.last.seq, writer.last.hash)

    def retry(self, write: Callable[[], object]) -> None:
        if not self.database.closed:
            self._own_keeper().retry(write)

    def sign(self) -> None:
        """Sign what this process has written now, and not within the next second."""
        if keeper := self._keepers.get(os.getpid()):
            keeper.work()

    def close(self) -> None:
        atexit.unregister(self.close)
        if keeper := self._keepers.pop(os.getpid(), None):
            keeper.stop()
        self.database.close()

    def _own_keeper(self) -> Keeper:
        # By process, since a child of a fork has neither the parent's thread nor its duties.
        pid = os.getpid()
        keeper = self._keepers.get(pid)
        return keeper or self._keepers.setdefault(pid, Keeper(self.database, self.key))


def open_store(location: str | os.PathLike[str] | None = None, *, create: bool = True) -> Store:
    """Opens a SQLite path or a PostgreSQL URL; else SANDBOX_STORE; else the state folder's."""
    database = _database(os.fspath(location or os.environ.get("SANDBOX_STORE", "")))
    try:
        schema.migrate(database, create)
    except BaseException as error:
        database.close()
        if isinstance(error, OSError):
            raise database.failure(error) from error
        raise
    return Store(database)


def _database(location: str) -> Database:
    folder = os.environ.get("SANDBOX_KEYS")
    keys = Path(folder).expanduser().resolve() if folder else None
    if location.startswith(("postgresql://", "postgres://")):
        try:
            from sandbox.store.postgres import Postgres
        except ImportError as error:
            raise StoreError(extras.advice("A PostgreSQL store", "postgres")) from error
        return Postgres(location, keys or state_folder())
    if "://" in location or location == ":memory:":
        raise StoreError("A store is the path of a SQLite file, or a postgresql:// URL.")
    from sandbox.store.sqlite import Sqlite

    return Sqlite(Path(location) if location else state_folder() / "store.db", keys)


def state_folder() -> Path:
    import platformdirs

    return platformdirs.user_state_path("toolcall-sandbox", appauthor=False).resolve()
