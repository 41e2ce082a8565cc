"""The same wall stands on ordinary hosts: older kernels, containers, and users other than root."""

import platform
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def on_host(abi, user, *arguments):
    command = [sys.executable, HERE / "host.py", str(abi), user, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True, check=False)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("abi", "user"), [(2, "root"), (2, "ordinary"), (4, "root"), (4, "ordinary")]
)
def test_confinement_holds(abi, user):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
    chosen = [HERE, "--ignore", __file__, "-m", "not control"]
    done = on_host(abi, user, "pytest", *options, *chosen)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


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


@pytest.mark.parametrize(("machine", "code"), [("x86_64", 0xC000003E), ("aarch64", 0xC00000B7)])
def test_the_filters_compile_for_each_architecture_and_check_it_first(monkeypatch, machine, code):
    from sandbox.isolation.linux import syscalls

    monkeypatch.setattr(platform, "machine", lambda: machine)
    everything = {"network": True, "processes": True, "landlock_sees_truncate": False}
    for program in (
        syscalls.template_filter.__wrapped__(**everything),
        syscalls.worker_filter.__wrapped__(processes=False),
    ):
        assert int.from_bytes(program[12:16], "little") == code
        assert len(program) // 8 < 4096  # the kernel's limit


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
