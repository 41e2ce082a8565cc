"""Opening a store, and appending to its log."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from sandbox import extras
from sandbox.errors import StoreError
from sandbox.forks import PerProcess
from sandbox.models import Charge, JsonObject
from sandbox.store import budgets, schema
from sandbox.store.database import Database, Sql, Statement
from sandbox.store.keys import Key, is_intact, is_kept, key_of, read_head
from sandbox.store.records import GENESIS, Entry, Record, digest, now, to_json
from sandbox.store.signer import Signer

_APPEND = "INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_LAST = "SELECT seq, hash FROM records ORDER BY seq DESC LIMIT 1"


class _Restored(StoreError):
    pass


class Check(NamedTuple):
    """If the query gives any row, the change is not made and `error` is raised."""

    sql: str
    parameters: Sequence[object]
    error: Exception | type[Exception]


@dataclass(slots=True)
class Change:
    """What one commit writes, all or nothing. Changes to one run take turns."""

    entries: Sequence[Entry]
    checks: Sequence[Check] = ()
    statements: Sequence[Statement] = ()  # run after the entries are appended
    durable: bool = False  # it survives a power cut
    charges: Sequence[Charge] = ()  # must fit their budgets
    spends: bool = True  # whether the charges are also taken
    records: Sequence[Record] = ()  # what the entries became, even if the commit then failed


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
        seq: int = 0,
    ) -> Record:
        [(last, previous)] = self.sql(_LAST) or [(0, GENESIS)]
        row = (seq or last + 1, now(), kind, run_id, call_id, tool, str(status), to_json(body))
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
        self.read = database.read
        self._key: Key | None = None
        self._signers = PerProcess(lambda: Signer(database, self.key))
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def protected(self) -> tuple[Path, ...]:
        """What must be hidden from every tool: this store, and the user's others."""
        files = self.database.files
        neighbours = (path.with_name("*.db.key") for path in files if path.suffix == ".key")
        return (*files, *neighbours, state_folder())

    @property
    def key(self) -> Key:
        if self._key is None:
            self._key = key_of(self.database)
        return self._key

    def prepare_to_write(self) -> None:
        """Fail at start-up, and not at the first call. The files to protect then all exist."""
        self._refuse_if_restored(self.read, reads_head=True)
        self.database.owner_id()
        head = self.database.head_file
        if not os.access(head.parent, os.W_OK):
            raise StoreError(f"The log's head {head} cannot be written. Make its folder writable.")

    def is_intact(self, record: Record) -> bool:
        return is_intact(self.read, self.key, record)

    def keyed_hash(self, text: str) -> str:
        """A hash that only holders of the store's key can compute. It never changes."""
        return self.key.seal(f"keyed {text}")

    def commit(self, change: Change) -> list[Record]:
        records = []
        with self.write(change.durable) as writer:
            for check in change.checks:
                if writer.sql(check.sql, check.parameters):
                    raise check.error
            run_id = change.entries[0].run_id if change.charges else ""
            spending, refusal = budgets.plan(writer.sql, run_id, change.charges)
            if refusal is None:
                change.records = records = [writer.append(*entry) for entry in change.entries]
                spending = [*change.statements, *(spending if change.spends else ())]
            for statement in spending:
                writer.sql(*statement)
        if refusal:
            raise refusal
        return records

    @contextmanager
    def write(self, durable: bool = False) -> Iterator[Writer]:
        key = self.key
        try:
            with self.database.transaction(durable) as sql:
                self._refuse_if_restored(sql, durable or not self.signer.written[0])
                writer = Writer(sql, key)
                yield writer
        except _Restored:
            self.sign()  # so that the head shows it to the machine's other processes
            raise
        self.wrote(writer)

    def wrote(self, writer: Writer) -> None:
        if writer.last is not None:
            self.signer.wrote(writer.last.seq, writer.last.hash)

    def _refuse_if_restored(self, sql: Sql, reads_head: bool) -> None:
        """The log must still hold what this process, and this machine, last wrote to it."""
        seq, record_hash = self.signer.written
        head = read_head(self.database.head_file) if reads_head else None
        if (seq and not is_kept(sql, self.key, seq, record_hash)) or (
            head and not head.fits(sql, self.key)
        ):
            raise _Restored(
                f"The store {self.name} has lost records that it once held, so no call may run."
                " If it was restored from a backup, run `sandbox store accept-restore`."
                " If not, run `sandbox audit verify`."
            )

    def retry(self, write: Callable[[], object]) -> None:
        if not self.database.closed:
            self.signer.retry(write)

    def sign(self) -> None:
        """Sign what this process has written now, and not within the next second."""
        if signer := self._signers.peek():
            signer.work()

    def close(self) -> None:
        atexit.unregister(self.close)
        if signer := self._signers.pop():
            signer.stop()
        self.database.close()

    @property
    def signer(self) -> Signer:
        return self._signers.get()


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
