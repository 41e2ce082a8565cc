"""Applications fork, are stopped, and run in servers. Their calls and their log must not suffer."""

import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import urlopen

import psutil
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and the kernel's wall")

SHARED = """
import os
from sandbox import Executor

executor = Executor("policy.yaml")

def double(number):
    return executor.start().call("calculator", {"expression": f"2 * {number}"}).value

assert double(1) == 2  # a template and its thread exist before any fork
"""
WEB = """
def app(environ, respond):
    respond("200 OK", [])
    return [b"%d %d" % (double(environ["QUERY_STRING"]), os.getpid())]
"""
POOL = """
if __name__ == "__main__":
    import multiprocessing, sys
    with multiprocessing.get_context(sys.argv[1]).Pool(3, maxtasksperchild=4) as pool:
        assert pool.map(double, range(100, 160), 2) == list(range(200, 320, 2))
    assert double(3) == 6
"""


def logged(cli):
    verified = cli("audit", "verify")
    assert verified.returncode == 0, verified.stdout + verified.stderr
    return json.loads(cli("audit", "list", "--json", "--limit", 1000).stdout)


def test_gunicorn_with_the_executor_made_before_its_forks(write_policy, tmp_path, cli):
    write_policy("tools: {calculator: allow}")
    (tmp_path / "web.py").write_text(SHARED + WEB)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        options = f"--preload --workers 3 --threads 4 --max-requests 30 --bind fd://{descriptor}"
        command = [sys.executable, "-m", "gunicorn", *options.split(), "web:app"]
        server = subprocess.Popen(command, cwd=tmp_path, pass_fds=[descriptor])

    def ask(number):
        with urlopen(f"http://127.0.0.1:{port}/?{number}", timeout=60) as reply:
            return list(map(int, reply.read().split()))

    try:
        with ThreadPoolExecutor(8) as clients:
            answers, pids = zip(*clients.map(ask, range(200)), strict=True)
        tree = psutil.Process(server.pid).children(recursive=True)
    finally:
        server.terminate()
        server.wait(60)
    assert answers == tuple(range(0, 400, 2))
    assert len(set(pids)) > 1
    assert not running(tree)
    assert [call["status"] for call in logged(cli)] == ["ok"] * 201


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_of_processes(write_policy, tmp_path, cli, method):
    write_policy("tools: {calculator: allow}")
    (tmp_path / "pool.py").write_text(SHARED + POOL)
    subprocess.run([sys.executable, "pool.py", method], cwd=tmp_path, check=True, timeout=120)
    done = {call["arguments"]["expression"] for call in logged(cli) if call["status"] == "ok"}
    assert done >= {f"2 * {number}" for number in range(100, 160)}


@pytest.mark.parametrize(
    ("stop", "status"), [(signal.SIGTERM, "unknown"), (signal.SIGINT, "error")]
)
def test_a_host_that_is_stopped_in_a_call(write_policy, tmp_path, cli, stop, status):
    write_policy("workdir: workspace\nfiles: {write: [.]}\ntools: {run_command: allow}")
    arguments = json.dumps({"argv": ["sh", "-c", "touch started; sleep 30"]})
    command = [sys.executable, "-P", "-m", "sandbox", "call", "run_command", arguments]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE) as host:
        while not (tmp_path / "workspace/started").exists():
            assert host.poll() is None
            time.sleep(0.01)
        tree = psutil.Process(host.pid).children(recursive=True)
        host.send_signal(stop)
        assert b"Traceback" not in host.stderr.read()
    assert not running(tree)
    assert [call["status"] for call in logged(cli)] == [status]


def running(processes):
    assert processes
    alive = psutil.wait_procs(processes, timeout=5)[1]
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
