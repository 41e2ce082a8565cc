import sys
import textwrap
import time

import psutil
import pytest

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture
def python(make_executor):
    """Gives a function that runs unrestricted code, under a tool entry with these extra keys."""

    def make(keys="", *, isolation=None, imports="[]"):
        entry = f"default: allow, after_untrusted: allow, {keys}".rstrip(", ")
        options = f"options: {{restricted: false, imports: {imports}}}"
        text = f"workdir: workspace\ntools:\n  run_python: {{{entry}, {options}}}"
        executor = make_executor(text, isolation=isolation)
        run = executor.start()

        def call(code):
            return run.call("run_python", {"code": textwrap.dedent(code)})

        call.executor = executor
        return call

    return make


@pytest.fixture
def command(make_executor):
    def make(keys="", *, isolation=None):
        entry = f"default: allow, after_untrusted: allow, {keys}".rstrip(", ")
        text = f"workdir: workspace\nfiles: {{write: [.]}}\ntools:\n  run_command: {{{entry}}}"
        run = make_executor(text, isolation=isolation).start()
        return lambda *argv, **more: run.call("run_command", {"argv": argv, **more})

    return make


@pytest.fixture
def are_gone():
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def check(pids, within=0.0):
        assert pids
        deadline = time.monotonic() + within
        while any(map(is_running, pids)) and time.monotonic() < deadline:
            time.sleep(0.01)
        return not any(map(is_running, pids))

    return check
