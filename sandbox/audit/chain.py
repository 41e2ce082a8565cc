"""Checks records and checkpoints in order, wherever they come from."""

import re
from dataclasses import dataclass

from sandbox.errors import AuditError
from sandbox.store.keys import Checkpoint, Key
from sandbox.store.records import GENESIS, digest

_RESTORE = re.compile(r'{"seq":\d+,"time":\d+,"kind":"restore",')


class Broken(AuditError):
    def __init__(self, seq: int | None, problem: str) -> None:
        super().__init__(problem)
        self.seq = seq


@dataclass
class Chain:
    """Raises `Broken` at the first record that cannot be trusted."""

    public: str = ""  # the key that checks the signatures
    key: Key | None = None  # checks the seals
    seq: int = 0
    hash: str = GENESIS
    signed: int = 0  # the last record under a signature
    count: int = 0
    count_signed: int = 0

    def add(self, seq: int, line: str, claimed: str, seal: str = "") -> None:
        # 1. The numbers have no gaps, but for the one that a restore leaves.
        if seq > self.seq and _RESTORE.match(line):
            pass
        elif seq > self.seq + 1:
            gone = (
                f"Record {seq - 1} is"
                if seq == self.seq + 2
                else f"Records {self.seq + 1} to {seq - 1} are"
            )
            raise Broken(self.seq + 1, f"{gone} missing, or out of order.")
        elif seq != self.seq + 1:
            raise Broken(seq, f"Record {seq} is out of place: it was inserted, or moved.")
        # 2. The hash covers the record, and the hash before it.
        if digest(self.hash + line) != claimed:
            raise Broken(
                seq, f"Record {seq} does not fit its hash: it was edited, moved or inserted."
            )
        # 3. The seal shows that the holder of the key wrote it.
        if self.key and seal != self.key.seal(claimed):
            raise Broken(seq, f"Record {seq} was written, or its hash recomputed, without the key.")
        self.seq, self.hash, self.count = seq, claimed, self.count + 1

    def confirm(self, checkpoint: Checkpoint, purpose: str = "checkpoint") -> None:
        """Call it right after the checkpoint's record, or at the end if there is no such record."""
        # 4. A checkpoint is signed, and names a record that exists with that very hash.
        if checkpoint.key != self.public:
            raise Broken(
                self.signed + 1,
                f"Record {checkpoint.seq} is signed by another key, {checkpoint.key!s:.64}.",
            )
        if not checkpoint.is_genuine(purpose):
            raise Broken(
                self.signed + 1,
                f"The signature on records {self.signed + 1} to {checkpoint.seq} is forged.",
            )
        if checkpoint.seq > self.seq:
            raise Broken(
                self.seq + 1,
                f"The log was cut: it ends before record {self.seq + 1}, and was signed up to"
                f" record {checkpoint.seq}.",
            )
        if (checkpoint.seq, checkpoint.hash) != (self.seq, self.hash):
            first = min(self.signed + 1, checkpoint.seq)
            raise Broken(
                first,
                f"Records {first} to {checkpoint.seq} are not the ones that were signed: the chain"
                " was recomputed from one of them on.",
            )
        self.signed, self.count_signed = self.seq, self.count
