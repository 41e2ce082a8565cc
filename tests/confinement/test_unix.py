"""What programs and their tests expect of any Unix works inside the wall."""

import errno
import os
import select
import socket
import struct
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from sandbox import pidfd
from sandbox.isolation.child import kernel
from tests.programs import SYSTEM, need

PRELUDE = "import os, socket, subprocess, sys, tempfile, threading, time\n"
EXCHANGE = """
def exchange(server, client, address):
    client.connect(address)
    client.sendall(b"ping")
    assert server.accept()[0].recv(4) == b"ping"
"""
IDIOMS = {
    "a loopback listener on any port": """
        server, client = socket.create_server(("127.0.0.1", 0)), socket.socket()
        assert server.getsockname()[0] == "127.0.0.1"
        exchange(server, client, server.getsockname())
        assert client.getpeername() == server.getsockname()
    """,
    "a listener on a fixed port, by name": """
        server = socket.create_server(("", 8000))
        assert server.getsockname() == ("0.0.0.0", 8000)
        exchange(server, socket.socket(), ("localhost", 8000))
    """,
    "listening without binding": """
        server = socket.socket()
        server.listen()
        exchange(server, socket.socket(), ("127.0.0.1", server.getsockname()[1]))
    """,
    "a port is in use until it is closed": """
        import errno
        for _ in range(100):
            with socket.create_server(("127.0.0.1", 8000)):
                try:
                    socket.socket().bind(("127.0.0.1", 8000))
                except OSError as error:
                    assert error.errno == errno.EADDRINUSE
                else:
                    assert False
    """,
    "a closed port refuses": """
        import errno
        bound = socket.socket()
        bound.bind(("127.0.0.1", 0))
        address = bound.getsockname()
        assert socket.socket().connect_ex(address) == errno.ECONNREFUSED
        bound.listen()
        bound.close()
        assert socket.socket().connect_ex(address) == errno.ECONNREFUSED
    """,
    "an HTTP server": """
        import http.server, urllib.request
        open("page.txt", "w").write("x" * 3_000_000)
        server = http.server.HTTPServer(("localhost", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = urllib.request.urlopen(f"http://localhost:{server.server_port}/page.txt")
        assert len(page.read()) == 3_000_000
    """,
    "an asyncio server": """
        import asyncio
        async def main():
            await asyncio.start_server(lambda _, writer: writer.write(b"hi"), "localhost", 8123)
            reader, _ = await asyncio.open_connection("localhost", 8123)
            assert await reader.read(2) == b"hi"
        asyncio.run(main())
    """,
    "Unix sockets": """
        for path in ("here.sock", tempfile.mktemp(), "/tmp/app.sock", "\\0abstract"):
            server = socket.socket(socket.AF_UNIX)
            server.bind(path)
            server.listen()
            assert os.fsdecode(server.getsockname()) == path
            exchange(server, socket.socket(socket.AF_UNIX), path)
    """,
    "files in /tmp": """
        import shutil, sqlite3
        os.makedirs("/tmp/idiom/a")
        open("/tmp/idiom/a/x", "w").write("text")
        os.rename("/tmp/idiom/a/x", "/tmp/idiom/y")
        os.chmod("/tmp/idiom/y", 0o600)
        os.symlink("/tmp/idiom/y", "/tmp/idiom/link")
        assert open("/tmp/idiom/link").read() == "text"
        assert os.stat("/tmp/idiom/y").st_mode == 0o100600
        shutil.move("/tmp/idiom/y", "kept")
        sqlite3.connect("/tmp/idiom/db").execute("create table t (a)")
        assert "idiom" in os.listdir("/tmp")
        shutil.rmtree("/tmp/idiom")
        assert not os.path.exists("/tmp/idiom") and open("kept").read() == "text"
    """,
    "working and running in /tmp": """
        script = '''
            mkdir -p /tmp/a/b "$TMPDIR/c/d" "$PWD/e/f" && test -d e/f && test -d "$TMPDIR/c/d" &&
            cd /tmp && cp /bin/echo a/b && cd /tmp/a && /tmp/a/b/echo ran
        '''
        assert subprocess.check_output(["sh", "-c", script]) == b"ran\\n"
    """,
    "temporary folders that are apart": """
        folders = ["/tmp", "/var/tmp", "/dev/shm"]
        for folder in folders:
            open(f"{folder}/same", "w").write(folder)
        assert [open(f"/{folder}/same").read() for folder in folders] == folders
        assert os.listdir("/dev/shm") == ["same"]
    """,
    "/tmp from many threads": """
        from concurrent.futures import ThreadPoolExecutor
        def work(number):
            with open(f"/tmp/file-{number}", "w") as file:
                file.write("x" * number)
            return os.path.getsize(f"/tmp/file-{number}")
        assert list(ThreadPoolExecutor(8).map(work, range(100))) == list(range(100))
    """,
    "shared memory": """
        from multiprocessing.shared_memory import SharedMemory
        made = SharedMemory(create=True, size=10)
        made.buf[0] = 7
        again = SharedMemory(made.name)
        assert again.buf[0] == 7
        made.unlink()
    """,
    "a terminal": """
        import pty, termios, tty
        master, slave = pty.openpty()
        tty.setraw(slave)
        termios.tcsetwinsize(slave, (24, 100))
        subprocess.run(["sh", "-c", "test -t 1 && stty size"], stdin=slave, stdout=slave)
        assert os.read(master, 100) == b"24 100\\n"
        os.close(os.open(os.ttyname(slave), os.O_RDWR))
    """,
    "a child on a terminal": """
        import pty
        pid, master = pty.fork()
        if not pid:
            os.execvp("sh", ["sh", "-c", "read word; echo $word$word"])
        os.write(master, b"ab\\n")
        lines = open(master, "rb")
        assert [lines.readline(), lines.readline()] == [b"ab\\r\\n", b"abab\\r\\n"]
    """,
    "ending a child's process group": """
        for options in ({"start_new_session": True}, {"process_group": 0}):
            bystander = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
            script = "sleep 60 & echo started; wait"
            child = subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, **options)
            child.stdout.readline()
            os.killpg(os.getpgid(child.pid), 15)
            child.communicate(timeout=10)
            bystander.communicate()
            assert (child.returncode, bystander.returncode) == (-15, 0)
    """,
    "/proc/self": """
        assert open("/proc/self/stat").read().split()[0] == str(os.getpid())
        assert "1" in os.listdir("/proc/self/fd")
    """,
    "psutil": """
        import psutil
        child, own = subprocess.Popen(["cat"], stdin=subprocess.PIPE), psutil.Process()
        assert own.memory_info().rss and own.num_threads() and psutil.virtual_memory().total
        assert {found.pid for found in psutil.process_iter()} >= {own.pid, child.pid}
        assert [(found.pid, found.name()) for found in own.children()] == [(child.pid, "cat")]
    """,
    "the count of CPUs": f"""
        assert int(subprocess.check_output("nproc")) == {len(os.sched_getaffinity(0))}
    """,
    "a user entry": """
        import getpass, grp, pwd
        entry = pwd.getpwuid(os.getuid())
        assert (entry.pw_name, entry.pw_dir) == (getpass.getuser(), os.environ["HOME"])
        assert grp.getgrgid(os.getgid()) and socket.gethostbyname(socket.gethostname())
    """,
    "load_dotenv of a file of its own": """
        import dotenv
        open("test.env", "w").write("COLOUR=red")
        assert dotenv.load_dotenv("test.env") and os.environ["COLOUR"] == "red"
    """,
}
POOL = """
import multiprocessing, sys
if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with context.Pool(2) as pool, context.Manager() as manager, context.Lock():
        print(pool.map(abs, [-4, 5]), manager.list([1])[0], context.Value("i", 2).value)
"""


