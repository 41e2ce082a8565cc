"""Properties of the chain, over logs of any content and any one change to them."""

import io
import tempfile
from contextlib import contextmanager
from dataclasses import astuple, replace
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.audit import AuditLog
from sandbox.audit.export import verify_jsonl, write_jsonl
from sandbox.store import Change, Entry, open_store
from sandbox.store.records import GENESIS, select

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)
# Also what could pass for the frame of an exported line.
PIECES = st.sampled_from(['"', "\\", "\n", "\0", "\ud800", "}", f',"hash":"{GENESIS}"}}'])
TEXT = st.lists(PIECES | st.text(max_size=3), max_size=4).map("".join)
VALUES = st.recursive(
    TEXT | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
# For each record: its tool, its body, and whether a checkpoint follows it.
ENTRIES = st.lists(
    st.tuples(st.text(max_size=5), st.dictionaries(TEXT, VALUES, max_size=2), st.booleans()),
    min_size=2,
    max_size=6,
)


@contextmanager
def written(entries):
    with tempfile.TemporaryDirectory() as folder, open_store(Path(folder, "store.db")) as store:
        for number, (tool, body, signed) in enumerate(entries):
            store.commit(Change([Entry("user", f"run_{number}", body, tool=tool)]))
            if signed:
                store.sign()
        store.sign()
        yield store


def edit(records, at):
    records[at] = replace(records[at], text='{"edited":true}')


def remove(records, at):
    del records[at]


def insert(records, at):
    records.insert(at, replace(records[at], run_id="run_inserted"))


def swap(records, at):
    records[at], records[at + 1] = records[at + 1], records[at]


def cut(records, at):
    del records[at:]


@SEEDED
@given(ENTRIES)
def test_any_log_verifies_and_so_does_its_export(entries):
    with written(entries) as store:
        out = io.StringIO()
        write_jsonl(store, out)
        exported = verify_jsonl(io.BytesIO(out.getvalue().encode()), store.key.public)
        for report in (AuditLog(store).verify(), exported):
            assert (report.ok, report.signed) == (True, len(entries))


@SEEDED
@given(ENTRIES, st.sampled_from([edit, remove, insert, swap, cut]), st.booleans(), st.data())
def test_any_change_is_found_at_its_first_record(entries, change, covered_up, data):
    at = data.draw(st.integers(0, len(entries) - 1 - (change is swap)))
    with written(entries) as store:
        with store.database.transaction() as sql:
            records = select(sql, "1 = 1 ORDER BY seq")
            change(records, at)
            sql("DELETE FROM records")
            if covered_up:
                sql("DELETE FROM checkpoints")
            for seq, record in enumerate(records, 1):
                record.seq = seq
                if covered_up:
                    record.hash = record.computed_hash()
                sql(f"INSERT INTO records VALUES ({','.join('?' * 14)})", astuple(record)[:14])
        report = AuditLog(store).verify()
    assert (report.ok, report.first_bad, report.records) == (False, at + 1, at)
