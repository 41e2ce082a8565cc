"""Connections and transactions. A subclass holds all that differs between the databases."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from sandbox import forks
from sandbox.errors import StoreError

PATIENCE = 10.0  # seconds to wait for a store that another writer has locked
MAX_BATCH = 256

Row = tuple[Any, ...]


class Sql(Protocol):
    """Runs one statement, with `?` for each parameter."""

    def __call__(self, statement: str, parameters: Sequence[object] = (), /) -> list[Row]: ...


class Statement(NamedTuple):
    sql: str
    parameters: Sequence[object] = ()
    required: bool = False  # if it gives no row, nothing after it runs, and `Unmet` is raised


class Unmet(Exception):
    """A required statement gave no row. Never leaves the package."""


COMMIT = Statement("COMMIT")


class SqlConnection(Protocol):
    def run(self, statements: Sequence[Statement], /) -> list[list[Row]]:
        """The rows of each statement, in one round trip."""

    def close(self) -> None: ...


class Transaction:
    """Call it to run one statement. `waiting` goes along with the next, to save a round trip."""

    def __init__(self, connection: SqlConnection, waiting: list[Statement]) -> None:
        self.waiting = waiting
        self.is_open = True
        self._connection = connection

    def __call__(self, statement: str, parameters: Sequence[object] = (), /) -> list[Row]:
        return self.all([Statement(statement, parameters)])[0]

    def all(self, statements: Sequence[Statement]) -> list[list[Row]]:
        if not self.waiting:
            return self._connection.run(statements)
        waiting, self.waiting = self.waiting, []
        return self._connection.run([*waiting, *statements])[len(waiting) :]

    def commit(self, statements: Sequence[Statement] = ()) -> list[list[Row]]:
        results = self.all([*statements, COMMIT])
        self.is_open = False
        return results


@dataclass(slots=True, eq=False)
class Job[T]:
    item: T
    result: Any = None
    error: BaseException | None = None
    done: bool = False


class Batcher[T]:
    """Lets threads share round trips and commits: one of them does the work of all that wait."""

    def __init__(self, work: Callable[[list[Job[T]]], None]) -> None:
        self._work = work
        self._lock = threading.Lock()
        self._finished = threading.Condition(self._lock)
        self._waiting: list[Job[T]] = []
        self._busy = False

    def run(self, item: T) -> Any:
        job = Job(item)
        self._waiting.append(job)
        while not job.done and (batch := self._take(job)):
            try:
                self._work(batch)
            except BaseException as error:
                is_interrupt = not isinstance(error, Exception)
                for each in batch:
                    if each.result is None and each.error is None:
                        each.error = StoreError("It was interrupted.") if is_interrupt else error
                if is_interrupt:
                    raise
            finally:
                self._release(batch)
        if job.error is not None:
            raise job.error
        return job.result

    def _take(self, job: Job[T]) -> list[Job[T]]:
        """The jobs that this thread is to do, or none once its own is done."""
        with self._lock:
            while self._busy and not job.done:
                self._finished.wait()
            if job.done:
                return []
            batch = self._waiting[:MAX_BATCH]
            del self._waiting[: len(batch)]
            self._busy = True
            return batch

    def _release(self, batch: list[Job[T]]) -> None:
        with self._lock:
            for job in batch:
                job.done = True
            self._busy = False
            if len(batch) > 1 or self._waiting:
                self._finished.notify_all()


class Lane:
    """A connection, opened on first need and used by one thread at a time."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.connection: SqlConnection | None = None

    def drop(self) -> None:
        connection, self.connection = self.connection, None
        if connection is not None:
            connection.close()


