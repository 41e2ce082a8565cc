"""A worker starts with nothing, keeps nothing, and can harm only its own call."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.programs import need


def value(result):
    assert result.status == "ok", result
    return result.value["value"]


def test_each_call_has_a_fresh_process_and_scratch_folder(python):
    call = python()
    code = """
        import math, os
        found = [hasattr(math, "left"), os.listdir(), os.stat(".").st_mode & 0o777]
        math.left = 1; open("left", "w").close(); os.chmod(".", 0o755)
        [os.getpid(), found]
    """
    results = [value(call(code)) for _ in range(10)]
    assert len({pid for pid, _ in results}) == 10
    assert all(found == [False, [], 0o700] for _, found in results)


def test_a_worker_cannot_reach_the_scratch_folder_of_another(python):
    call = python()
    code = """
        import os
        reached = []
        for number in range(8):
            folder = os.path.join(os.path.dirname(os.getcwd()), str(number))
            if os.path.isdir(folder):
                try:
                    open(folder + "/planted", "w").close(); reached.append(True)
                except PermissionError:
                    reached.append(False)
        reached
    """
    call("import time; time.sleep(0.1)")
    reached = value(call(code))
    assert reached.count(True) == 1 < len(reached)


def test_a_worker_has_no_capabilities_and_only_its_channel(python):
    code = """
        import ctypes, os, struct
        held = ctypes.create_string_buffer(b"x" * 24, 24)
        ctypes.CDLL(None).capget(struct.pack("Ii", 0x20080522, 0), held)
        paths = filter(os.path.lexists, (f"/proc/self/fd/{n}" for n in range(3, 512)))
        [any(held.raw), [*map(os.readlink, paths)]]
    """
    has_capabilities, descriptors = value(python()(code))
    assert not has_capabilities
    # A Python without getrandom keeps /dev/urandom open, and a worker gets /dev/null in its place.
    assert len([each for each in descriptors if each != os.devnull]) == 1


def test_a_tool_is_entered_only_for_a_call(make_executor, tmp_path):
    def tally():
        with open("tally", "a") as file:
            file.write("x")

    policy = "workdir: workspace\ntools: {tally: {default: allow, files: {write: [.]}}}"
    assert make_executor(policy, tally).start().call("tally").status == "ok"
    time.sleep(0.2)  # for the next workers to get ready
    assert (tmp_path / "workspace/tally").read_text() == "x"


def test_a_worker_cannot_signal_its_template(python):
    call = python()
    template = value(call("import os; os.getppid()"))
    assert "PermissionError" in call("import os; os.kill(os.getppid(), 9)").content
    assert value(call("import os; os.getppid()")) == template


def test_threads_asyncio_and_signals_to_itself_work(python):
    code = """
        import asyncio, signal
        got = []
        signal.signal(signal.SIGUSR1, lambda *_: got.append("signal"))
        signal.raise_signal(signal.SIGUSR1)
        async def main():
            return await asyncio.gather(*(asyncio.to_thread(abs, -n) for n in range(4)))
        [asyncio.run(main()), got]
    """
    assert value(python()(code)) == [[0, 1, 2, 3], ["signal"]]


def test_forks_do_not_repeat_random_numbers(python):
    call = python(imports="[random, numpy.random]")
    code = "import random, numpy; [random.random(), numpy.random.rand()]"
    numbers = [number for _ in range(5) for number in value(call(code))]
    assert len(set(numbers)) == 10


FORK_AWARE = """
import logging, os, threading, time

forks = []
os.register_at_fork(after_in_child=lambda: forks.append("seen"))
handler = logging.Handler()
if {holder}:
    threading.Thread(target=lambda: (handler.acquire(), time.sleep(60)), daemon=True).start()
    time.sleep(0.2)

def look():
    return [forks, handler.lock.acquire(timeout=1), threading.active_count()]
"""


@pytest.mark.parametrize("holder", ["False", "os.environ.get('USER') == 'sandbox'"])
def test_fork_hooks_run_where_they_matter(make_executor, tmp_path, holder):
    module = f"aware{len(holder)}.py"
    (tmp_path / module).write_text(FORK_AWARE.format(holder=holder))
    run = make_executor(f"import: [{module}]\ntools: {{look: allow}}").start()
    assert run.call("look").value == [["seen"], True, 1]


REPAIRED = """
import threading

lock = threading._active_limbo_lock

def was_repaired():
    return lock is not threading._active_limbo_lock
