"""Every load here is bounded, so that a test does no harm if its guard fails."""

import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

BOTH = pytest.mark.parametrize("isolation", ["kernel", "process"])
SPIN = "import time\nend = time.time() + 20\nwhile time.time() < end: pass"


def assert_hit(result, limit):
    assert (result.status, result.limit) == ("timeout" if limit == "timeout" else "limit", limit)
    assert limit in result.content


@BOTH
def test_timeout_ends_the_worker(python, isolation, tmp_path, are_gone):
    call = python("limits: {timeout: 0.5s}, files: {write: [.]}", isolation=isolation)
    code = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(20)"
    assert_hit(call(code), "timeout")
    assert are_gone([int((tmp_path / "workspace/pid").read_text())])
    assert call("1 + 1").value["value"] == 2


@BOTH
def test_cpu(python, isolation):
    assert_hit(python("limits: {cpu: 0.2s}", isolation=isolation)(SPIN), "cpu")


@pytest.mark.slow
def test_cpu_counts_the_whole_tree(python):
    call = python("limits: {cpu: 0.5s, processes: 2}")
    code = """
        import os, signal, time
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that nobody is told what they used
        for _ in range(8):
            reader, writer = os.pipe()
            if not os.fork():
                while time.process_time() < 0.2: pass
                os._exit(0)
            os.close(writer); os.read(reader, 1); time.sleep(0.02)
    """
    assert_hit(call(code), "cpu")


@BOTH
def test_memory(python, isolation):
    call = python("limits: {memory: 50MB}", isolation=isolation)
    assert call("len(b'x' * 20_000_000)").status == "ok"
    assert_hit(call("import time; held = b'x' * 200_000_000; time.sleep(5)"), "memory")


@pytest.mark.parametrize(
    "hoard",
    [
        "m = mmap.mmap(-1, 200 << 20); m.write(b'x' * (1 << 20))",
        "held = [mmap.mmap(-1, 20 << 20) for _ in range(10)]",
        # Marked as stack, which the kernel's data limit leaves out.
        "m = mmap.mmap(-1, 200 << 20, mmap.MAP_PRIVATE | 0x100)\n"
        "for _ in range(200): m.write(b'x' * (1 << 20))",
        "for _ in range(6):\n if not os.fork(): held = b'x' * (30 << 20); break",
        "import contextlib, socket\n"
        "held = [end for _ in range(200) for end in socket.socketpair()]\n"
        "for end in held:\n end.setblocking(False)\n"
        " with contextlib.suppress(BlockingIOError): end.sendall(bytes(1 << 20))",
    ],
    ids=["shared", "many shared", "stack", "children", "sockets"],
)
def test_memory_that_the_kernels_limit_misses(python, hoard):
    call = python("limits: {memory: 60MB, processes: 8}")
    assert_hit(call(f"import mmap, os, time\n{hoard}\ntime.sleep(5)"), "memory")


def test_what_waits_in_tcp_buffers_counts_as_memory(python):
    with socket.create_server(("127.0.0.1", 0), backlog=200) as deaf:
        port = deaf.getsockname()[1]
        call = python(f"limits: {{memory: 20MB}}, network: ['127.0.0.1:{port}']")
        code = f"""
            import socket, time
            held = [socket.create_connection(("127.0.0.1", {port})) for _ in range(100)]
            for connection in held:
                connection.send(bytes(SIZE), socket.MSG_DONTWAIT)
            time.sleep(SECONDS)
        """
        assert call(code.replace("SIZE", "1").replace("SECONDS", "0.3")).status == "ok"
        assert_hit(call(code.replace("SIZE", "1 << 20").replace("SECONDS", "9")), "memory")


@pytest.mark.parametrize(
    ("family", "address"), [("AF_INET", ("127.0.0.1", 8000)), ("AF_UNIX", "socket")]
)
def test_so_does_what_waits_in_connections_that_nobody_holds(python, family, address):
    code = f"""
        import socket, time
        server = socket.socket(socket.{family})
        server.bind({address!r})
        server.listen()
        for _ in range(120):
            with socket.socket(socket.{family}) as client:
                client.connect({address!r})
                client.send(bytes(1 << 20), socket.MSG_DONTWAIT)
        time.sleep(9)
    """
    assert_hit(python("limits: {memory: 15MB}")(code), "memory")


