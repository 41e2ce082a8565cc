"""An application may catch Ctrl-C at any moment of a call, as a notebook does, and go on."""

import subprocess
import sys

import pytest

START = """
import faulthandler, os, random, signal, threading, time
from sandbox import Executor
faulthandler.dump_traceback_later(60, exit=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
executor = Executor("policy.yaml")
run = executor.start()
"""

AT_EVERY_STEP = """
import sys
from sandbox.audit import AuditLog

def interrupted_call(step):
    def count(frame, event, argument):
        nonlocal step
        if frame.f_code is not interrupted_call.__code__ and (step := step - 1) == 0:
            signal.raise_signal(signal.SIGINT)
    try:
        sys.setprofile(count)
        run.call("calculator", {"expression": "1"})
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert step > 0, "the interrupt was lost"

run.call("calculator", {"expression": "1"})
step = 1
while interrupted_call(step):
    assert run.call("calculator", {"expression": "1 + 1"}).value == 2
    step += 5
assert step > 100
assert not [call for call in AuditLog(executor.store).newest() if call.status == "running"]
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
executor.close()
"""

DURING_A_LONG_CALL = """
def interrupt():
    while not os.path.exists("workspace/started"):
        time.sleep(0.01)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

threading.Thread(target=interrupt, daemon=True).start()
try:
    run.call("nap")
except KeyboardInterrupt:
    assert not os.path.exists("workspace/woke")
else:
    raise SystemExit("the interrupt was lost")
executor.close()
"""

NAP = """
import pathlib, time

def nap():
    pathlib.Path({folder!r}, "started").touch()
    time.sleep(20)
    pathlib.Path({folder!r}, "woke").touch()
"""


def application(folder, script):
    subprocess.run([sys.executable, "-P", "-c", START + script], cwd=folder, check=True)


def test_an_interrupt_at_any_step_leaves_the_executor_whole(write_policy, tmp_path):
    write_policy("tools: {calculator: allow}")
    application(tmp_path, AT_EVERY_STEP)


@pytest.mark.parametrize("keys", ["files: {write: [workspace]}", "runs_in: host"])
def test_an_interrupt_ends_a_long_call_at_once(write_policy, tmp_path, keys):
    (tmp_path / "naps.py").write_text(NAP.format(folder=str(tmp_path / "workspace")))
    write_policy(f"import: [naps.py]\ntools: {{nap: {{default: allow, {keys}}}}}")
    application(tmp_path, DURING_A_LONG_CALL)
