"""Opening a store."""

import atexit
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Self

from sandbox import extras
from sandbox.errors import StoreError
from sandbox.store import schema
from sandbox.store.database import Database
from sandbox.store.head import read_head
from sandbox.store.keys import Key, Keys
from sandbox.store.records import Record, select
from sandbox.store.signer import Signer
from sandbox.store.writer import Change, Writer


class Store:
    """Thread-safe, and usable on both sides of a fork. Reading it needs no key."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.name = database.name
        self.read = database.read
        self.commit: Callable[[Change], list[Record]] = lambda change: self.writer.commit(change)
        self._keys: Keys | None = None
        self._writer: Writer | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def protected(self) -> tuple[Path, ...]:
        """What must be hidden from every tool: this store, and the user's others."""
        return (*self.database.files, state_folder())

    @property
    def keys(self) -> Keys:
        if self._keys is None:
            self._keys = Keys(self.database)
        return self._keys

    @property
    def key(self) -> Key:
        """The key in force."""
        return self.keys.current

    @property
    def writer(self) -> Writer:
        if self.database.read_only:
            raise self.database.failure("it is read-only")
        with self._lock:
            if self._writer is None:
                self._writer = Writer(self.database, self.keys)
                self.commit = self._writer.commit
            return self._writer

    @property
    def signer(self) -> Signer:
        return (self._writer or self.writer).signer

    def prepare_to_write(self) -> None:
        """Fail at start-up, and not at the first call. The files to protect then all exist."""
        self.writer.refuse_if_restored()
        self.database.owner_id()
        head = self.database.head_file
        if not os.access(head.parent, os.W_OK):
            raise StoreError(f"The log's head {head} cannot be written. Make its folder writable.")

    def is_intact(self, record: Record) -> bool:
        """A key that has been rotated out vouches for no record that gives a right."""
        keys = self.keys
        if not keys.is_intact(self.read, record):
            return False
        # The head names the key too, since the database could be made to name an older one.
        signed = read_head(self.database.head_file).checkpoint
        newest = {keys.current.public, signed.key if signed else ""}
        if all(keys.sealed(record, since) for since in newest):
            return True
        return not select(self.read, f"seq = ? AND ({' OR '.join(schema.GIVE_RIGHTS)})", record.seq)

    def keyed_hash(self, text: str) -> str:
        """A hash that only holders of the store's key can compute. It outlasts a rotation."""
        return self.keys.all[0].seal(f"keyed {text}")

    def encrypt(self, text: str) -> str:
        """For JSON that holds sensitive values, which no file of the database may show."""
        return self.key.encrypt(text)

    def decrypt(self, text: str) -> str | None:
        """None if it was altered."""
        return self.keys.decrypt(text)

    def sign(self) -> None:
        """Sign what this process has written now, and not within the next second."""
        if self._writer:
            self._writer.signer.work()

    def sign_all(self) -> None:
        """Also what other processes have written, and have not signed yet."""
        self.signer.work(everything=True)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._writer and not self.database.closed:
            self._writer.signer.stop()
        self.database.close()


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
