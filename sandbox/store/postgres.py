"""A store in PostgreSQL, in the schema `sandbox`, for any number of machines."""

import hashlib
import os
import select
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import ClassVar, cast

import psycopg
from psycopg.conninfo import conninfo_to_dict

from sandbox.errors import StoreError
from sandbox.store import database
from sandbox.store.database import Connection, Database, Lane, Row
from sandbox.store.liveness import new_owner

# An advisory lock. Owners' numbers are locks too, and all smaller than this.
_WRITER = int.from_bytes(b"sandbox!")
_NETWORK = {"connect_timeout": 10, "keepalives_idle": 15, "keepalives_interval": 5}


@lru_cache(maxsize=256)
def _translated(statement: str) -> bytes:
    return statement.replace("?", "%s").encode()


class _Connection:
    def __init__(self, native: psycopg.Connection[Row]) -> None:
        self.native = native

    def run(self, statement: str, parameters: Sequence[object] = (), /) -> list[Row]:
        cursor = self.native.execute(_translated(statement), parameters or None)
        return [] if cursor.description is None else cursor.fetchall()

    def close(self) -> None:
        self.native.close()

    def is_lost(self) -> bool:
        """A server speaks to an idle connection only to end it."""
        if self.native.closed:
            return True
        if not hasattr(select, "poll"):
            return bool(select.select([self.native.fileno()], [], [], 0)[0])
        poll = select.poll()  # unlike select(), works for any descriptor's number
        poll.register(self.native.fileno(), select.POLLIN)
        return bool(poll.poll(0))


class Postgres(Database):
    failures = (psycopg.Error, OSError)
    dialect: ClassVar = {"integer": "BIGINT", "clustered": ""}
    shared = True

    def __init__(self, url: str, keys: Path) -> None:
        try:
            parts = conninfo_to_dict(url)
        except psycopg.Error:
            # Its message would repeat the password.
            raise StoreError(
                "The store's URL is malformed. Write postgresql://user:password@host:port/database."
            ) from None
        self._parts = {**_NETWORK, **parts, "client_encoding": "utf8"}
        host, port = parts.get("host", ""), parts.get("port", 5432)
        self.name = f"postgresql://{host}:{port}/{parts.get('dbname', parts.get('user', ''))}"
        place = hashlib.sha256(self.name.encode()).hexdigest()[:16]
        self.key_file = keys / "postgres.key"
        self.head_file = keys / f"postgres-{place}.head"
        self.files = (keys,)
        self._owner = new_owner()
        super().__init__()

    def tables(self) -> set[str]:
        rows = self.read("SELECT tablename FROM pg_tables WHERE schemaname = 'sandbox'")
        return {name for (name,) in rows}

    def prepare(self) -> None:
        with self.transaction() as sql:
            # Not IF NOT EXISTS, which takes the right to create one even when it does exist.
            if not sql("SELECT 1 FROM pg_namespace WHERE nspname = 'sandbox'"):
                sql("CREATE SCHEMA sandbox")

    def owner_id(self) -> int:
        return self._owner

    def is_alive(self, owner: int) -> bool:
        if owner == self._owner:
            return True
        return not self.read("SELECT pg_try_advisory_xact_lock(?)", (owner,))[0][0]

    def flush(self) -> None:
        """Every commit is durable already."""

    def index_damage(self) -> str | None:
        """None: SQL gives no way to part an index from its table."""
        return None

    def _connection(self, lane: Lane) -> Connection:
        if lane.connection is not None and cast(_Connection, lane.connection).is_lost():
            lane.drop()
        return super()._connection(lane)

    def _connect(self) -> Connection:
        connection = _Connection(psycopg.connect(autocommit=True, **self._parts))  # type: ignore[arg-type]
        patience = int(database.PATIENCE * 1000)
        try:
            # The timeouts free the locks of a replica that froze, or whose machine is gone.
            connection.run(
                "SET search_path = sandbox; SET synchronous_commit = on;"
                f"SET lock_timeout = {patience}; SET idle_session_timeout = 0;"
                f"SET idle_in_transaction_session_timeout = {3 * patience};"
                "SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5;"
                "SET plan_cache_mode = force_custom_plan;"
                f"SELECT pg_advisory_lock_shared({self._owner})"
            )
        except BaseException:
            connection.close()
            raise
        return connection

    def _begin(self, connection: Connection, durable: bool) -> None:
        connection.run(
            f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({_WRITER})"
        )

    def after_fork(self, in_child: bool) -> None:
        """The parent keeps its sessions: they show that its calls are still running."""
        if in_child:
            self._owner = new_owner()
        for lane in (self._calls, self._searches) if in_child else ():
            inherited = cast(_Connection | None, lane.connection)
            if inherited is not None and not inherited.native.closed:
                # Closing says goodbye to the server, which would end the parent's session.
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), inherited.native.fileno())
            lane.drop()
        super().after_fork(in_child)
