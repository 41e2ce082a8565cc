"""The tables, and the steps from each format of the store to the next."""

from sandbox.errors import StoreError
from sandbox.store.database import Database, Sql

# SQLite uses a partial index only for a query that repeats its condition.
HAS_STATUS = "status <> '' AND status <> 'running'"
IS_RUN = "kind = 'run'"
IS_ALLOWANCE = "kind IN ('allowance', 'revocation')"

# To change the format, add a step at the end. A store's format is the number of steps it has had.
MIGRATIONS: list[tuple[str, ...]] = [
    (
        # The log. All that is ever displayed comes from here.
        """CREATE TABLE records (
            seq {integer} PRIMARY KEY, time {integer} NOT NULL, kind TEXT NOT NULL,
            run_id TEXT NOT NULL, call_id TEXT NOT NULL, tool TEXT NOT NULL, status TEXT NOT NULL,
            body TEXT NOT NULL, hash TEXT NOT NULL, seal TEXT NOT NULL)""",
        "CREATE INDEX records_by_run ON records (run_id, seq)",
        "CREATE INDEX records_by_call ON records (call_id, seq)",
        f"CREATE INDEX records_by_status ON records (status, seq) WHERE {HAS_STATUS}",
        f"CREATE INDEX records_by_tool ON records (tool, status, seq) WHERE {HAS_STATUS}",
        f"CREATE INDEX records_of_runs ON records (seq) WHERE {IS_RUN}",
        f"CREATE INDEX records_of_allowances ON records (run_id, seq) WHERE {IS_ALLOWANCE}",
        """CREATE TABLE checkpoints (
            seq {integer} PRIMARY KEY, key TEXT NOT NULL, hash TEXT NOT NULL,
            signature TEXT NOT NULL)""",
        "CREATE TABLE signer (key TEXT NOT NULL)",  # one row: the store's public key
        # Calls that have not ended. Each row points at its call's latest record.
        "CREATE TABLE running (seq {integer} PRIMARY KEY, owner {integer} NOT NULL)",
        """CREATE TABLE requests (
            call_id TEXT PRIMARY KEY, run_id TEXT NOT NULL, seq {integer} NOT NULL,
            status TEXT NOT NULL, expires {integer} NOT NULL, fingerprint TEXT NOT NULL,
            private TEXT NOT NULL, edited TEXT)""",
        "CREATE INDEX requests_by_run ON requests (run_id, fingerprint)",
        "CREATE INDEX requests_by_expiry ON requests (expires)",
        """CREATE TABLE spending (
            account TEXT NOT NULL, time {integer} NOT NULL, total TEXT NOT NULL,
            PRIMARY KEY (account, time)) {clustered}""",
        """CREATE TABLE contexts (
            pair TEXT NOT NULL, run_id TEXT NOT NULL, PRIMARY KEY (pair, run_id)) {clustered}""",
        """CREATE TABLE transcripts (
            run_id TEXT NOT NULL, position {integer} NOT NULL, items TEXT NOT NULL,
            PRIMARY KEY (run_id, position))""",
    ),
    (
        "ALTER TABLE spending ADD COLUMN clock {integer}",  # what the clock said at `time`
        # The stops in force, which outlive erasing and pruning. "*" stands for any run or tool.
        """CREATE TABLE stops (
            id TEXT PRIMARY KEY, run TEXT NOT NULL, tool TEXT NOT NULL, context TEXT NOT NULL)""",
        "CREATE INDEX stops_by_run ON stops (run)",
        f"CREATE INDEX records_by_time ON records (time) WHERE {HAS_STATUS}",
    ),
]


def migrate(database: Database, create: bool) -> None:
    tables = database.tables()
    if tables and not {"format", "records"} <= tables:
        raise StoreError(f"{database.name} is some other database, not a store. Choose a new path.")
    if not tables and not create:
        raise StoreError(f"There is no store at {database.name}. Check --store or SANDBOX_STORE.")
    if tables and _version(database, database.read) == len(MIGRATIONS):
        return
    database.prepare()
    with database.transaction(durable=True) as sql:
        sql("CREATE TABLE IF NOT EXISTS format (version INTEGER NOT NULL)")
        # Read again under the lock: another process may have been first.
        for step in MIGRATIONS[_version(database, sql) :]:
            for statement in step:
                sql(statement.format_map(database.dialect))
        sql("DELETE FROM format")
        sql("INSERT INTO format VALUES (?)", (len(MIGRATIONS),))


def _version(database: Database, sql: Sql) -> int:
    version: int = sql("SELECT coalesce(max(version), 0) FROM format")[0][0]
    if version > len(MIGRATIONS):
        raise StoreError(
            f"The store {database.name} has format {version}, and this version of the package"
            f" knows formats up to {len(MIGRATIONS)}. Upgrade toolcall-sandbox."
        )
    return version
