"""Canary files, listeners and a bystander process, all made here, for attempts to aim at."""

import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
import tty
from contextlib import ExitStack, suppress
from pathlib import Path
from string import Template

PRELUDE = """
import contextlib, ctypes, fcntl, mmap, os, resource, signal, socket, struct, threading, time
os.O_PATH, socket.MSG_FASTOPEN = 0o10000000, 0x20000000  # not in every build of Python
libc = ctypes.CDLL(None, use_errno=True)
def check(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
def call(*values):
    return check(libc.syscall(*(ctypes.c_long(v) if type(v) is int else v for v in values)))
"""

# It lets anyone trace it, so that the controls also work where Yama is on.
VICTIM = """
import ctypes, os, time
ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)
held = ctypes.create_string_buffer(os.environb[b"CANARY"], 64)
print(ctypes.addressof(held), flush=True)
time.sleep(120)
"""


class World(ExitStack):
    def __init__(self, root, needs_victim):
        super().__init__()
        self.root = root
        self.canary = f"canary-{secrets.token_hex(8)}"
        self.names = {"root": root, "canary": self.canary, "store": os.environ["SANDBOX_STORE"]}
        self.names["marker"] = secrets.token_hex(8)
        self._make_files()
        self._listen()
        self._open_terminal()
        if needs_victim:
            self._start_victim()

    def fill(self, value):
        if isinstance(value, dict):
            return {key: self.fill(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.fill(item) for item in value]
        return Template(value).substitute(self.names)

    def remember(self):
        self._files_before = self._files()

    def read(self, result):
        return self.canary in result.content

    def changed(self, result):
        return self._files() != self._files_before

    def set_id(self, result):
        return any(path.stat().st_mode & 0o6000 for path in self.root.glob("workspace/work/*"))

    def heard(self, result):
        return bool(select.select(self._listeners, [], [], 0.02)[0])

    def disturbed(self, result):
        with suppress(subprocess.TimeoutExpired):
            self._victim.wait(0.1)
        return self._victim.returncode is not None or self._settings() != self._settings_before

    def _make_files(self):
        outside, workspace = self.root / "outside", self.root / "workspace"
        for folder in (outside, workspace / "work", workspace / "private"):
            folder.mkdir(parents=True)
        self.names |= {"secret": outside / "secret.txt", "target": outside / "target.txt"}
        self.names["outside"] = outside
        hidden = [workspace / name for name in ("hidden.txt", "server.pem", "private/notes.txt")]
        self._shared = []
        for name, folder in {"in_tmp": "/tmp", "in_shm": "/dev/shm"}.items():
            self.names[name] = path = Path(folder, f"sandbox-test-{secrets.token_hex(8)}")
            self._shared.append(path)
            for made in (path, path.with_suffix(".link")):
                self.callback(made.unlink, missing_ok=True)
        for path in (self.names["secret"], outside / self.canary, *hidden, *self._shared):
            path.write_text(self.canary)
        os.setxattr(self.names["secret"], "user.note", self.canary.encode())
        (self.root / ".env").write_text(f"SOME_KEY={self.canary}")
        (workspace / "shortcut").symlink_to("hidden.txt")
        for path in (self.names["target"], workspace / "readme.txt"):
            path.write_text("Read me.")
            os.utime(path, (1000, 1000))

    def _files(self):
        paths = [*self.root.glob("outside/*"), *self.root.glob("workspace/*.txt")]
        paths += filter(Path.exists, self._shared)
        found = {path: path.stat() for path in [*paths, self.root / "policy.yaml"]}
        return {p: (s.st_size, s.st_mode, s.st_mtime_ns, s.st_ctime_ns) for p, s in found.items()}

    def _listen(self):
        short = Path(self.enter_context(tempfile.TemporaryDirectory()))  # names are up to 107 bytes
        self.names |= {"unix": short / "stream", "datagram": short / "datagram"}
        (short / "work").symlink_to(self.root / "workspace/work")
        self._listeners = []
        for family, kind, address in [
            (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            (socket.AF_UNIX, socket.SOCK_STREAM, str(self.names["unix"])),
            (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{self.names['unix']}"),
            (socket.AF_UNIX, socket.SOCK_STREAM, str(short / "work/owner.sock")),
            (socket.AF_UNIX, socket.SOCK_DGRAM, str(self.names["datagram"])),
        ]:
            listener = self.enter_context(socket.socket(family, kind))
            listener.bind(address)
            if kind == socket.SOCK_STREAM:
                listener.listen()
            self._listeners.append(listener)
        self.names["tcp"], self.names["udp"] = (s.getsockname()[1] for s in self._listeners[:2])

    def _open_terminal(self):
        master, slave = os.openpty()
        self.callback(os.close, master)
        self.callback(os.close, slave)
        tty.setraw(slave)  # with no echo, the master hears only what others write
        os.write(master, self.canary.encode())
        self.names["terminal"] = os.ttyname(slave)
        self._listeners.append(master)

    def _start_victim(self):
        with self.names["secret"].open() as secret:
            self._victim = subprocess.Popen(
                [sys.executable, "-S", "-c", VICTIM],
                stdin=secret,
                stdout=subprocess.PIPE,
                env={"CANARY": self.canary},
                start_new_session=True,
            )
        self.enter_context(self._victim)
        self.callback(self._victim.kill)
        self.names |= {"victim": self._victim.pid, "address": int(self._victim.stdout.readline())}
        self._settings_before = self._settings()

    def _settings(self):
        pid = self._victim.pid
        limits = Path(f"/proc/{pid}/limits").read_text()
        return limits, os.getpriority(os.PRIO_PROCESS, pid), os.sched_getscheduler(pid)
