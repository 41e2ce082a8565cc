import itertools
from datetime import UTC, datetime

import pytest

from sandbox.audit import AuditLog, Query
from sandbox.errors import AuditError, RunError
from sandbox.store import Change, Entry, runs
from tests.gate.bank import tamper


@pytest.fixture
def made(bank, location):
    """For each call, in order: its id, run, tool, status, tenant, and the time before it."""
    executor, made = bank.open(), []
    for tenant in "ab":
        run = executor.start(f"for {tenant}", {"tenant": tenant})
        for name, amount in [("pay", 1), ("pay", 200), ("pay", 20000), ("balance", None)] * 2:
            before = datetime.now(UTC)
            result = run.call(name, amount and {"amount": amount + len(made), "to": f"安_{tenant}"})
            made.append((result.id, run.id, name, result.status, tenant, before))
    return made


def ids(found):
    return [call.id for call in found]


@pytest.mark.parametrize("few_runs", [0, 500])
def test_every_combination_of_filters_finds_exactly_its_calls(bank, made, monkeypatch, few_runs):
    monkeypatch.setattr(runs, "FEW_RUNS", few_runs)
    choices = [
        (None, made[0][1], "run_none"),
        (None, "pay", "balance"),
        (None, "ok", "pending", "denied"),
        (None, "b"),
        ((0, None), (3, 13)),
    ]
    for run, tool, status, tenant, (start, end) in itertools.product(*choices):
        wanted = (run, tool, status, tenant)
        expected = [
            call[0]
            for call in made[start:end]
            if all(want in (None, has) for want, has in zip(wanted, call[1:5], strict=True))
        ]
        log = AuditLog(bank.executor.store, tenant and {"tenant": tenant})
        query = Query(run, tool, status, made[start][5], end and made[end][5])
        assert ids(log.oldest(query)) == expected
        assert ids(log.newest(query, page=3)) == expected[::-1]


def test_a_call_is_listed_once_by_its_present_status(bank, made):
    call_id, run_id = made[1][:2]
    bank.approvals.approve(call_id)
    assert ids(bank.log.oldest(Query(status="approved"))) == [call_id]
    position = bank.log.position()
    bank.executor.resume(run_id).proceed(call_id)
    assert call_id not in ids(bank.log.oldest(Query(status="pending")))
    assert ids(bank.log.oldest()).count(call_id) == 1
    assert ids(bank.log.oldest(after=position)) == [call_id]


def test_text_is_matched_as_text(bank, made):
    payments = [call[0] for call in made if call[2] == "pay" and call[4] == "a"]
    assert ids(bank.log.newest(Query(text="安_A"))) == payments[::-1]
    for text in ("安%", "P_id", "' OR 1=1 --", "\0\ud800!"):
        assert ids(bank.log.newest(Query(text=text, tool="pay"))) == []
        assert ids(bank.log.newest(Query(run=text, tool=text))) == []
    with pytest.raises(AuditError, match="Did you mean 'denied'"):
        Query(status="denyed")


def test_runs_and_timelines_keep_to_a_context(bank, made):
    first = bank.log.runs(limit=1)
    second = bank.log.runs(limit=1, before=first.next)
    assert ([run.prompt for run in first.items + second.items], second.next) == (
        ["for b", "for a"],
        None,
    )
    limited = AuditLog(bank.executor.store, {"tenant": "a"})
    [run] = limited.runs().items
    assert (run.context, run.calls, run.waiting) == ({"tenant": "a"}, 8, 2)
    prompt, *timeline = limited.timeline(run.id)
    assert (prompt.text, ids(timeline)) == ("for a", [call[0] for call in made[:8]])
    for read, name in ((limited.call, made[-1][0]), (limited.timeline, made[-1][1])):
        with pytest.raises(RunError):
            read(name)
    tamper(
        bank.executor.store,
        "INSERT INTO contexts VALUES (?, ?)",
        *runs.pairs({"tenant": "a"}),
        made[-1][1],
    )
    assert (len(ids(limited.oldest())), len(limited.runs().items)) == (8, 1)


def test_stats_count_statuses_verdicts_and_durations(bank, made):
    run = bank.executor.start()
    run.call("made_up")
    stats = bank.log.stats()
    assert stats.total.statuses == {"ok": 8, "pending": 4, "denied": 5}
    assert stats.tools["pay"].verdicts == {"allow": 4, "ask": 4, "deny": 4}
    assert set(stats.tools) == {"pay", "balance", "(no such tool)"}
    slowest = max(call.seconds or 0 for call in bank.log.oldest())
    assert stats.total.seconds(1) == pytest.approx(slowest, rel=0.02)
    assert bank.log.stats(latest=3).total.calls == 3


@pytest.mark.parametrize(
    "query",
    [
        Query(),
        Query(tool="rare"),
        Query(tool="common"),
        Query(status="error"),
        Query(status="pending"),
        Query(tool="rare", status="ok"),
        Query(tool="common", status="error"),
        Query(run="run_0", status="ok", tool="common"),
        Query(text="rare"),
        Query(until=datetime(2000, 1, 1, tzinfo=UTC)),
    ],
    ids=repr,
)
def test_a_search_takes_no_more_steps_in_a_longer_log(bank, query):
    store, steps = bank.open().store, []
    store.signer.stop()

    def steps_after(numbers):
        entries = []
        for n in numbers:
            tool, status = ("rare", "error") if n < 10 else ("common", "ok")
            for kind, state in (("decision", "running"), ("outcome", status)):
                entries.append(Entry(kind, f"run_{n // 20}", {"content": ""}, f"c{n}", tool, state))
        store.commit(Change(entries))
        bank.log.index()
        bank.log.position()
        store.database._searches.connection._native.set_progress_handler(lambda: steps.append(1), 1)
        steps.clear()
        bank.log.search(query, limit=10)
        return len(steps)

    short = steps_after(range(100))
    assert steps_after(range(100, 3000)) < 1.6 * short
