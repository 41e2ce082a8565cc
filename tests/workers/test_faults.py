"""What goes wrong around a call must not change its answer, or reach other calls."""

import os
import shutil
import subprocess
import sys
import threading
import time

import pytest

from sandbox.isolation import scratch

OFFSET = "from datetime import datetime; datetime.now().astimezone().strftime('%z')"


@pytest.mark.parametrize("isolation", ["kernel", "process"])
@pytest.mark.parametrize("zone", ["Asia/Shanghai", "CST-8", ":{folder}/zone", "zone"])
def test_a_tool_has_the_time_zone_of_the_host(python, monkeypatch, tmp_path, zone, isolation):
    shutil.copy("/usr/share/zoneinfo/Asia/Shanghai", tmp_path / "zone")
    monkeypatch.setenv("TZ", zone.format(folder=tmp_path))
    if zone == "zone":
        monkeypatch.setenv("TZDIR", str(tmp_path))
    assert python(isolation=isolation)(OFFSET).value["value"] == "+0800"


def test_a_call_that_ran_never_claims_not_to_have(python, monkeypatch, tmp_path):
    marker = tmp_path / "workspace/ran"

    def fail_once_it_ran(_):
        if marker.exists():
            raise OSError("the meter broke")

    monkeypatch.setattr("sandbox.isolation.linux.meter.Meter.passed_limit", fail_once_it_ran)
    result = python("files: {write: [.]}")("import time; open('ran', 'w'); time.sleep(20)")
    assert result.status == "error"
    assert "may have done part" in result.content
    assert "could not be run" not in result.content


def test_a_call_that_could_not_start_says_so(python, monkeypatch):
    def no_room():
        raise OSError("no room")

    monkeypatch.setattr(scratch, "make", no_room)
    for isolation in ("kernel", "process"):
        assert "could not be run: no room" in python(isolation=isolation)("1").content


def test_clearing_a_scratch_folder_holds_up_no_other_call(command, monkeypatch):
    began, may_end, remove = threading.Event(), threading.Event(), scratch.remove

    def slowly(folder):
        if os.path.exists(os.path.join(folder, "litter")):
            began.set()
            may_end.wait(20)
            began.clear()
        remove(folder)

    monkeypatch.setattr(scratch, "remove", slowly)
    call = command()
    home = call("sh", "-c", "touch ~/litter; printf %s ~").value["stdout"]
    assert began.wait(20)
    assert [call("true").status for _ in range(5)] == ["ok"] * 5
    assert began.is_set()
    may_end.set()
    deadline = time.monotonic() + 20
    while os.path.exists(home) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not os.path.exists(home)


MANY_TOOLS = """
import resource
from sandbox import Executor
resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
with Executor("policy.yaml") as executor:
    run = executor.start()
    for number in [*range(14), 0]:
        assert run.call(f"tool{number}", {"expression": "2"}).value == 2, number
        [open("policy.yaml") for _ in range(50)]
"""


def test_many_tools_leave_descriptors_for_the_application(write_policy, tmp_path):
    entry = "  tool{0}: {{use: calculator, default: allow, env: {{NUMBER: '{0}'}}}}\n"
    write_policy("tools:\n" + "".join(map(entry.format, range(14))))
    subprocess.run([sys.executable, "-P", "-c", MANY_TOOLS], cwd=tmp_path, check=True, timeout=120)


def test_a_log_file_and_a_socket_that_the_import_opened(write_policy, tmp_path, cli):
    (tmp_path / "noting.py").write_text(
        "import socket\n"
        "log, client = open('workspace/notes.log', 'a', buffering=1), socket.socketpair()\n"
        "def note(text: str):\n    print(text, file=log)\n"
    )
    write_policy(
        "import: [noting.py]\ntools: {note: {default: allow, files: {write: [workspace]}}}"
    )
    done = cli("call", "note", '{"text": "Hello"}')
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "workspace/notes.log").read_text() == "Hello\n"
