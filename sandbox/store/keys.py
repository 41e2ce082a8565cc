"""The store's keys, which live outside the database, and what they sign."""

import base64
import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sandbox.errors import StoreError
from sandbox.store.database import Database, Sql
from sandbox.store.records import Record, digest, hash_before

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_IS_TAKEN = "SELECT 1 FROM signer UNION ALL SELECT 1 FROM records LIMIT 1"


class Checkpoint(NamedTuple):
    """A signature on the log's hash after one record, and so on all records up to it."""

    seq: int
    key: str  # the Ed25519 public key, in hex
    hash: str
    signature: str

    def message(self, purpose: str) -> bytes:
        # The purpose keeps a checkpoint from posing as the end of a shortened export.
        return f"toolcall-sandbox {purpose} {self.seq} {self.hash}".encode()

    def is_genuine(self, purpose: str = "checkpoint") -> bool:
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        try:
            key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.key))
            key.verify(bytes.fromhex(self.signature), self.message(purpose))
        except InvalidSignature, ValueError, TypeError:
            return False
        return True


class Key:
    """Signs checkpoints, which anyone can check, and seals each record, which only it can check.

    A seal costs far less than a signature, and covers a record until its checkpoint comes.
    """

    def __init__(self, seed: bytes) -> None:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        self._seed = seed
        self._private = Ed25519PrivateKey.from_private_bytes(seed)
        self._sealer = hashlib.blake2s(key=seed, digest_size=16, person=b"seal")
        self.public = self._private.public_key().public_bytes_raw().hex()

    def seal(self, record_hash: str) -> str:
        sealer = self._sealer.copy()
        sealer.update(record_hash.encode())
        return sealer.hexdigest()

    def sign(self, seq: int, log_hash: str, purpose: str = "checkpoint") -> Checkpoint:
        unsigned = Checkpoint(seq, self.public, log_hash, "")
        return unsigned._replace(signature=self._private.sign(unsigned.message(purpose)).hex())

    def sign_remains(self, record: Record, previous: str) -> str:
        """For `erased`, in a record whose hash cannot be computed from what remains of it."""
        return self.public + self.sign(record.seq, _remains(record, previous), "remains").signature

    def encrypt(self, text: str) -> str:
        nonce = os.urandom(16)
        data = self._cipher(nonce).encrypt(bytes(12), text.encode(), None)
        return base64.b64encode(nonce + data).decode()

    def decrypt(self, text: str) -> str | None:
        from cryptography.exceptions import InvalidTag

        try:
            data = base64.b64decode(text)
            return self._cipher(data[:16]).decrypt(bytes(12), data[16:], None).decode()
        except InvalidTag, ValueError:
            return None

    def _cipher(self, nonce: bytes) -> AESGCM:
        """A key for one message, since a fleet may send more than one key of AES-GCM allows."""
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(hashlib.blake2s(nonce, key=self._seed, person=b"encrypt").digest())


def signed_remains(record: Record, previous: str) -> Checkpoint:
    """The signature that `Key.sign_remains` made."""
    key, signature = record.erased[:64], record.erased[64:]
    return Checkpoint(record.seq, key, _remains(record, previous), signature)


def _remains(record: Record, previous: str) -> str:
    return digest(f"{previous} {record.hash} {replace(record, erased='-').line()}")


class Keys:
    """A store has one key in force, on however many machines, and keeps those before it."""

    def __init__(self, database: Database) -> None:
        """The first machine to need the key makes it."""
        path = database.key_file
        if not database.read(_IS_TAKEN):
            with database.transaction(durable=True) as sql:
                if not sql(_IS_TAKEN):  # another machine may have been first
                    if not path.exists():
                        _create(path)
                    sql("INSERT INTO signer VALUES (?, 0)", (read_keys(path)[0].public,))
        self._database = database
        self.reload()

    def reload(self) -> None:
        path, name = self._database.key_file, self._database.name
        # This row only catches a mix-up, before it spoils the log. Nothing is trusted on its word.
        rows = self._database.read("SELECT key FROM signer")
        if not os.path.lexists(path):
            raise StoreError(
                f"The log's key {path} is missing. Copy {path.name} there from where the store was"
                " first used, or set SANDBOX_KEYS to a folder that holds it."
            )
        keys = read_keys(path)
        current = next((key for key in keys if rows == [(key.public,)]), None)
        if current is None:
            raise StoreError(
                f"{path} is not the key of {name}. Copy {path.name} from where that store was"
                " first used, or its key last rotated. Each store needs a folder of its own for"
                " that file, which SANDBOX_KEYS names."
            )
        self.all, self.current = keys, current

    def since(self, public: str) -> list[Key]:
        """This key, and those after it."""
        if public not in (key.public for key in self.all):
            self._read_again()
        return list(dropwhile(lambda key: key.public != public, self.all))

    def sealed(self, record: Record, since: str = "") -> bool:
        """Whether the seal is that of the key `since` or a later one; by default, of any."""
        for _ in range(2):
            keys = dropwhile(lambda key: since not in ("", key.public), self.all)
            if any(record.seal == key.seal(record.hash) for key in keys):
                return True
            self._read_again()
        return False

    def is_intact(self, sql: Sql, record: Record) -> bool:
        """Whether one record has its content, and fits its hash and its seal."""
        try:
            computed = record.computed_hash("" if record.writer else hash_before(sql, record))
        except TypeError, ValueError:
            return False
        return not record.erased and computed == record.hash and self.sealed(record)

    def decrypt(self, text: str) -> str | None:
        if text.startswith(("[", "{")):  # format 1 stored its JSON in clear
            return text
        for _ in range(2):
            for key in reversed(self.all):
                if (clear := key.decrypt(text)) is not None:
                    return clear
            self._read_again()
        return None

    def _read_again(self) -> None:
        """Another process may have rotated the key."""
        self.all = read_keys(self._database.key_file)


def read_keys(path: Path) -> list[Key]:
    """The file has a line for each key, oldest first."""
    try:
        lines = path.read_text(encoding="ascii").split() or [""]
        return [Key(bytes.fromhex(line)) for line in lines]
    except (OSError, ValueError) as error:
        raise StoreError(f"The log's key {path} cannot be used: {error}") from error


def add_key(path: Path) -> None:
    path = path.resolve()
    try:
        lines = [*path.read_text(encoding="ascii").split(), os.urandom(32).hex()]
        with staged(path, "\n".join(lines)) as name:
            os.replace(name, path)
        _sync_folder(path)
    except OSError as error:
        raise StoreError(f"The log's key {path} cannot be replaced: {error.strerror}.") from None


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
    _sync_folder(path)


def _sync_folder(path: Path) -> None:
    """Records must not outlast their key in a power cut."""
    if sys.platform != "win32":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