def test_a_process_that_ends_while_it_is_measured_counts_as_nothing(monkeypatch):
    from sandbox.isolation.linux import meter

    with subprocess.Popen(["true"]) as ended:
        os.waitid(os.P_PID, ended.pid, os.WEXITED | os.WNOWAIT)
        monkeypatch.setattr(os, "listdir", lambda _: [])  # as /proc/PID/task is, at the very end
        assert meter._memory(ended.pid, exact=True) == 0


def test_pages_that_forks_share_count_once(python):
    code = """
        import os, time
        held = b'x' * (30 << 20)
        for _ in range(5):
            if not os.fork():
                time.sleep(5); os._exit(0)
        time.sleep(0.2)
    """
    assert python("limits: {memory: 70MB, processes: 8}")(code).status == "ok"


@pytest.mark.parametrize(
    "code",
    [
        "import ctypes, os; os.fstat(ctypes.CDLL(None).memfd_create(b'x', 0))",
        "import ctypes; assert ctypes.CDLL(None).shmget(0, 0, 0) != -1",
        "open('/dev/shm/x', 'xb').write(bytes(20 << 20))",
        "import os; os.write(os.open('/dev/fd/%d' % os.open('/etc/passwd', 0), 1), b'x')",
        "import os; [os.openpty() for _ in range(40)]",
        "import socket; [socket.create_server(('127.0.0.1', 0)) for _ in range(80)]",
        "import os, tempfile; os.posix_fallocate(tempfile.mkstemp()[0], 0, 20 << 20)",
        "import resource as r; r.setrlimit(r.RLIMIT_DATA, (-1, -1))",
    ],
)
def test_ways_round_the_limits_are_closed(python, code):
    assert python("limits: {disk: 1MB}")(code).status in ("error", "limit")


@BOTH
def test_disk_for_one_file(python, isolation, tmp_path):
    call = python("limits: {disk: 1MB}, files: {write: [.]}", isolation=isolation)
    assert_hit(call("open('big', 'wb').write(bytes(5_000_000))"), "disk")
    assert (tmp_path / "workspace/big").stat().st_size <= 1_000_000


@pytest.mark.parametrize(
    "opening", ["open(str(n), 'wb')", "tempfile.TemporaryFile()"], ids=["named", "unnamed"]
)
def test_disk_for_many_files(python, opening):
    code = f"""
        import tempfile, time
        held = []
        for n in range(200):
            held.append({opening}); held[-1].write(bytes(900_000)); time.sleep(0.01)
    """
    assert_hit(python("limits: {disk: 2MB}, files: {write: [.]}")(code), "disk")


def test_what_others_write_is_not_charged(python, tmp_path):
    call = python("limits: {disk: 1MB}")
    call("0")
    writer = threading.Timer(0.1, (tmp_path / "other").write_bytes, [bytes(20_000_000)])
    writer.start()
    assert call("import time; time.sleep(0.5)").status == "ok"
    writer.join()


@pytest.mark.parametrize("own", ["pass", "os.rename('old', 'new')", "open('old', 'a').write('x')"])
def test_what_the_owner_saves_in_a_grant_is_not_charged(python, tmp_path, own):
    call = python("limits: {disk: 1MB}, files: {write: [.]}")
    folder = tmp_path / "workspace"
    (folder / "old").write_bytes(bytes(900_000))
    code = f"""
        import os, time
        {own}
        open('started', 'wb').write(bytes(500_000))
        while not os.path.exists('done'): time.sleep(0.05)
    """
    with ThreadPoolExecutor() as pool:
        result = pool.submit(call, code)
        while not (result.done() or (folder / "started").exists()):
            time.sleep(0.01)
        (folder / "dataset").write_bytes(bytes(20_000_000))
        (folder / "done").touch()
    assert result.result().status == "ok"


def test_what_is_moved_in_from_the_scratch_folder_is_charged(python):
    code = """
        import os, time
        for n in range(20):
            open(draft := os.path.expanduser('~/draft'), 'wb').write(bytes(900_000))
            os.rename(draft, str(n))
    """
    assert_hit(python("limits: {disk: 2MB}, files: {write: [.]}")(code), "disk")


@BOTH
def test_processes(python, isolation):
    code = """
        import os, time
        for _ in range(20):
            if not os.fork():
                time.sleep(5); os._exit(0)
        time.sleep(2)
    """
    assert_hit(python("limits: {processes: 4}", isolation=isolation)(code), "processes")


