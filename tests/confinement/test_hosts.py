"""The same wall stands on ordinary hosts: older kernels, containers, and users other than root."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def on_host(abi, user, *arguments):
    command = [sys.executable, HERE / "host.py", str(abi), user, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True, check=False)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("abi", "user"), [(2, "root"), (2, "ordinary"), (4, "root"), (4, "ordinary")]
)
def test_confinement_holds(abi, user):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
    chosen = [HERE, "--ignore", __file__, "-m", "not control"]
    done = on_host(abi, user, "pytest", *options, *chosen)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.slow
def test_without_landlock_start_up_refuses_and_names_the_way_out(write_policy):
    call = ["sandbox", "call", "calculator", '{"expression": "6*7"}']
    call += ["--policy", write_policy("tools: {calculator: allow}")]
    refused = on_host(0, "same", *call)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "no Landlock" in refused.stderr
    assert "isolation: process" in refused.stderr
    assert on_host(0, "same", *call, "--isolation", "process").stdout.strip() == "42"
    assert on_host(0, "same", "sandbox", "doctor").returncode == 1
    demo = on_host(0, "same", "sandbox", "demo")
    assert demo.returncode == 0
    assert "not confined" in demo.stdout


ANOTHER_LISTENER = """
import seccompy
kept = seccompy.Filter(flags=seccompy.FilterFlag.NEW_LISTENER).load()
"""
# Opening a child's memory then fails as it does under Yama, which is set for a whole machine.
NO_TRACING = """
import os, landlockpy, sandbox.isolation.linux
rules = landlockpy.Ruleset(handled_fs=landlockpy.AccessFS.READ_FILE)
for path in {f"/{name}" for name in os.listdir("/")} - {"/proc"}:
    if os.path.exists(path):
        rules.allow_path(path, landlockpy.AccessFS.READ_FILE)
rules.restrict()
"""
NO_CHMOD = """
import errno, seccompy
container = seccompy.Filter()
container.errno("fchmodat", errno.EPERM)
if __import__("platform").machine() == "x86_64":
    container.errno("chmod", errno.EPERM)
container.load()
"""
NO_PTRACE = """
import errno, seccompy
container = seccompy.Filter()
container.errno("ptrace", errno.EPERM)
container.load()
"""


def after(prelude, *arguments, cwd=None):
    script = f"{prelude}\nimport runpy; runpy.run_module('sandbox', run_name='__main__')"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("prelude", "cause"),
    [(ANOTHER_LISTENER, "WSL2"), (NO_TRACING, "ptrace_scope")],
    ids=["another listener", "no tracing"],
)
@pytest.mark.slow
def test_where_the_supervisor_cannot_work_start_up_refuses(write_policy, prelude, cause):
    policy = write_policy("tools: {calculator: allow}")
    refused = after(prelude, "call", "calculator", '{"expression": "1"}', "--policy", policy)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert cause in refused.stderr
    assert "isolation: process" in refused.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "broken"),
    [(NO_CHMOD, "chmod of a tool's own file"), (NO_PTRACE, "a file in /tmp")],
    ids=["chmod", "ptrace"],
)
def test_doctor_tries_what_should_work(tmp_path, prelude, broken):
    (tmp_path / "notes.txt").write_text("mine")
    done = after(prelude, "doctor", "--json", cwd=tmp_path)
    found = json.loads(done.stdout)
    assert all(found["enforced"].values())
    assert [name for name, works in found["works"].items() if not works] == [broken]
    assert done.returncode == 1


@pytest.mark.slow
def test_a_python_that_was_built_against_old_headers(write_policy):
    prelude = """
import fcntl, os, resource, socket
for module, names in {
    os: "O_PATH O_TMPFILE",
    fcntl: "F_OFD_GETLK F_OFD_SETLK F_OFD_SETLKW F_GETPIPE_SZ",
    resource: "prlimit",
    socket: "TCP_USER_TIMEOUT",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
"""
    policy = write_policy("tools: {run_command: allow}")
    argv = '{"argv": ["sh", "-c", "touch f && chmod 751 f && stat -c %a f"]}'
    assert "751" in after(prelude, "call", "run_command", argv, "--policy", policy).stdout


@pytest.mark.parametrize(("machine", "code"), [("x86_64", 0xC000003E), ("aarch64", 0xC00000B7)])
def test_the_filters_compile_for_each_architecture_and_check_it_first(monkeypatch, machine, code):
    from sandbox.isolation.linux import syscalls

    monkeypatch.setattr(platform, "machine", lambda: machine)
    everything = {"network": True, "processes": True, "landlock_sees_truncate": False}
    everything |= {"unix": True, "screens": True}
    for program in (
        syscalls.template_filter.__wrapped__(**everything),
        syscalls.worker_filter.__wrapped__(processes=False),
    ):
        assert int.from_bytes(program[12:16], "little") == code
        assert len(program) // 8 < 4096  # the kernel's limit


@pytest.mark.slow
def test_the_package_imports_without_what_only_linux_has():
    script = """
import importlib, pkgutil, sys
for name in ("landlockpy", "seccompy"):
    sys.modules[name] = None
import sandbox
linux_only = ("isolation.linux", "child.template", "child.worker", "child.program", "__main__")
for module in pkgutil.walk_packages(sandbox.__path__, "sandbox."):
    if not any(part in module.name for part in linux_only):
        importlib.import_module(module.name)
print([name for name in sys.modules if "isolation.linux." in name])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
