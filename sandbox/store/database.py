"""Connections and transactions. A subclass holds all that differs between the databases."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from sandbox import forks
from sandbox.errors import StoreError

PATIENCE = 10.0  # seconds to wait for a store that another writer has locked

Row = tuple[Any, ...]


class Sql(Protocol):
    """Runs one statement, with `?` for each parameter."""

    def __call__(self, statement: str, parameters: Sequence[object] = (), /) -> list[Row]: ...


class Statement(NamedTuple):
    sql: str
    parameters: Sequence[object] = ()


class Connection(Protocol):
    def run(self, statement: str, parameters: Sequence[object] = (), /) -> list[Row]: ...

    def close(self) -> None: ...


class Lane:
    """A connection, opened on first need and used by one thread at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.connection: Connection | None = None

    def drop(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()


class Database(ABC):
    failures: ClassVar[tuple[type[Exception], ...]]
    dialect: ClassVar[dict[str, str]]  # fills the gaps in the schema
    shared: ClassVar[bool]  # whether other machines, with heads of their own, may write

    name: str  # for messages: holds no password
    files: tuple[Path, ...]  # what no tool may reach; the last part may be a pattern
    key_file: Path
    head_file: Path

    def __init__(self) -> None:
        self.closed = False
        # Two lanes, so that a slow search never holds up a call.
        self._calls = Lane()
        self._searches = Lane()
        forks.register(self)

    @contextmanager
    def transaction(self, durable: bool = False) -> Iterator[Sql]:
        """One writer at a time, among all processes. A durable commit survives a power cut."""
        self._enter(self._calls)
        try:
            connection = self._connection(self._calls)
            try:
                self._begin(connection, durable)
                yield connection.run
                self._commit(connection)
            except BaseException:
                with suppress(*self.failures):
                    connection.run("ROLLBACK")
                raise
        except self.failures as error:
            raise self.failure(error) from error
        finally:
            self._calls.lock.release()

    def read(self, statement: str, parameters: Sequence[object] = (), /) -> list[Row]:
        """A short read on behalf of a call."""
        return self._run(self._calls, statement, parameters)

    def search(self, statement: str, parameters: Sequence[object] = (), /) -> list[Row]:
        return self._run(self._searches, statement, parameters)

    def close(self) -> None:
        self.closed = True
        for lane in (self._searches, self._calls):
            with lane.lock:
                lane.drop()

    def before_fork(self) -> None:
        """No transaction is under way, and no lock is held by another thread, when a host forks."""
        self._searches.lock.acquire()
        self._calls.lock.acquire()

    def after_fork(self, in_child: bool) -> None:
        self._calls.lock.release()
        self._searches.lock.release()

    def failure(self, cause: object) -> StoreError:
        return StoreError(f"The store {self.name} cannot be used: {' '.join(str(cause).split())}")

    @abstractmethod
    def tables(self) -> set[str]: ...

    @abstractmethod
    def prepare(self) -> None:
        """Make the place for a new store's tables."""

    @abstractmethod
    def owner_id(self) -> int:
        """A number that `is_alive` confirms to anyone for as long as this process lives."""

    @abstractmethod
    def is_alive(self, owner: int) -> bool: ...

    @abstractmethod
    def flush(self) -> None:
        """Make every commit so far survive a power cut."""

    @abstractmethod
    def index_damage(self) -> str | None:
        """What is wrong, if an index would hide a record from a search."""

    @abstractmethod
    def _connect(self) -> Connection: ...

    @abstractmethod
    def _begin(self, connection: Connection, durable: bool) -> None: ...

    def _commit(self, connection: Connection) -> None:
        connection.run("COMMIT")

    def _run(self, lane: Lane, statement: str, parameters: Sequence[object]) -> list[Row]:
        self._enter(lane)
        try:
            return self._connection(lane).run(statement, parameters)
        except self.failures as error:
            raise self.failure(error) from error
        finally:
            lane.lock.release()

    def _enter(self, lane: Lane) -> None:
        if not lane.lock.acquire(timeout=PATIENCE):
            raise self.failure(f"it has been busy for {PATIENCE:g} seconds")

    def _connection(self, lane: Lane) -> Connection:
        if lane.connection is None:
            if self.closed:
                raise self.failure("it has been closed")
            lane.connection = self._connect()
        return lane.connection
