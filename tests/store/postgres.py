"""A real PostgreSQL for tests. Import the fixtures into a conftest or a test module:

from tests.store.postgres import location, postgres_url  # noqa: F401
"""

import atexit
import glob
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from functools import cache
from pathlib import Path

import psycopg
import pytest

from tests.programs import need


class Server:
    """Listens on loopback only, and keeps its data in a folder of its own."""

    def __init__(self):
        self.programs = _programs()
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        # PostgreSQL refuses to run as root.
        self.user = {"user": 65534, "group": 65534, "extra_groups": []} if os.getuid() == 0 else {}
        if self.user:
            os.chown(self.folder, 65534, 65534)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.numbers = itertools.count()
        self.password = os.urandom(8).hex()
        (self.folder / "password").write_text(self.password)
        (self.folder / "password").chmod(0o644)
        options = ["-D", "data", "-U", "test", "-A", "password", "--pwfile", "password"]
        subprocess.run(
            [self.programs / "initdb", *options, "--no-sync", "--no-locale", "-E", "UTF8"],
            cwd=self.folder,
            check=True,
            capture_output=True,
            **self.user,
        )
        self.start()

    def url(self, database="postgres"):
        return f"postgresql://test:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"store{next(self.numbers)}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def copy(self, url):
        """Of a database that nobody has open. Gives a function that puts the copy in its place."""
        name = url.rpartition("/")[2]

        def run(*statements):
            with psycopg.connect(self.url(), autocommit=True) as connection:
                for statement in statements:
                    connection.execute(statement)

        run(f"CREATE DATABASE {name}_copy TEMPLATE {name}")
        return lambda: run(
            f"DROP DATABASE {name} WITH (FORCE)", f"ALTER DATABASE {name}_copy RENAME TO {name}"
        )

    def start(self):
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [self.programs / "postgres", *options], cwd=self.folder, stderr=log, **self.user
            )
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                psycopg.connect(self.url()).close()
                return
            except psycopg.OperationalError:
                time.sleep(0.05)
        raise RuntimeError((self.folder / "log").read_text())

    def stop(self):
        """At once, as in a crash."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait(60)

    def remove(self):
        self.stop()
        shutil.rmtree(self.folder)


def _programs():
    debians = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    return Path(need("initdb", os.pathsep.join([os.environ["PATH"], *debians]))).resolve().parent


@cache
def shared_server():
    """Started on first need, once for all tests."""
    server = Server()
    atexit.register(server.remove)
    return server


@pytest.fixture
def postgres_url():
    """An empty database."""
    return shared_server().new_database()


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, monkeypatch):
    """Runs the test on both databases, as the store that SANDBOX_STORE names."""
    if request.param == "postgres":
        monkeypatch.setenv("SANDBOX_STORE", shared_server().new_database())
    return os.environ["SANDBOX_STORE"]
