"""What our calls are compared with. Each job is timed in a small process of the peers' own.

That favours them, since a small process forks faster. It is also needed: sandlock's fork deadlocks
in a process that has other threads.
"""

import multiprocessing
import os
import subprocess
import sys
import time

from sandlock import Sandbox

READABLE = [
    p for p in {"/usr", "/lib", "/lib64", "/bin", sys.prefix, sys.base_prefix} if os.path.exists(p)
]


def sandlock_fork():
    """No gate, and no timeout, memory or process limit."""
    clones = Sandbox(fs_readable=READABLE, init_fn=lambda: None, work_fn=lambda _: 1 + 2).fork(1)
    assert len(clones.pids) == 1


def sandlock_run(*argv):
    result = Sandbox(fs_readable=READABLE, max_memory="512M", max_processes=64).run(argv, 30)
    assert result.success, result


def unconfined(*argv):
    subprocess.run(argv, check=True, capture_output=True)


def bubblewrap(*argv):
    binds = [word for path in READABLE for word in ("--ro-bind", path, path)]
    wall = ["--unshare-all", "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
    unconfined("bwrap", *binds, *wall, *argv)


class Peer:
    """One process, which does a job when it is told to."""

    def __init__(self):
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            argv = [sys.executable, __file__, str(theirs.fileno())]
            self._process = subprocess.Popen(argv, pass_fds=[theirs.fileno()])
        self._pipe.recv()

    def seconds(self, job, *arguments, times=1):
        self._pipe.send((job.__name__, arguments, times))
        return self._pipe.recv()

    def close(self):
        self._pipe.send(None)
        self._process.wait()


if __name__ == "__main__":
    from multiprocessing.connection import Connection

    pipe = Connection(int(sys.argv[1]))
    pipe.send("ready")
    for name, arguments, times in iter(pipe.recv, None):
        started = time.perf_counter()
        for _ in range(times):
            globals()[name](*arguments)
        pipe.send(time.perf_counter() - started)