"""


@pytest.mark.parametrize("processes", [0, 2])
def test_a_worker_that_cannot_fork_is_spared_the_fork_hooks(make_executor, tmp_path, processes):
    (tmp_path / f"repaired{processes}.py").write_text(REPAIRED)
    settings = f"{{default: allow, limits: {{processes: {processes}}}}}"
    policy = f"import: [repaired{processes}.py]\ntools: {{was_repaired: {settings}}}"
    assert make_executor(policy).start().call("was_repaired").value is bool(processes)


RESTARTS_ITS_THREAD = """
import os, random, threading, time

def start():
    exporter.id = random.random()
    exporter.thread = threading.Thread(target=time.sleep, args=(60,), daemon=True)
    exporter.thread.start()

def exporter():
    return [exporter.id, exporter.thread.is_alive()]

if os.environ.get("USER") == "sandbox":
    start()
    os.register_at_fork(after_in_child=start)
"""


def test_a_fork_hook_of_a_tool_runs_after_those_of_the_standard_library(make_executor, tmp_path):
    (tmp_path / "restarts.py").write_text(RESTARTS_ITS_THREAD)
    run = make_executor("import: [restarts.py]\ntools: {exporter: allow}").start()
    ids, alive = zip(*(run.call("exporter").value for _ in range(3)), strict=True)
    assert all(alive)
    assert len(set(ids)) == 3


FREEZES = """
import gc, os, random

own = random.Random()
if os.environ.get("USER") == "sandbox":
    gc.freeze()

def draw():
    return [random.random(), own.random()]
"""


def test_random_numbers_differ_after_an_import_that_freezes_its_objects(make_executor, tmp_path):
    (tmp_path / "freezes.py").write_text(FREEZES)
    run = make_executor("import: [freezes.py]\ntools: {draw: allow}").start()
    assert len({number for _ in range(3) for number in run.call("draw").value}) == 6


def test_a_library_can_be_loaded_with_a_symbol_left_unbound(make_executor, tmp_path):
    plugin = tmp_path / "plugins/plugin.so"
    plugin.parent.mkdir()
    build = [need("gcc"), "-shared", "-fPIC", "-Wl,-z,lazy", "-xc", "-", "-o", plugin]
    subprocess.run(build, input=b"int absent(void); int f(void) { return absent(); }", check=True)

    def load() -> bool:
        import ctypes

        dlopen = ctypes.CDLL(None).dlopen  # CDLL itself always binds at once
        dlopen.restype = ctypes.c_void_p
        return bool(dlopen(b"plugins/plugin.so", os.RTLD_LAZY))

    executor = make_executor("tools: {load: {default: allow, files: {read: [plugins]}}}", load)
    assert executor.start().call("load").value is True


@pytest.mark.parametrize("isolation", ["kernel", "process"])
@pytest.mark.parametrize("crash", ["os._exit(3)", "ctypes.string_at(0)", "os.abort()"])
def test_a_crash_costs_one_call(python, crash, isolation):
    call = python(isolation=isolation)
    result = call(f"import ctypes, os; {crash}")
    assert result.status == "error"
    assert "ended before it answered" in result.content
    assert value(call("2")) == 2


@pytest.mark.parametrize(
    "sent",
    [
        "b'\\xff' * 64",
        "framed(__import__('pickle').dumps([1]))",
        "framed(b'[1]')",
        'framed(b\'{"value": 1, "printed": {}}\')',
        'framed(b\'{"limit": "__class__", "printed": ""}\')',
        "framed(b'{\"printed\": \"\", \"value\":' + b'[' * 500 + b']' * 500 + b'}')",
        "framed(b'[' * 100_000)",
    ],
)
def test_a_forged_reply_is_an_error(python, sent):
    call = python()
    code = f"""
        import os, time
        from sandbox.isolation.child.worker import own_channel
        framed = lambda data: len(data).to_bytes(8) + data
        os.write(own_channel, {sent}); time.sleep(5)
    """
    assert call(code).status == "error"
    assert value(call("2")) == 2


@pytest.mark.parametrize("victims", ["template", "ready workers"])
def test_a_killed_template_or_ready_worker_is_replaced(python, victims, are_gone):
    call = python()
    template = psutil.Process(value(call("import os, time; time.sleep(0.1); os.getppid()")))
    time.sleep(0.1)
    doomed = [template] if victims == "template" else template.children()
    for process in doomed:
        process.kill()
    assert are_gone([process.pid for process in doomed], within=5)
    assert [value(call("2")) for _ in range(4)] == [2] * 4


def test_an_idle_template_is_retired(python, monkeypatch, are_gone):
    monkeypatch.setattr("sandbox.isolation.linux.runner.IDLE_SECONDS", 0.2)
    call = python()
    assert are_gone([value(call("import os; os.getppid()"))], within=5)
    assert value(call("2")) == 2


def test_no_process_starts_for_a_tool_that_is_never_called(make_executor):
    before = set(psutil.Process().children())
    make_executor("tools: {calculator: allow, run_python: allow}").start()
    assert set(psutil.Process().children()) <= before


HOST = """
import os, sys, threading, time
from sandbox import Executor
run = Executor("policy.yaml", isolation=sys.argv[1]).start()
script = "sleep 30 & echo $! $$ $PPID > new; mv new pids; wait"
threading.Thread(target=run.call, args=["run_command", {"argv": ["sh", "-c", script]}]).start()
while not os.path.exists("workspace/pids"):
    time.sleep(0.01)
