"""The log as a file: JSON Lines, which verifies anywhere, or CSV for a spreadsheet."""

import csv
import json
import re
from collections.abc import Iterable
from typing import BinaryIO, TextIO

from sandbox.audit.chain import Broken, Chain
from sandbox.audit.verify import Progress, Report, walk
from sandbox.audit.views import CallView
from sandbox.errors import AuditError
from sandbox.models import Json
from sandbox.store import Store
from sandbox.store.keys import Checkpoint
from sandbox.store.records import to_json
from sandbox.text import visible

MAX_LINE = 256_000_000  # bytes

_START = re.compile(rb'\{"seq":(\d{1,18}),')
_END = re.compile(rb',"hash":"([0-9a-f]{64})"\}\Z')
_END_SIZE = len(',"hash":""}') + 64


def write_jsonl(store: Store, out: TextIO, progress: Progress | None = None) -> Report:
    """Verifies as it writes. Only a sound log gets the closing signature that makes it whole."""
    chain = Chain()
    for item in walk(store, chain, progress):
        if isinstance(item, Checkpoint):
            out.write(to_json({"checkpoint": item._asdict()}) + "\n")
        else:
            record, line = item
            out.write(f'{line[:-1]},"hash":"{record.hash}"}}\n')
    end = store.key.sign(chain.seq, chain.hash, "export")
    out.write(to_json({"end": end._asdict()}) + "\n")
    chain.count_signed = chain.count
    return Report.of(chain)


def verify_jsonl(file: BinaryIO, key: str, progress: Progress | None = None) -> Report:
    """Needs nothing but the store's public key."""
    chain = Chain(key)
    size = file.seek(0, 2) if progress and file.seekable() else 0
    if size:
        file.seek(0)
    ended = False
    try:
        while line := file.readline(MAX_LINE):
            if ended:
                raise Broken(chain.seq + 1, "There are lines after the export's closing signature.")
            ended = _check_line(chain, line.rstrip(b"\r\n"))
            if progress and size and (ended or chain.seq % 1000 == 0):
                progress(file.tell(), size)
        if not ended:
            raise Broken(chain.seq + 1, f"The export was cut: it stops after record {chain.seq}.")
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


def _check_line(chain: Chain, line: bytes) -> bool:
    """Whether it is the closing line."""
    try:
        if (start := _START.match(line)) and (end := _END.match(line[-_END_SIZE:])):
            chain.add(int(start[1]), line[:-_END_SIZE].decode("ascii") + "}", end[1].decode())
            return False
        [(kind, values)] = json.loads(line).items()
        mark = Checkpoint(**values)
        if kind not in ("checkpoint", "end") or list(map(type, mark)) != [int, str, str, str]:
            raise ValueError
        if to_json({kind: mark._asdict()}).encode() != line:  # nothing may hide in it
            raise ValueError
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Broken(chain.seq + 1, f"The line after record {chain.seq} is damaged.") from None
    chain.confirm(mark, "export" if kind == "end" else "checkpoint")
    return bool(kind == "end")


def _cell(value: Json) -> str:
    if value is None or value == ():
        return ""
    text = visible(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    # A spreadsheet runs a cell that starts like a formula, even in quotes.
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text
