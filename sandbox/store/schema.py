"""The tables, and the steps from each format of the store to the next."""

from collections.abc import Callable

from sandbox.errors import StoreError
from sandbox.store.database import Database, Sql
from sandbox.store.keys import read_keys

# SQLite uses a partial index only for a query that repeats its condition.
HAS_STATUS = "status <> '' AND status <> 'running'"
IS_RUN = "kind = 'run'"
_ALLOWANCES = "kind IN ('allowance', 'revocation')"
IS_ALLOWANCE = f"{_ALLOWANCES} AND erased = ''"
# The records that give a right: tokens and the like, allowances, and what open requests stand on.
GIVE_RIGHTS = ("run_id = ''", IS_ALLOWANCE, "seq IN (SELECT seq FROM requests)")


def _encrypt_transcripts(database: Database, sql: Sql) -> None:
    """A machine without the key leaves them as they are, and they can still be read."""
    keys = read_keys(database.key_file) if database.key_file.is_file() else []
    if not keys or sql("SELECT key FROM signer") != [(keys[0].public,)]:
        return
    page = "SELECT * FROM transcripts WHERE (run_id, position) > (?, ?) ORDER BY 1, 2 LIMIT 100"
    update = "UPDATE transcripts SET items = ? WHERE run_id = ? AND position = ?"
    last = ("", 0)
    while rows := sql(page, last):
        for run_id, position, items in rows:
            sql(update, (keys[0].encrypt(items), *(last := (run_id, position))))


# To change the format, add a step at the end. A store's format is the number of steps it has had.
MIGRATIONS: list[tuple[str | Callable[[Database, Sql], None], ...]] = [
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
        f"CREATE INDEX records_of_allowances ON records (run_id, seq) WHERE {_ALLOWANCES}",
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
        # Records of format 1 have no writer. A program that still writes that format now fails.
        "ALTER TABLE records ADD COLUMN writer TEXT NOT NULL DEFAULT ''",
        "{require_writer}",
        "ALTER TABLE records ADD COLUMN number {integer} NOT NULL DEFAULT 0",
        "ALTER TABLE records ADD COLUMN salt TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE records ADD COLUMN erased TEXT NOT NULL DEFAULT ''",
        "{number_records}",
        "{number_on}",
        f"CREATE INDEX records_by_time ON records (time) WHERE {HAS_STATUS}",
        "ALTER TABLE signer ADD COLUMN restored INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE spending ADD COLUMN clock {integer}",  # what the clock said at `time`
        "ALTER TABLE spending ADD COLUMN lasts {integer}",  # the budget's window, or 0
        # The runs that may go on: those that are neither erased nor pruned.
        "CREATE TABLE runs (run_id TEXT PRIMARY KEY) {clustered}",
        f"INSERT INTO runs SELECT DISTINCT run_id FROM records WHERE {IS_RUN}",  # nosec B608
        # The stops in force, which outlive erasing and pruning. "*" stands for any run or tool.
        """CREATE TABLE stops (
            id TEXT PRIMARY KEY, run TEXT NOT NULL, tool TEXT NOT NULL, context TEXT NOT NULL)""",
        "CREATE INDEX stops_by_run ON stops (run)",
        "{leases}",
        # The index of text, and how far it reaches. Each removal from the log counts up `removals`.
        "{terms}",
        "{index_terms}",
        "CREATE TABLE indexing (seq {integer} NOT NULL, removals {integer} NOT NULL)",
        "INSERT INTO indexing VALUES (0, 0)",
        _encrypt_transcripts,
    ),
]

# What a backup holds, each with its key. The index of text is made again.
TABLES = {
    "records": "seq",
    "checkpoints": "seq",
    "signer": "key",
    "runs": "run_id",
    "running": "seq",
    "requests": "call_id",
    "spending": "account, time",
    "contexts": "pair, run_id",
    "transcripts": "run_id, position",
    "stops": "id",
}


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
                if callable(statement):
                    statement(database, sql)
                elif text := statement.format_map(database.dialect):
                    sql(text)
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
