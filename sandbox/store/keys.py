"""The signing key and the latest signed head. Both live outside the database."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from sandbox.errors import StoreError
from sandbox.store.database import Database, Sql
from sandbox.store.records import EVERY_RUN, GENESIS, Record, digest, select

_IS_TAKEN = "SELECT 1 FROM signer UNION ALL SELECT 1 FROM records LIMIT 1"


class Checkpoint(NamedTuple):
    """A signature on one record's hash, and through the chain on all records before it."""

    seq: int
    key: str  # the Ed25519 public key, in hex
    hash: str
    signature: str

    def message(self, purpose: str) -> bytes:
        # The purpose keeps a checkpoint from posing as the end of a shortened export.
        return f"toolcall-sandbox {purpose} {self.seq} {self.hash}".encode()

    def fits(self, sql: Sql, key: "Key | None") -> bool:
        return is_kept(sql, key, self.seq, self.hash)

    def is_genuine(self, purpose: str) -> bool:
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        try:
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.key))
            key.verify(bytes.fromhex(self.signature), self.message(purpose))
        except (InvalidSignature, ValueError, TypeError):
            return False
        return True


class Key:
    """Signs checkpoints, which anyone can check, and seals each record, which only it can check.

    A seal costs far less than a signature. It covers the records since the last checkpoint, and
    shows exactly where a recomputed chain begins.
    """

    def __init__(self, path: Path) -> None:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        try:
            seed = bytes.fromhex(path.read_text(encoding="ascii"))
            self._private = Ed25519PrivateKey.from_private_bytes(seed)
        except (OSError, ValueError) as error:
            raise StoreError(f"The log's key {path} cannot be used: {error}") from error
        self._sealer = hashlib.blake2s(key=seed, digest_size=16, person=b"seal")
        self.public = self._private.public_key().public_bytes_raw().hex()

    def seal(self, record_hash: str) -> str:
        sealer = self._sealer.copy()
        sealer.update(record_hash.encode())
        return sealer.hexdigest()

    def sign(self, seq: int, record_hash: str, purpose: str = "checkpoint") -> Checkpoint:
        unsigned = Checkpoint(seq, self.public, record_hash, "")
        return unsigned._replace(signature=self._private.sign(unsigned.message(purpose)).hex())


def is_kept(sql: Sql, key: Key | None, seq: int, record_hash: str) -> bool:
    """Whether the log still holds a record, or else a person has accepted that it is lost."""
    if sql("SELECT hash FROM records WHERE seq = ?", (seq,)) == [(record_hash,)]:
        return True
    return any(key is None or is_intact(sql, key, record) for record in restores(sql, seq))


def restores(sql: Sql, after: int) -> list[Record]:
    return select(sql, "run_id = ? AND kind = 'restore' AND seq > ?", EVERY_RUN, after)


def checkpoints(sql: Sql, until: int) -> Iterator[Checkpoint]:
    statement = "SELECT * FROM checkpoints WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT 500"
    after = 0
    while rows := sql(statement, (after, until)):
        yield from map(Checkpoint._make, rows)
        after = rows[-1][0]


def is_intact(sql: Sql, key: Key, record: Record) -> bool:
    """Whether one record fits its hash and its seal."""
    rows = sql("SELECT hash FROM records WHERE seq < ? ORDER BY seq DESC LIMIT 1", (record.seq,))
    if digest((rows[0][0] if rows else GENESIS) + record.line()) != record.hash:
        return False
    return record.seal == key.seal(record.hash)


def key_of(database: Database) -> Key:
    """A store has one key, on however many machines. The first to need it makes it."""
    path = database.key_file
    if not database.read(_IS_TAKEN):
        with database.transaction(durable=True) as sql:
            if not sql(_IS_TAKEN):  # another machine may have been first
                if not path.exists():
                    _create(path)
                sql("INSERT INTO signer VALUES (?)", (Key(path).public,))
    if not os.path.lexists(path):
        raise StoreError(
            f"The log's key {path} is missing. Copy {path.name} there from where the store was"
            " first used, or set SANDBOX_KEYS to a folder that holds it."
        )
    key = Key(path)
    # This row only catches a mix-up, before it spoils the log. Nothing is trusted on its word.
    if database.read("SELECT key FROM signer") != [(key.public,)]:
        raise StoreError(
            f"{path} is not the key of {database.name}. Copy {path.name} from where that store was"
            " first used into a folder of its own, and set SANDBOX_KEYS to the folder."
        )
    return key


def read_head(path: Path) -> Checkpoint | None:
    try:
        head = Checkpoint(**json.loads(path.read_bytes()))
        return head._replace(seq=int(head.seq))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError) as error:
        raise StoreError(f"The log's head {path} cannot be read: {error}") from error


@contextmanager
def staged(path: Path, text: str) -> Iterator[str]:
    """A private file beside `path`, complete and on the disk, ready to be put in its place."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.")
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            file.write(text + "\n")
            file.flush()
            os.fsync(descriptor)
        yield name
    finally:
        Path(name).unlink(missing_ok=True)


def _create(path: Path) -> None:
    # A link fails if the name exists, so no key is ever replaced.
    with staged(path, os.urandom(32).hex()) as name, suppress(FileExistsError):
        os.link(name, path)
    if sys.platform != "win32":  # records must not outlast their key in a power cut
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
