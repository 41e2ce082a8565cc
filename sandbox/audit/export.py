"""The log as a file: JSON Lines, which verifies anywhere, or CSV for a spreadsheet."""

import csv
import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import BinaryIO, TextIO

from sandbox.audit import verify
from sandbox.audit.chain import Broken, Chain
from sandbox.audit.verify import Progress, Report
from sandbox.audit.views import CallView
from sandbox.errors import AuditError, RunError
from sandbox.models import Json
from sandbox.store import Store, runs, search
from sandbox.store.database import Sql
from sandbox.store.keys import Checkpoint
from sandbox.store.records import Record, digest, to_json
from sandbox.store.signer import last_checkpoint
from sandbox.text import visible

MAX_LINE = 256_000_000  # bytes

_CONTEXT = '{"context":'
_END = re.compile(r',"hash":"([0-9a-f]{64})"\}\Z')
_END_SIZE = len(',"hash":""}') + 64
_PURPOSES = {"start": "start", "checkpoint": "checkpoint", "end": "export"}


class _Contexts:
    """The contexts on an export's lines are no part of the log. Its last signature covers them."""

    def __init__(self) -> None:
        self._hash, self._any = hashlib.sha256(), False

    def add(self, seq: int, text: str) -> None:
        self._hash.update(f"{seq} {text}\n".encode())
        self._any = True

    def mixed_into(self, log_hash: str) -> str:
        return digest(f"{log_hash} {self._hash.hexdigest()}") if self._any else log_hash


def write_jsonl(
    store: Store,
    out: TextIO,
    progress: Progress | None = None,
    *,
    after: int = 0,
    with_context: bool = False,
) -> Report:
    """Verifies as it writes. Only a sound log gets the closing signature that makes it whole.

    `after` is a cursor: an earlier report's, or the number of the last record that was received.
    """
    chain, contexts, count = Chain(), _Contexts(), 0
    own_keys = store.keys
    head, keys = verify.prepare(store, chain)
    settled = store.database.settled()

    def sign(kind: str, seq: int, log_hash: str, public: str) -> None:
        key = own_keys.since(public)[0] if public else own_keys.current
        out.write(to_json({kind: key.sign(seq, log_hash, _PURPOSES[kind])._asdict()}) + "\n")

    with store.database.snapshot() as sql:
        last = last_checkpoint(sql)
        end = max(settled, last.seq if last else 0, after)
        if not 0 <= after <= search.last_seq(sql):
            raise AuditError(f"The cursor {after} is not in this log.")
        if base := last_checkpoint(sql, after):
            chain.start_at(base)
        start = (chain.seq, chain.hash, chain.public)
        context_of = lru_cache(10_000)(partial(_context, sql))
        for item in verify.walk(sql, chain, head, keys, end, progress):
            if item.seq <= after:
                start = (chain.seq, chain.hash, chain.public)
            elif isinstance(item, Checkpoint):
                out.write(to_json({"checkpoint": item._asdict()}) + "\n")
            else:
                if start[0] and not count:
                    sign("start", *start)
                count += 1
                out.write(_line(item, context_of(item.run_id) if with_context else "", contexts))
    verify.check_head_exists(store, chain)
    if start[0] and not count:
        sign("start", *start)
    sign("end", chain.seq, contexts.mixed_into(chain.hash), chain.public)
    return replace(Report.of(chain), records=count, signed=count, after=after)


def _line(record: Record, context: str, contexts: _Contexts) -> str:
    line = f'{record.line()[:-1]},"hash":"{record.hash}"}}\n'
    if not context:
        return line
    contexts.add(record.seq, context)
    return f"{_CONTEXT}{context},{line[1:]}"


def verify_jsonl(file: BinaryIO, key: str, progress: Progress | None = None) -> Report:
    """Of an export, or of parts that follow each other. Needs only a public key of the store."""
    reader = _ExportReader(Chain(key.split()))
    chain = reader.chain
    size = file.seek(0, 2) if progress and file.seekable() else 0
    if size:
        file.seek(0)
    try:
        while line := file.readline(MAX_LINE):
            try:
                reader.read(line.rstrip(b"\r\n").decode("ascii"))
            except ValueError, TypeError, LookupError, AttributeError, RecursionError:
                problem = f"The line after record {chain.seq} is damaged."
                raise Broken(chain.seq + 1, problem) from None
            if progress and size and (reader.has_ended or chain.count % 1000 == 0):
                progress(file.tell(), size)
        if not reader.has_ended:
            raise Broken(chain.seq + 1, f"The export was cut: it stops after record {chain.seq}.")
        chain.finish()
    except AuditError as error:
        return Report.of(chain, error)
    return Report.of(chain)


def write_csv(calls: Iterable[CallView], out: TextIO) -> int:
    writer = csv.writer(out, quoting=csv.QUOTE_ALL)
    writer.writerow(CallView.columns())
    count = 0
    for call in calls:
        writer.writerow(map(_cell, call.as_json().values()))
        count += 1
    return count


class _ExportReader:
    """Each line must be exactly what the export would write, so that nothing can hide in it."""

    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.has_ended = False
        self._has_begun = False
        self._contexts = _Contexts()

    def read(self, line: str) -> None:
        if self.has_ended and self.chain.seq and not line.startswith('{"start":'):
            problem = "There are lines after the export's closing signature."
            raise Broken(self.chain.seq + 1, problem)
        if end := _END.match(line[-_END_SIZE:]):
            self._read_record(line[:-_END_SIZE] + "}", end[1])
        else:
            self._read_signature(line)
        self._has_begun = True

    def _read_record(self, line: str, claimed: str) -> None:
        context = ""
        if line.startswith(_CONTEXT):
            _, end = json.JSONDecoder().raw_decode(line, len(_CONTEXT))
            context, line = line[len(_CONTEXT) : end], "{" + line[end:].removeprefix(",")
        # The first `,"body":` is the field's own, since a quote within a string is escaped.
        start, has_body, body = line.partition(',"body":')
        known = json.loads(start + "}" if has_body else start)
        names = [
            known.pop(name) for name in ("seq", "time", "kind", "run", "call", "tool", "status")
        ]
        record = Record(*names, text=body[:-1], hash=claimed, **known)  # type: ignore[misc]
        if record.line() != line:
            raise ValueError
        self.chain.add(record)
        self.has_ended = False
        if context:
            self._contexts.add(record.seq, context)

    def _read_signature(self, line: str) -> None:
        chain = self.chain
        [(kind, values)] = json.loads(line).items()
        mark, purpose = Checkpoint(**values), _PURPOSES[kind]
        if list(map(type, mark)) != [int, str, str, str] or to_json({kind: mark._asdict()}) != line:
            raise ValueError
        if kind == "start" and not self._has_begun:
            chain.start_at(mark, purpose)
        elif kind == "start" and not (self.has_ended and mark.seq == chain.seq):
            raise Broken(chain.seq + 1, f"The part after record {chain.seq} does not follow it.")
        else:
            log_hash = chain.hash
            if kind == "end":
                chain.hash, self._contexts = self._contexts.mixed_into(log_hash), _Contexts()
            chain.confirm(mark, purpose)
            chain.hash = log_hash
        self.has_ended = kind == "end"


def _context(sql: Sql, run_id: str) -> str:
    try:
        return to_json(runs.opening(sql, run_id).details.context)
    except RunError:
        return ""


def _cell(value: Json) -> str:
    if value is None or value == ():
        return ""
    text = visible(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    # A spreadsheet runs a cell that starts like a formula, even in quotes.
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text
