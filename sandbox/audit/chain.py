"""Checks records and checkpoints in order, wherever they come from."""

from collections.abc import Collection
from dataclasses import dataclass, field

from sandbox.errors import AuditError
from sandbox.store.keys import Checkpoint, Keys, signed_remains
from sandbox.store.records import GENESIS, NEVER, Record, advance

MOST_WRITERS = 20_000  # whose counts are kept in memory


class Broken(AuditError):
    def __init__(self, seq: int | None, problem: str) -> None:
        super().__init__(problem)
        self.seq = seq


@dataclass
class Chain:
    """Raises `Broken` at the first record that cannot be trusted."""

    trusted: Collection[str] = ()  # public keys. Any one of the store's vouches for the others.
    keys: Keys | None = None  # the private ones, to check seals
    public: str = ""  # the key in force, once it is known
    seq: int = 0
    hash: str = GENESIS
    after: int = 0  # the record before the first, if this is a part of a log
    signed: int = 0  # the last record under a signature
    count: int = 0
    count_signed: int = 0
    _earlier: list[str] = field(default_factory=list)  # the keys that were in force before
    _signers: dict[str, int] = field(default_factory=dict)  # of remains, and where first
    _numbers: dict[str, int] = field(default_factory=dict)  # each writer's last
    _knows_all_writers: bool = True
    _gap: int = 0  # the first number that is missing since the last signature
    # By run: its first erased record that has no reason yet, and its last.
    _erased: dict[str | None, tuple[int, int]] = field(default_factory=dict)
    _unsigned: int = 0  # the first erased record whose reason is not under a signature yet

    def start_at(self, mark: Checkpoint, purpose: str = "checkpoint") -> None:
        self.seq = self.signed = self.after = mark.seq
        self.hash, self.public, self._knows_all_writers = mark.hash, mark.key, False
        self.confirm(mark, purpose)

    def add(self, record: Record) -> None:
        seq = record.seq
        if seq <= self.seq:
            raise Broken(seq, f"Record {seq} is out of place: it was inserted, or moved.")
        if seq > self.seq + 1 and record.kind not in ("pruned", "restore"):
            self._gap = self._gap or self.seq + 1  # PostgreSQL also skips numbers by itself
        if record.writer or not record.erased:
            self._check_order(record)
            self._check_content(record)
        else:
            self._check_remains(record)
        if record.erased:
            self._note_erased(record)
        elif record.kind in ("erasure", "prune"):
            self._note_reason(record)
        self.hash = advance(self.hash, seq, record.writer, record.hash)
        self.seq, self.count = seq, self.count + (record.kind != "pruned")

    def _check_order(self, record: Record) -> None:
        """1. No record of this writer is missing. In format 1 all writers share one count."""
        seq, writer, numbers = record.seq, record.writer, self._numbers
        if not writer:
            number, expected = seq, self.seq + 1
        else:
            number = record.number
            expected = numbers.pop(writer, 0 if self._knows_all_writers else number - 1) + 1
            numbers[writer] = number
            if len(numbers) > MOST_WRITERS:
                self._numbers = dict(list(numbers.items())[MOST_WRITERS // 2 :])
                self._knows_all_writers = False
        if number < expected:
            raise Broken(seq, f"Record {seq} is out of place: it was inserted, or moved.")
        if number > expected:
            raise Broken(self._gap or seq, f"Before record {seq}, others are missing or moved.")

    def _check_content(self, record: Record) -> None:
        """2. The hash covers the record, and the seal shows that the key's holder wrote it."""
        seq = record.seq
        if record.computed_hash(self.hash) != record.hash:
            raise Broken(
                seq, f"Record {seq} does not fit its hash: it was edited, moved or inserted."
            )
        if record.kind == "rotation":
            self._rotate(record)
        if self.keys and not self.keys.sealed(record, since=self.public):
            raise Broken(seq, f"Record {seq} was written, or its hash recomputed, without the key.")

    def _check_remains(self, record: Record) -> None:
        """3. Where no hash can be computed, the key has signed what remains, and its place."""
        mark = signed_remains(record, self.hash)
        if not mark.is_genuine("remains"):
            problem = (
                f"Record {record.seq} was erased, or others removed before it, without the key."
            )
            raise Broken(self._gap or record.seq, problem)
        self._signers.setdefault(mark.key, record.seq)
        if record.kind == "pruned":
            self._numbers, self._knows_all_writers, self._gap = {}, False, 0

    def _note_erased(self, record: Record) -> None:
        if record.text or record.salt:
            raise Broken(record.seq, f"Record {record.seq} is marked as erased, but is not.")
        # No erasure accounts for a record of no run, and pruning leaves some records whole.
        run_id = None if record.is_general else record.run_id
        is_kept = record.outlives_pruning or (record.is_general and record.kind != "pruned")
        first, last = self._erased.get(run_id, (record.seq, 0))
        self._erased[run_id] = first, max(last, NEVER if is_kept else record.seq)

    def _note_reason(self, reason: Record) -> None:
        covered: list[str | None] = [reason.run_id]
        if reason.kind == "prune":
            covered = [
                run for run, seqs in self._erased.items() if seqs[1] <= reason.details.through
            ]
        firsts = [self._erased.pop(run)[0] for run in covered if run in self._erased]
        self._unsigned = self._unsigned or min(firsts, default=0)

    def _rotate(self, record: Record) -> None:
        """4. The old key and the new have each signed for the other."""
        try:
            old, new = keys = record.body["keys"]
            pairs = zip(keys, record.body["signatures"], strict=True)
            marks = [Checkpoint(0, key, f"{old} {new}", signature) for key, signature in pairs]
        except AuditError, LookupError, TypeError, ValueError:
            raise Broken(record.seq, f"Record {record.seq} is damaged.") from None
        if old != (self.public or old) or not all(each.is_genuine("rotation") for each in marks):
            raise Broken(record.seq, f"The change of key in record {record.seq} is forged.")
        self._earlier.append(old)
        self.public = new

    def confirm(self, checkpoint: Checkpoint, purpose: str = "checkpoint") -> None:
        """5. A checkpoint is signed, and names a record that exists with that very hash.

        Call it before the first record that comes after the checkpoint's.
        """
        self.public = self.public or checkpoint.key
        first, last = self.signed + 1, checkpoint.seq
        if checkpoint.key != self.public:
            raise Broken(first, f"Record {last} is signed by another key, {checkpoint.key!s:.64}.")
        if not checkpoint.is_genuine(purpose):
            raise Broken(first, f"The signature on records {first} to {last} is forged.")
        if last > self.seq:
            raise Broken(
                self._gap or self.seq + 1,
                f"The log was cut after record {self.seq}: it was signed up to record {last}.",
            )
        if (last, checkpoint.hash) != (self.seq, self.hash):
            first = min(first, last)
            raise Broken(
                self._gap or first,
                f"Records {first} to {last} are not the ones that were signed: some were removed,"
                " or changed and their hashes recomputed.",
            )
        self.signed, self.count_signed, self._gap, self._unsigned = self.seq, self.count, 0, 0

    def finish(self) -> None:
        """6. The keys that signed are the store's, and every erasure has a signed reason."""
        keys = {*self._earlier, self.public}
        if self.public and keys.isdisjoint(self.trusted):
            raise Broken(self.after + 1, f"The log is signed by another key, {self.public:.64}.")
        strangers = [seq for key, seq in self._signers.items() if key not in keys]
        unsigned = [self._unsigned, *strangers, *(first for first, _ in self._erased.values())]
        if seq := min(filter(None, unsigned), default=0):
            raise Broken(seq, f"Record {seq} was erased, and the key did not sign for that.")
