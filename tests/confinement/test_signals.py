"""A signal that arrives while the supervisor is being asked changes no result."""

import socket
import threading
from contextlib import suppress

import pytest

TIMER = """
import encodings.idna, os, signal, socket, subprocess, threading
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
"""


@pytest.fixture
def port():
    def accept_all():
        with suppress(OSError):
            while True:
                listener.accept()[0].close()

    with socket.create_server(("127.0.0.1", 0), backlog=1000) as listener:
        threading.Thread(target=accept_all, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    "action",
    [
        "socket.create_connection(('127.0.0.1', PORT)).getpeername()",
        "os.chmod('.', 0o700); os.utime('.')",
        "os.stat('.'); os.listdir(); open('/tmp/x', 'w').close(); os.unlink('/tmp/x')",
        "socket.create_server(('127.0.0.1', 0)).getsockname()",
        "os.waitpid(os.fork() or os._exit(0), 0)",
        "os.kill(os.getpid(), 0)",
        "thread = threading.Thread(); thread.start(); thread.join()",
    ],
    ids=["connect", "chmod", "paths", "listen", "fork", "kill", "thread"],
)
def test_a_tool_with_a_timer_is_never_interrupted(python, port, action):
    call = python(f"network: ['127.0.0.1:{port}'], limits: {{processes: 4}}")
    result = call(f"{TIMER}PORT = {port}\nfor _ in range(200): {action}")
    assert result.status == "ok", result


def test_a_program_is_never_told_that_an_unconnected_socket_is_connected(command, port):
    script = f"""{TIMER}
for _ in range(300):
    try:
        connection = socket.create_connection(('127.0.0.1', {port}))
    except ConnectionAbortedError:
        continue
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
    connection.getpeername()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    result = command(f"network: ['127.0.0.1:{port}']")("python", "-c", script)
    assert result.value == {"exit_code": 0, "stdout": "", "stderr": ""}


def test_a_handler_still_interrupts_a_wait(python):
    code = """
        import os, signal
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        os.read(os.pipe()[0], 1)
    """
    assert "ZeroDivisionError" in python()(code).content