def program(idiom):
    return PRELUDE + EXCHANGE + textwrap.dedent(idiom)


@pytest.mark.parametrize("idiom", IDIOMS.values(), ids=IDIOMS)
def test_in_unrestricted_python(python, idiom):
    result = python("files: {write: [.]}, limits: {processes: 8}")(program(idiom))
    assert result.status == "ok", result.content


@pytest.mark.slow
@pytest.mark.parametrize("idiom", IDIOMS.values(), ids=IDIOMS)
def test_in_a_command(command, idiom):
    result = command()(sys.executable, "-c", program(idiom))
    assert result.value["exit_code"] == 0, result.content


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_with_each_start_method(command, tmp_path, method):
    call = command()
    (tmp_path / "workspace/pool.py").write_text(POOL)
    result = call(sys.executable, "pool.py", method)
    assert result.value == {"exit_code": 0, "stdout": "[4, 5] 1 2\n", "stderr": ""}


def test_both_ends_of_a_connection_see_the_port_that_was_asked_for(python):
    try:
        os.close(pidfd.copy_descriptor(os.getpid(), 1))
    except PermissionError:
        pytest.skip("This host forbids pidfd_getfd, as Docker does.")
    code = """
        server = socket.create_server(("127.0.0.1", 8000))
        client = socket.create_connection(("127.0.0.1", 8000))
        accepted, _ = server.accept()
        assert accepted.getpeername() == client.getsockname()
        [client.getpeername(), accepted.getsockname(), socket.socket().getsockname()]
    """
    names = python("limits: {processes: 1}")(program(code)).value["value"]
    assert names == [["127.0.0.1", 8000], ["127.0.0.1", 8000], ["0.0.0.0", 0]]


