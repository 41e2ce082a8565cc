import socket
import threading
import time
from contextlib import contextmanager

import uvicorn

from sandbox.store import calls


def records(executor, result):
    """The bodies of a call's records: its decision first, its outcome last."""
    return [record.body for record in calls.history(executor.store.database.read, result.id)]


def names(executor):
    return [schema["function"]["name"] for schema in executor.schemas()]


@contextmanager
def web_app(make):
    """Serves what `make` returns for a loopback port, and gives that port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        config = uvicorn.Config(make(port), log_config=None, ws="none", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            eventually(lambda: server.started)
            yield port
        finally:
            server.should_exit = True
            thread.join()


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found
