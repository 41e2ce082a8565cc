"""The head: what this machine last saw of the log. It is a file, so it shows a cut or a restore."""

import json
from pathlib import Path
from typing import NamedTuple

from sandbox.errors import StoreError
from sandbox.store.database import Sql
from sandbox.store.keys import Checkpoint, Keys
from sandbox.store.records import EVERY_RUN, NEVER, select, to_json

_HOLDS = (
    "SELECT 1 FROM records WHERE seq = ?"
    " AND (hash = ? OR EXISTS (SELECT 1 FROM checkpoints WHERE seq = ? AND hash = ?))"
)


class Mark(NamedTuple):
    """A record's number, with its own hash or its checkpoint's."""

    seq: int = 0
    hash: str = ""

    def is_in(self, sql: Sql) -> bool:
        return bool(sql(_HOLDS, self * 2))

    def is_kept(self, sql: Sql, keys: Keys | None) -> bool:
        """Whether the log still holds the record, or says why it does not."""
        return not self.seq or self.is_in(sql) or self.seq <= excused(sql, keys)


class Head(NamedTuple):
    written: Mark = Mark()  # the latest record that this machine wrote
    checkpoint: Checkpoint | None = None

    @property
    def signed(self) -> Mark:
        return Mark(self.checkpoint.seq, self.checkpoint.hash) if self.checkpoint else Mark()

    def lost(self, sql: Sql, keys: Keys | None) -> Mark | None:
        marks = sorted({self.written, self.signed}, reverse=True)
        return next((mark for mark in marks if not mark.is_kept(sql, keys)), None)

    def merged(self, other: Head) -> Head:
        later = self if self.signed >= other.signed else other
        return Head(max(self.written, other.written), later.checkpoint)

    def as_text(self) -> str:
        checkpoint = self.checkpoint and self.checkpoint._asdict()
        return to_json({"written": self.written, "checkpoint": checkpoint})


def read_head(path: Path) -> Head:
    """An empty one if there is no such file."""
    try:
        found = json.loads(path.read_bytes())
        if "written" not in found:  # format 1
            found = {"written": (found["seq"], found["hash"]), "checkpoint": found}
        seq, record_hash = found["written"]
        checkpoint = found["checkpoint"] and Checkpoint(**found["checkpoint"])
        checkpoint = checkpoint and checkpoint._replace(seq=int(checkpoint.seq))
        return Head(Mark(int(seq), str(record_hash)), checkpoint)
    except FileNotFoundError:
        return Head()
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise StoreError(f"The log's head {path} cannot be read: {error}") from error


def excused(sql: Sql, keys: Keys | None) -> int:
    """Up to which record the log has been pruned, or a person has accepted a loss.

    With no keys to check a seal, only a record that is under a checkpoint counts.
    """
    until = NEVER if keys else sql("SELECT coalesce(max(seq), 0) FROM checkpoints")[0][0]
    condition = "run_id = ? AND kind IN ('prune', 'restore') AND seq <= ?"
    found = select(sql, condition, EVERY_RUN, until)
    intact = (record for record in found if keys is None or keys.is_intact(sql, record))
    return max((record.details.through for record in intact), default=0)