SERVER = """
import os, socket
tcp, unix = socket.create_server(("0.0.0.0", PORT)), socket.socket(socket.AF_UNIX)
unix.bind("server.sock")
unix.listen()
open("pid", "w").write(str(os.getpid()))
os.rename("pid", "ready")
open("done").read()
"""
CLIENT = """
import socket
tcp, unix = socket.socket(), socket.socket(socket.AF_UNIX)
[tcp.connect_ex(("127.0.0.1", PORT)), unix.connect_ex("server.sock")]
"""


def wait_for(path, call):
    while not path.exists():
        assert not call.done(), call.result().content
        time.sleep(0.01)


@pytest.fixture
def served(make_executor, tmp_path):
    """A run with a call that listens, on a port that the host also has."""
    tool = "default: allow, after_untrusted: allow, options: {restricted: false}"
    policy = f"workdir: workspace\nfiles: {{write: [.]}}\ntools:\n  run_python: {{{tool}}}"
    executor = make_executor(f"{policy}\n  second: {{use: run_python, {tool}}}")
    run, folder = executor.start(), tmp_path / "workspace"
    os.mkfifo(folder / "done")
    with socket.create_server(("127.0.0.1", 0)) as hosts, ThreadPoolExecutor() as pool:
        port = str(hosts.getsockname()[1])
        call = pool.submit(run.call, "run_python", {"code": SERVER.replace("PORT", port)})
        wait_for(folder / "ready", call)
        try:
            yield executor, run, {"code": CLIENT.replace("PORT", port)}
        finally:
            (folder / "done").write_text("")
        assert not select.select([hosts], [], [], 0)[0]


def test_a_listener_is_for_its_own_run_alone(served):
    executor, run, client = served
    assert run.call("second", client).value["value"] == [0, 0]
    for tool in ("run_python", "second"):
        assert executor.start().call(tool, client).value["value"] == [errno.ECONNREFUSED] * 2


def test_the_hosts_programs_cannot_connect_to_its_unix_socket(served, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "workspace")
    with socket.socket(socket.AF_UNIX) as unix, pytest.raises(ConnectionRefusedError):
        unix.connect("server.sock")