class Database(ABC):
    failures: ClassVar[tuple[type[Exception], ...]]
    dialect: ClassVar[dict[str, str]]  # the pieces of SQL that differ
    shared: ClassVar[bool]  # whether other machines, with heads of their own, may write

    name: str  # for messages: holds no password
    files: tuple[Path, ...]  # what no tool may reach; the last part may be a pattern
    key_file: Path
    head_file: Path
    read_only = False

    def __init__(self, *more: Lane) -> None:
        self.closed = False
        # Apart, so that a slow search or a verification never holds up a call.
        self._snapshots, self._searches, self._calls = Lane(), Lane(), Lane()
        self._lanes = (self._snapshots, self._searches, self._calls, *more)
        forks.register(self)

    @contextmanager
    def transaction(
        self, durable: bool = False, locks: Collection[str] | None = None
    ) -> Iterator[Transaction]:
        """Takes turns with all that name one of its `locks`, or by default with every other.

        SQLite has one lock for all. A durable commit survives a power cut.
        """
        self._enter(self._calls)
        try:
            connection = self._connection(self._calls)
            try:
                sql = Transaction(connection, self._begin(connection, durable, locks))
                yield sql
                if sql.is_open:
                    sql.commit()
            except BaseException:
                with suppress(*self.failures):
                    connection.run([Statement("ROLLBACK")])
                raise
        except self.failures as error:
            raise self.failure(error) from error
        finally:
            self._calls.lock.release()

    @contextmanager
    def one_of_many(self, locks: Collection[str]) -> Iterator[Transaction]:
        """A transaction of a long job. A pause follows it, since SQLite's lock has no queue."""
        with self.transaction(locks=locks) as sql:
            start = time.monotonic()
            yield sql
        time.sleep((time.monotonic() - start) / 3)

    @contextmanager
    def snapshot(self) -> Iterator[Sql]:
        """Reads one state of the store for as long as it takes, and holds up no writer."""
        with self._snapshots.lock:
            try:
                yield Transaction(self._connection(self._snapshots), self._begin_snapshot())
            except self.failures as error:
                raise self.failure(error) from error
            finally:
                self._snapshots.drop()

    def read(self, statement: str, parameters: Sequence[object] = (), /) -> list[Row]:
        """A short read on behalf of a call."""
        return self._run(self._calls, [Statement(statement, parameters)])[0]

    def search(self, statement: str, parameters: Sequence[object] = (), /) -> list[Row]:
        return self._run(self._searches, [Statement(statement, parameters)])[0]

    def close(self) -> None:
        self.closed = True
        for lane in self._lanes:
            with lane.lock:
                lane.drop()

    def before_fork(self) -> None:
        """No transaction is under way, and no lock is held by another thread, when a host forks."""
        for lane in self._lanes:
            lane.lock.acquire()

    def after_fork(self, in_child: bool) -> None:
        for lane in self._lanes:
            lane.lock.release()

    def failure(self, cause: object) -> StoreError:
        return StoreError(f"The store {self.name} cannot be used: {' '.join(str(cause).split())}")

    @abstractmethod
    def tables(self) -> set[str]: ...

    @abstractmethod
    def prepare(self) -> None:
        """Make the place for a new store's tables, or make an older store ready to be migrated."""

    @abstractmethod
    def owner_id(self) -> int:
        """A number that `is_alive` confirms to anyone for as long as this process lives."""

    @abstractmethod
    def is_alive(self, owner: int) -> bool: ...

    @abstractmethod
    def settled(self) -> int:
        """The number of a recent record, below which no other will ever appear."""

    @abstractmethod
    def check_in_place(self) -> None:
        """Within a transaction: raises if what it writes could not be found again."""

    @abstractmethod
    def flush(self) -> None:
        """Make every commit so far survive a power cut."""

    @abstractmethod
    def compact(self, wipe: bool) -> None:
        """Give back the space of removed rows. With `wipe`, however little it is."""

    @abstractmethod
    def index_damage(self) -> str | None:
        """What is wrong, if an index would hide a record from a search."""

    @abstractmethod
    def _connect(self) -> SqlConnection: ...

    @abstractmethod
    def _begin(
        self, connection: SqlConnection, durable: bool, locks: Collection[str] | None
    ) -> list[Statement]:
        """Begin a transaction, or give the statements that will."""

    @abstractmethod
    def _begin_snapshot(self) -> list[Statement]: ...

    def _run(self, lane: Lane, statements: Sequence[Statement]) -> list[list[Row]]:
        self._enter(lane)
        try:
            return self._connection(lane).run(statements)
        except self.failures as error:
            raise self.failure(error) from error
        finally:
            lane.lock.release()

    def _enter(self, lane: Lane) -> None:
        if not lane.lock.acquire(timeout=PATIENCE):
            raise self.failure(f"it has been busy for {PATIENCE:g} seconds")

    def _connection(self, lane: Lane) -> SqlConnection:
        if lane.connection is None:
            if self.closed:
                raise self.failure("it has been closed")
            lane.connection = self._connect()
        return lane.connection
