"""`run_python` with `session: true`."""

import io
import textwrap

import pytest
from PIL import Image

from sandbox import Executor

NEW, LOST = "began a new Python session", "variables are lost"


@pytest.fixture
def session(make_executor):
    def make(keys="", *, isolation=None, options="restricted: false"):
        entry = f"default: allow, after_untrusted: allow, options: {{session: true, {options}}}"
        text = f"workdir: workspace\ntools:\n  run_python: {{{entry}, {keys}}}"
        return make_executor(text, isolation=isolation)

    return make


def step(run, code):
    return run.call("run_python", {"code": textwrap.dedent(code)})


def value(run, code):
    result = step(run, code)
    assert result.status == "ok", result.content
    return result.value["value"]


@pytest.mark.parametrize("restricted", ["true", "false"])
def test_a_run_keeps_its_variables_and_no_other_sees_them(session, isolation, restricted):
    executor = session(isolation=isolation, options=f"restricted: {restricted}")
    assert "are kept" in executor.schemas()[0]["function"]["description"]
    run, other = executor.start(), executor.start()
    assert NEW in step(run, "import math\nx = 4\ndef f(): return 1 / (x - 4)\nx").content
    assert step(run, "print('only this')").content == '{"output": "only this\\n", "value": null}'
    assert "Line 2: ZeroDivisionError" in step(run, "y = 5\nf()").content
    assert value(run, "math.sqrt(x) + y") == 7
    assert "NameError" in step(other, "x").content


def test_without_the_option_nothing_is_kept(python):
    call = python()
    call("x = 1")
    assert "NameError" in call("x").content


def test_the_calls_of_one_turn_run_in_order(session):
    codes = ["import time; time.sleep(0.1); x = [1]", "x.append(2)", "x.append(3)", "x"]
    calls = [
        {"id": f"c{n}", "function": {"name": "run_python", "arguments": {"code": code}}}
        for n, code in enumerate(codes)
    ]
    assert "[1, 2, 3]" in session().start().execute(calls)[-1]["content"]


def test_what_children_print_is_returned_once(session, isolation):
    run = session("limits: {processes: 4}", isolation=isolation).start()
    code = """
        import os
        print("own")
        os.system("echo program >&2")
        if not os.fork():
            print("fork")
            os._exit(0)
        os.wait()
    """
    assert step(run, code).value["output"].split()[-2:] == ["program", "fork"]
    assert step(run, "os.system('echo next')").value["output"] == "next\n"


@pytest.mark.parametrize(
    ("code", "cause"),
    [("while True: pass", "timeout"), ("import os; os._exit(3)", "process ended")],
)
def test_a_timeout_or_crash_says_that_the_variables_are_lost(session, isolation, code, cause):
    run = session("limits: {timeout: 1s, cpu: 20s}", isolation=isolation).start()
    step(run, "x = 1")
    lost = step(run, code).content
    assert LOST in lost
    assert cause in lost
    after = step(run, "x")
    assert "NameError" in after.content
    assert NEW in after.content


def test_a_resume_elsewhere_says_that_the_variables_are_lost(session, tmp_path):
    executor = session()
    run = executor.start()
    step(run, "x = 1")
    assert value(executor.resume(run.id), "x") == 1
    with Executor(tmp_path / "policy.yaml") as restarted:
        assert NEW in step(restarted.resume(run.id), "2").content


def test_each_call_has_the_cpu_limit_anew(session, isolation):
    run = session("limits: {cpu: 0.3s}", isolation=isolation).start()
    burn = "import time\nend = time.process_time() + {}\nwhile time.process_time() < end: pass"
    assert [step(run, burn.format(0.12)).status for _ in range(4)] == ["ok"] * 4
    assert step(run, burn.format(3)).limit == "cpu"


def test_memory_adds_up_over_calls(session, isolation):
    run = session("limits: {memory: 100MB}", isolation=isolation).start()
    step(run, "import time; kept = []")
    more = "kept.append(b'x' * 40_000_000); time.sleep(0.1)"
    assert [step(run, more).limit for _ in range(3)] == [None, None, "memory"]