def test_its_port_is_on_loopback_and_drops_the_hosts_connections(served, tmp_path):
    server = psutil.Process(int((tmp_path / "workspace/ready").read_text()))
    (listener,) = server.net_connections("tcp")
    assert listener.laddr.ip == "127.0.0.1"
    accept_all = kernel.Filter(struct.pack("HBBI", 6, 0, 0, 2**32 - 1))
    with socket.socket() as probe:
        try:
            probe.setsockopt(socket.SOL_SOCKET, 26, accept_all.header)  # SO_ATTACH_FILTER
        except PermissionError:
            pytest.skip("This kernel does not let this user filter a TCP socket.")
    with pytest.raises(TimeoutError):
        socket.create_connection(tuple(listener.laddr), 0.2)


def test_a_terminal_whose_number_has_passed_to_the_host_is_out_of_reach(python, tmp_path):
    call, folder = python("files: {write: [.]}"), tmp_path / "workspace"
    code = """
        import os, time
        master, slave = os.openpty()
        name = os.ttyname(slave)
        os.close(master), os.close(slave)
        open("closed", "w").close()
        while not os.path.exists("reused"):
            time.sleep(0.01)
        os.open(name, os.O_RDWR)
    """
    with ThreadPoolExecutor() as pool:
        result = pool.submit(call, code)
        wait_for(folder / "closed", result)
        ours = os.openpty()  # Linux gives out the lowest free number
        (folder / "reused").touch()
        assert "PermissionError" in result.result().content
    list(map(os.close, ours))


def test_tmp_is_new_for_each_call(python):
    call, name = python(), f"/tmp/sandbox-test-{os.urandom(8).hex()}"
    assert call(f"open({name!r}, 'w').close()").status == "ok"
    assert call(f"import os; os.path.exists({name!r})").value["value"] is False
    assert not os.path.exists(name)


def test_the_host_keeps_nothing_open_after_the_executor_closes(python):
    def held():
        return {os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}

    before, call = held(), python()
    assert call(program(IDIOMS["Unix sockets"]) + "os.openpty()").status == "ok"
    call.executor.close()
    assert not [path for path in held() - before if "/pts/" in path or "/socket-" in path]


def test_node_knows_itself_and_reaches_its_own_server(command):
    script = """
        const os = require('os'), server = require('http').createServer((_, out) => out.end('hi'));
        server.listen(3000, async () => {
          const text = await (await fetch('http://localhost:3000')).text();
          console.log(text, os.userInfo().username, process.memoryUsage().rss > 0);
          process.exit();
        });
    """
    assert command()(need("node", SYSTEM), "-e", script).value["stdout"] == "hi sandbox true\n"


@pytest.mark.slow
def test_java_compiles_and_runs_although_it_reserves_more_than_the_limit(command, tmp_path):
    call, source = command(), tmp_path / "workspace/Main.java"
    source.write_text("""
        class Main { public static void main(String[] arguments) throws Exception {
            new java.net.Socket("localhost", new java.net.ServerSocket(0).getLocalPort());
            System.out.print(java.io.File.createTempFile("abc", "").exists());
        } }
    """)
    assert call(need("javac", SYSTEM), "Main.java").value["stderr"] == ""
    assert call("java", "-Xms1g", "Main").value == {"exit_code": 0, "stdout": "true", "stderr": ""}


def test_paths_are_settled_outside_the_host(python, monkeypatch):
    from sandbox.isolation.linux.supervisor import Supervisor

    call, seen, answer = python(), [], Supervisor.answer_next
    monkeypatch.setattr(Supervisor, "answer_next", lambda self: (seen.append(1), answer(self)))
    assert call("import os\nfor _ in range(1000): os.stat('/usr')").status == "ok"
    assert len(seen) < 100