def test_the_process_limit_is_on_those_alive_at_once(python):
    code = "import subprocess\n[subprocess.call(['true']) for _ in range(30)]"
    assert python("limits: {processes: 1}")(code).value["value"] == [0] * 30


@pytest.mark.parametrize("start", ["os.fork() or open('made', 'w')", "os.system('touch made')"])
def test_no_children_by_default(python, start, tmp_path):
    code = f"import os, time\n{start}\ntime.sleep(0.1)"
    python("files: {write: [.]}")(code)
    assert not (tmp_path / "workspace/made").exists()
    python("files: {write: [.]}, limits: {processes: 2}")(code)
    assert (tmp_path / "workspace/made").exists()


def test_threads_are_bounded(python):
    code = """
        import threading, time
        threading.stack_size(1 << 16)
        for _ in range(600):
            threading.Thread(target=time.sleep, args=[5], daemon=True).start()
    """
    assert "can't start new thread" in python()(code).content


@BOTH
def test_long_output_is_cut_with_a_note(make_executor, isolation):
    def talk(times: int):
        return "好" * times

    policy = "limits: {output: 1kB}\ntools: {talk: {default: allow, after_untrusted: allow}}"
    run = make_executor(policy, talk, isolation=isolation).start()
    for times in (400, 10_000_000):
        result = run.call("talk", {"times": times})
        assert (result.status, result.limit, result.value) == ("ok", "output", "好" * 333)
        assert "cut" in result.content
    assert run.call("talk", {"times": 333}).limit is None


@pytest.mark.parametrize("ending", ["", "; sleep 20"], ids=["return", "timeout"])
@pytest.mark.parametrize(
    "start", ["sleep 20 &", "setsid sleep 20 &", "nohup setsid sh -c 'trap \"\" TERM; sleep 20' &"]
)
@pytest.mark.slow
def test_nothing_is_left_running(command, start, ending, are_gone):
    call = command("limits: {timeout: 1s}")
    started = time.monotonic()
    result = call("sh", "-c", f"({start} echo $!); sleep 0.1{ending}")
    assert result.status == ("timeout" if ending else "ok")
    assert are_gone([int(result.value["stdout"])])
    assert time.monotonic() - started < 15  # the straggler's pipe did not hold up the answer


def test_a_brief_call_returns_only_once_its_straggler_is_gone(command, monkeypatch):
    monkeypatch.setattr("sandbox.isolation.job.SAMPLE_SECONDS", 10)
    call = command()
    for _ in range(20):
        assert not psutil.pid_exists(int(call("sh", "-c", "sleep 20 & echo $!").value["stdout"]))


def test_the_scratch_folder_is_removed_whatever_was_done_to_it(python):
    call = python()
    code = """
        import os
        home = os.getcwd()
        for _ in range(1500):
            os.mkdir("deeper"); os.chdir("deeper")
        os.chmod(home + "/deeper/deeper", 0); os.chmod(home, 0)
        home
    """
    home = call(code).value["value"]
    call.executor.close()
    assert not os.path.lexists(os.path.dirname(home))


def test_a_quick_call_that_writes_too_much_says_so(python):
    code = "for n in range(8): open(str(n), 'wb').write(bytes(900_000))"
    assert_hit(python("limits: {disk: 1MB}, files: {write: [.]}")(code), "disk")


def test_samples_are_far_apart_only_while_no_limit_is_near(tmp_path):
    from sandbox.grants import Grants, Limits
    from sandbox.isolation.job import SAMPLE_SECONDS, WATCH_SECONDS
    from sandbox.isolation.linux.group import Group
    from sandbox.isolation.linux.meter import Meter

    def pause(**near):
        limits = Limits(**{"memory": 10**15, "disk": 10**15, "cpu": 10**6} | near)
        me = Group(os.getpid(), str(tmp_path), kill=None)
        meter = Meter(me, Grants(str(tmp_path), limits=limits), psutil.Process().memory_info().rss)
        meter.passed_limit()
        return meter.pause()

    assert pause() == WATCH_SECONDS
    for near in ({"memory": 0}, {"disk": 10**8}, {"cpu": 0.01}):
        assert pause(**near) == SAMPLE_SECONDS
