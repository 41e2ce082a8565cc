import csv
import io
import json
import subprocess
import sys

import pytest

from sandbox.audit.export import verify_jsonl, write_jsonl
from tests.gate.bank import tamper

FORMULA = "=HYPERLINK(1)"


@pytest.fixture
def run(bank):
    run = bank.start()
    run.call("pay", {"amount": 1, "to": "安\x1b[2J\nStatus:     denied"})
    run.call(FORMULA, FORMULA)
    bank.executor.store.sign()
    return run


@pytest.fixture
def exported(bank, run):
    run.call("balance")
    out = io.StringIO()
    write_jsonl(bank.executor.store, out)
    return out.getvalue().encode().splitlines(keepends=True)


def test_list_show_and_stats(bank, run, cli):
    first, _ = bank.log.oldest()
    listed = cli("audit", "list", "--status", "ok", "--since", "1h").stdout
    assert len(listed.splitlines()) == 2 and first.id in listed and "安" in listed
    assert json.loads(cli("audit", "list", "--until", "1h", "--json").stdout) == []
    shown = cli("audit", "show", first.id).stdout
    assert "\x1b" not in shown and shown.count("\nStatus:") == 1 and "not confined" in shown
    assert (
        json.loads(cli("audit", "show", first.id, "--json").stdout)["arguments"] == first.arguments
    )
    assert "Pay the bills." in cli("audit", "show", run.id).stdout
    assert cli("audit", "stats").stdout.splitlines()[-1].split()[:2] == ["(all)", "2"]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (("list", "--since", "soon"), 2, "expected a time"),
        (("list", "--limit", 10**20), 2, "--limit"),
        (("list", "--status", "fine"), 2, "no status"),
        (("list", "--store", "mistyped.db"), 1, "no store"),
        (("show", "call_nothing"), 1, "no call"),
        (("verify",), 1, "no store"),
        (("export", "--tool", "pay"), 2, "whole log"),
    ],
)
def test_mistakes_get_a_clear_message(cli, arguments, code, message):
    done = cli("audit", *arguments)
    assert done.returncode == code and message in done.stderr and "Traceback" not in done.stderr


def test_verify_names_the_first_bad_record_and_a_bad_log_is_not_exported(bank, run, cli, tmp_path):
    assert "5 records, all signed" in cli("audit", "verify").stdout
    tamper(bank.executor.store, "UPDATE records SET status = 'ok' WHERE seq = 5")
    done = cli("audit", "verify")
    assert done.returncode == 1 and "first bad record is 5" in done.stdout
    assert cli("audit", "export", "-o", "log.jsonl").returncode == 1
    assert not (tmp_path / "log.jsonl").exists()


@pytest.mark.slow
def test_an_export_verifies_elsewhere_with_only_the_public_key(location, run, cli, tmp_path):
    assert cli("audit", "export", "-o", "log.jsonl").returncode == 0
    assert (tmp_path / "log.jsonl").stat().st_mode & 0o077 == 0
    (tmp_path / "public").write_text(cli("audit", "key").stdout)
    elsewhere = {"SANDBOX_STORE": "", "XDG_STATE_HOME": str(tmp_path / "other")}
    done = cli("audit", "verify", "log.jsonl", "--key", "public", "--json", env=elsewhere)
    assert (done.returncode, json.loads(done.stdout)["signed"]) == (0, 5)
    assert not (tmp_path / "other").exists()
    assert cli("audit", "verify", "log.jsonl", "--key", "ab" * 32).returncode == 1
    assert "exists" in cli("audit", "export", "-o", "log.jsonl").stderr


def test_no_change_to_an_export_goes_unnoticed(bank, exported):
    def check(lines):
        return verify_jsonl(io.BytesIO(b"".join(lines)), bank.executor.store.key.public)

    assert check(exported).ok and all(json.loads(line) for line in exported)
    [checkpoint] = [n for n, line in enumerate(exported) if line.startswith(b'{"checkpoint"')]
    for n, line in enumerate(exported):
        assert not check(exported[:n]).ok
        if n != checkpoint:
            assert not check(exported[:n] + exported[n + 1 :]).ok
            assert not check([*exported[:n], line, *exported[n:]]).ok
            for at in range(len(line) - 1):
                flipped = line[:at] + bytes([line[at] ^ 1]) + line[at + 1 :]
                assert not check([*exported[:n], flipped, *exported[n + 1 :]]).ok
    posing = exported[checkpoint].replace(b'"checkpoint"', b'"end"')
    assert not check([*exported[:checkpoint], posing]).ok
    assert check([line.replace(b"Paid", b"Owed") for line in exported]).first_bad == 4


def test_csv_keeps_formulas_as_text(run, cli, tmp_path):
    cli("audit", "export", "-o", "log.csv")
    with (tmp_path / "log.csv").open(encoding="utf-8-sig", newline="") as file:
        paid, refused = csv.DictReader(file)
    assert refused["tool"] == refused["unparsed"] == f"'{FORMULA}"
    assert "安\\x1b" in paid["content"] and json.loads(paid["arguments"])["amount"] == 1


def test_tail_follows(run):
    command = [sys.executable, "-m", "sandbox", "audit", "tail", "--status", "ok", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tail:
        try:
            assert json.loads(tail.stdout.readline())["tool"] == "pay"
            run.call("nothing")
            later = [run.call("balance").id for _ in range(2)]
            assert [json.loads(tail.stdout.readline())["id"] for _ in later] == later
        finally:
            tail.terminate()


@pytest.mark.slow
def test_tail_and_export_go_on_from_a_cursor(bank, cli):
    run = bank.start(context={"tenant": "acme"})
    run.call("balance")
    cursor = cli("audit", "export").stderr.split()[-1]
    later = run.call("balance")
    lines = map(json.loads, cli("audit", "export", "--after", cursor).stdout.splitlines())
    assert [line["call"] for line in lines if "seq" in line] == [later.id] * 2
    assert "not in this log" in cli("audit", "export", "--after", 99).stderr
    options = ["--after", cursor, "--json", "--with-context"]
    command = [sys.executable, "-m", "sandbox", "audit", "tail", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as tail:
        first = json.loads(tail.stdout.readline())
        tail.terminate()
    assert (first["id"], first["context"]) == (later.id, {"tenant": "acme"})