def test_the_limits_hold_between_calls(session, isolation, are_gone):
    run = session("limits: {cpu: 0.3s}", isolation=isolation).start()
    code = """
        import os, threading, time
        def burn():
            time.sleep(0.3)
            while time.process_time() < 10: pass
        threading.Thread(target=burn).start()
        os.getpid()
    """
    assert are_gone([value(run, code)], within=30)
    assert "passed its cpu limit between calls" in step(run, "1").content


def test_a_session_that_stops_reading_meets_its_timeout(session, isolation):
    run = session("limits: {timeout: 1s}", isolation=isolation).start()
    step(
        run,
        "import os, signal, threading; threading.Timer(0.05, os.kill, [os.getpid(), 19]).start()",
    )
    while (result := step(run, "#" * 500_000)).status == "ok":
        pass
    assert result.status == "timeout"


@pytest.mark.parametrize("ending", ["run", "executor", "idle"])
def test_a_session_ends(session, isolation, are_gone, monkeypatch, ending):
    if ending == "idle":
        monkeypatch.setattr("sandbox.isolation.per_run.PerRun.__init__.__defaults__", (0.2, 32))
    executor = session(isolation=isolation)
    run = executor.start()
    pid = value(run, "import os; os.getpid()")
    if ending != "idle":
        assert not are_gone([pid])
        {"run": run, "executor": executor}[ending].close()
    assert are_gone([pid], within=20 if ending == "idle" else 0)


def test_a_session_does_not_outlive_its_grants(session, tmp_path):
    (tmp_path / "data.txt").write_text("old")
    (tmp_path / "workspace").mkdir()
    data = (tmp_path / "data.txt").rename(tmp_path / "workspace/data.txt")
    run = session("files: {read: [data.txt]}").start()
    assert value(run, "open('data.txt').read()") == "old"
    data.with_name("saved").write_text("new")
    data.with_name("saved").replace(data)
    result = step(run, "open('data.txt').read()")
    assert result.value["value"] == "new"
    assert "a granted path changed" in result.content


def test_the_data_starter_takes_an_analysis_to_its_chart(cli, tmp_path):
    assert cli("init", "data").returncode == 0
    (tmp_path / "workspace/sales.csv").write_text("town,sum\nOslo,3\nLima,4\nOslo,5\n")
    with Executor(tmp_path / "policy.yaml") as executor:
        run = executor.start("Chart the sales.")
        step(run, "import pandas as pd, matplotlib.pyplot as plt\ndf = pd.read_csv('sales.csv')")
        assert value(run, "df.shape") == [3, 2]
        assert value(run, "sums = df.groupby('town')['sum'].sum(); sums.to_dict()")["Oslo"] == 8
        step(run, "sums.to_csv('results/sums.csv')")
        (chart,) = step(run, "sums.plot.bar(color='#ff0000'); plt.show()").media
        assert "PermissionError" in step(run, "df.to_csv('sales.csv')").content

        counts = {
            "plt.plot([1]); plt.show(); plt.plot([2]); plt.show(); plt.close()": 2,
            "df.plot();": 1,  # a figure that is left open, as in a notebook
            "figure, axes = plt.subplots(); figure": 1,
            "plt.plot([1]); plt.savefig('results/a.png'); plt.close()": 0,
            "plt.plot([1]); 1 / 0": 0,
            "1": 0,
            "from PIL import Image; Image.open('results/a.png')": 1,
        }
        assert {code: len(step(run, code).media) for code in counts} == counts
    assert chart.mime == "image/png"
    colours = Image.open(io.BytesIO(chart.data)).convert("RGB").getcolors(100_000)
    assert (255, 0, 0) in [colour for count, colour in colours if count > 5_000]
    assert "Oslo,8" in (tmp_path / "workspace/results/sums.csv").read_text()
