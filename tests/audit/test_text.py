"""Searching what is shown, and showing a log that has been edited."""

import io
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import tool
from sandbox.audit import AuditLog, Query, matches
from sandbox.audit.export import verify_jsonl
from sandbox.store import Change, Entry, fulltext, open_store, search
from tests.gate.bank import tamper
from tests.store.test_formats import exported

# What is shown, and what people would type to find it.
FOUND = {
    "Frau MÜLLER": ["müller", "mu\u0308ller", "ÜLL", "frau  müller"],
    "Hauptstraße 7": ["STRASSE", "straße 7"],
    "İSTANBUL ışık": ["istanbul", "IŞIK"],
    "ΟΔΟΣ Иванов": ["οδος", "иванов"],
    "请给张三退款": ["张三", "款", "给张三退"],
    "ｶﾀｶﾅ ＡＢＣ１": ["カタカナ", "abc1"],
    "محمد हिन्दी 김민수": ["محمد", "हिन्दी", "민수"],
    'INV2231 "a\\b"\nnext line': ["2231", '"a\\b" next'],
    "50% € 🙂": ["%", "€", "🙂"],
}


@tool
def echo(text: str) -> dict:
    """Gives the text back."""
    return {"said": [text]}


@pytest.fixture
def executor(make_executor, location):
    return make_executor("tools: {echo: {default: allow, runs_in: host, effects: false}}", echo)


def test_what_is_shown_is_found_in_any_script_and_case_and_nothing_else(executor):
    run, log = executor.start(), AuditLog(executor.store)
    executor.store.signer.stop()
    ids = {shown: run.call("echo", {"text": shown}).id for shown in FOUND}
    definition = log.call(ids["Frau MÜLLER"]).definition
    for _ in ("without the index", "with it"):
        for shown, typed in FOUND.items():
            for text in typed:
                assert [call.id for call in log.newest(Query(text=text))] == [ids[shown]], text
                [(start, end)] = matches(shown, text)
                assert fulltext.fold(shown[start:end]) == fulltext.fold(text)
        for text in ("memory", "verdict", "u00dc", definition[:8], "muller", "müller frau"):
            assert log.count(Query(text=text)) == 0
        log.index()
    assert fulltext.reach(executor.store.read) == log.cursor()


def test_the_index_misses_nothing_that_reading_finds(location, monkeypatch):
    monkeypatch.setattr(fulltext, "MOST_TERMS", 12)
    letters = st.sampled_from("aAbß1 _'\"\\*:&é张İ\u0301\u2028\0\ud800ﬁ")

    @settings(derandomize=True, database=None, deadline=None, max_examples=100)
    @given(st.text(letters, min_size=1, max_size=20), st.data())
    def check(text, data):
        [record] = store.commit(Change([Entry("user", "run_a", {"text": text})]))
        start = data.draw(st.integers(0, len(text) - 1))
        wanted = text[start : data.draw(st.integers(start + 1, len(text)))]
        log.index()
        found = [note.seq for note in log.notes(Query(text=wanted), limit=1).items]
        assert (found == [record.seq]) == fulltext.holds(record, fulltext.fold(wanted))

    with open_store() as store:
        log = AuditLog(store)
        check()


@pytest.mark.parametrize("few", [0, 500])
def test_pages_totals_and_runs(executor, monkeypatch, few):
    monkeypatch.setattr(search, "FEW_CALLS", few)
    log, made = AuditLog(executor.store), []
    for number, tenant in enumerate("aab"):
        started = datetime.now(UTC)
        run = executor.start(f"Prompt {number}", {"tenant": tenant, "name": f"Okafor{number}"})
        run.add_untrusted("A LETTER")
        made.append((run.id, [run.call("echo", {"text": f"word{number}"}).id for _ in range(3)]))
        log.index()
    ids = [call_id for _, each in made for call_id in each][::-1]

    def all_pages(read, query):
        pages = [read(query, limit=2)]
        while pages[-1].next:
            pages.append(read(query, limit=2, before=pages[-1].next))
        return [getattr(item, "id", None) or item.run_id for page in pages for item in page.items]

    assert all_pages(log.search, Query(text="word")) == ids
    assert all_pages(log.search, Query(text="word", since=started, status="ok")) == ids[:3]
    assert [call.id for call in log.oldest(Query(text="WORD0"))] == made[0][1]
    assert (log.count(), log.count(Query(text="word")), log.count(most=4)) == (9, 9, 4)
    runs = [run_id for run_id, _ in made][::-1]
    assert all_pages(log.notes, Query(text="letter")) == runs
    for text, expected in {
        "": runs,
        "word": runs,
        "prompt 2": runs[:1],
        "okafor0": runs[2:],
    }.items():
        assert all_pages(log.runs, Query(text=text)) == expected
        assert log.run_count(Query(text=text)) == len(expected)
    assert all_pages(log.runs, Query(until=started)) == runs[1:]

    tenant = AuditLog(executor.store, {"tenant": "a"})
    assert all_pages(tenant.search, Query(text="word")) == ids[3:]
    assert all_pages(tenant.notes, Query(text="letter")) == runs[1:]
    position = tenant.position()
    run.call("echo", {"text": "elsewhere"})
    assert tenant.position() == position
    executor.resume(runs[1]).call("echo", {"text": "here"})
    assert tenant.position() != position