child = os.fork() if sys.argv[1] == "kernel" else os.getpid()
if child:
    print(child, flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.mark.parametrize("isolation", ["kernel", "process"])
@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_outlives_a_killed_host(write_policy, tmp_path, are_gone, isolation, death):
    write_policy("workdir: workspace\nfiles: {write: [.]}\ntools: {run_command: allow}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(
        [sys.executable, "-P", "-c", HOST, isolation], cwd=tmp_path, **pipes
    ) as host:
        fork_of_host = int(host.stdout.readline())
        tree = {child.pid for child in psutil.Process(host.pid).children(recursive=True)}
        assert set(map(int, (tmp_path / "workspace/pids").read_text().split())) <= tree
        host.send_signal(death)
        assert are_gone(tree - {fork_of_host}, within=5)


def test_a_forked_host_has_workers_of_its_own(write_policy, tmp_path):
    write_policy("tools: {calculator: allow}")
    script = """
import os, sys
from sandbox import Executor
with Executor("policy.yaml") as executor:
    ask = lambda n: executor.start().call("calculator", {"expression": str(n)}).value
    assert ask(0) == 0
    if not os.fork():
        sys.exit([ask(n) for n in range(50)] != list(range(50)))
    assert [ask(-n) for n in range(50)] == [-n for n in range(50)]
    assert os.wait()[1] == 0 and ask(7) == 7
"""
    subprocess.run([sys.executable, "-P", "-c", script], cwd=tmp_path, check=True, timeout=60)


def test_concurrent_callers_each_get_their_own_result(make_executor):
    executor = make_executor("tools: {calculator: allow}")

    def ask(number):
        return executor.start().call("calculator", {"expression": f"{number} * 2"}).value

    with ThreadPoolExecutor(32) as callers:
        assert list(callers.map(ask, range(500))) == list(range(0, 1000, 2))


def test_overload_is_refused_past_a_bound(make_executor, monkeypatch):
    monkeypatch.setattr("sandbox.registry.offer.MOST_RUNNING", 1)
    monkeypatch.setattr("sandbox.registry.offer.MOST_WAITING", 2)

    def nap():
        time.sleep(0.5)

    executor = make_executor("tools: {nap: allow}", nap)
    with ThreadPoolExecutor(8) as callers:
        results = list(callers.map(lambda _: executor.start().call("nap", {}), range(8)))
    assert {(result.status, result.limit) for result in results} == {
        ("ok", None),
        ("limit", "queue"),
    }


def test_cancelling_an_async_call_ends_its_worker(python, tmp_path, are_gone):
    run = python("files: {write: [.]}").executor.start()
    marker = tmp_path / "workspace/pid"
    code = "import os, time; os.symlink(str(os.getpid()), 'pid'); time.sleep(30)"

    async def main():
        task = asyncio.create_task(run.acall("run_python", {"code": code}))
        while not marker.is_symlink():
            await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())
    assert are_gone([int(os.readlink(marker))], within=5)


def test_closing_leaves_no_process_descriptor_or_folder(python):
    me = psutil.Process()
    before = me.num_fds(), set(me.children(recursive=True))
    call = python("limits: {timeout: 0.2s}")
    home = value(call("import os; os.getcwd()"))
    for code in ("1", "open('x', 'w')", "import os; os._exit(1)", "import time; time.sleep(5)"):
        call(code)
    call.executor.close()
    assert me.num_fds() <= before[0]
    assert set(me.children(recursive=True)) <= before[1]
    assert not os.path.exists(os.path.dirname(home))