def test_a_result_is_stored_once(executor):
    run = executor.start()
    result = run.call("echo", {"text": "Okafor"}, key="k")
    call = AuditLog(executor.store).call(result.id)
    assert call.records[-1].text.count("Okafor") == 1
    assert call.value == run.call("echo", {"text": "Okafor"}, key="k").value == {"said": ["Okafor"]}


@pytest.mark.parametrize("sensitive", ["card", "result.card"])
def test_a_redacted_result_is_stored_once_too(make_executor, sensitive):
    def find(card: str):
        return {"name": "Okafor", "card": card}

    settings = f"default: allow, runs_in: host, sensitive: [{sensitive}]"
    executor = make_executor(f"tools: {{find: {{{settings}}}}}", find)
    result = executor.start().call("find", {"card": "4111222233334444"})
    call = AuditLog(executor.store).call(result.id)
    assert call.records[-1].text.count("Okafor") == 1
    assert call.value == {"name": "Okafor", "card": "[redacted]"}


def test_a_call_remembers_why_it_asked_and_who_answered(bank):
    run = bank.start()
    waiting = run.call("pay", {"amount": 200})
    run.call("pay", {"amount": 200})
    bank.approvals.edit(waiting.id, {"amount": 5}, by="Dee")
    run.proceed(waiting.id)
    run.call("pay", {"amount": 1})
    edited, plain = bank.log.oldest()
    assert (edited.asked, edited.verdict, plain.asked) == (True, "allow", False)
    assert "args.amount > 100" in edited.asked_why[0]
    assert [(each.approver, each.action) for each in edited.answers] == [("Dee", "edit")]


@pytest.mark.parametrize(
    "change",
    [
        "status = 'fine'",
        "body = '{}'",
        "body = '[1'",
        """body = '{"why": 5, "context": 1, "content": null}'""",
        "time = 'noon'",
        "time = 9000000000000000000",
        "tool = x'ff'",
        "kind = 'other'",
    ],
)
def test_an_edited_record_is_marked_and_breaks_no_page(bank, change):
    run = bank.start()
    edited, sound = (run.call("pay", {"amount": 1}).id for _ in range(2))
    for seq in (4, 3, 2, 1):
        tamper(bank.executor.store, f"UPDATE records SET {change} WHERE seq = ?", seq)
        marks = {call.id: call.damaged for call in bank.log.newest()}
        assert marks == {edited: True, sound: False}
        json.dumps([call.as_json() for call in bank.log.newest(Query(text="pay"))])
        json.dumps([each.as_json() for each in (bank.log.stats(), *bank.log.runs().items)])
        if seq > 1:
            assert bank.log.timeline(run.id)[0].damaged == (seq == 2)
        report = bank.log.verify()
        assert (report.first_bad, report.first_bad_run) == (seq, run.id)
        assert seq < 3 or report.first_bad_call == edited


def test_a_context_on_a_line_is_signed_and_so_is_the_start_of_a_part(bank):
    bank.start(context={"tenant": "acme"}).call("balance")
    store = bank.executor.store
    part = exported(store, after=2, with_context=True)
    start, *records, _ = [line for line in part.splitlines(True) if b'{"checkpoint' not in line]
    assert [json.loads(line)["context"] for line in records] == [{"tenant": "acme"}] * 2

    def is_sound(lines):
        return verify_jsonl(io.BytesIO(lines), store.key.public).ok

    assert is_sound(part) and not is_sound(part.replace(b"acme", b"emca", 1))
    assert not is_sound(part.replace(b'"context":{"tenant":"acme"},', b""))
    assert not is_sound(part.replace(start, b"")) and not is_sound(part + part)
    assert not is_sound(exported(store, after=3).replace(b'"seq":3,', b'"seq":2,'))
