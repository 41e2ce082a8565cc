import json
import subprocess
import sys
from pathlib import Path

import platformdirs
import pytest

from sandbox.isolation import machine
from tests.programs import need

HERE = Path(__file__).parent
CACHE = platformdirs.user_cache_path("toolcall-sandbox", appauthor=False) / "test-servers"
UNRULY = """
    echo result fail who environment long image announce read write connect nap chatter children
    crash ask hog fetch
""".split()


@pytest.fixture
def kernel():
    if obstacle := machine.obstacle():
        pytest.skip(obstacle)


@pytest.fixture
def unruly_policy(kernel):
    """The text of a policy for `unruly.py`. Keywords are more keys of the server."""

    def text(tools=None, top="", **keys):
        allowed = {"default": "allow", "after_untrusted": "allow"}
        server = {
            "command": [sys.executable, str(HERE / "unruly.py")],
            "files": {"write": ["."]},
            "tools": dict.fromkeys(UNRULY, allowed) if tools is None else tools,
            **keys,
        }
        return f"workdir: workspace\nservers: {json.dumps({'unruly': server})}\n{top}"

    return text


@pytest.fixture
def unruly(make_executor, unruly_policy):
    return lambda *args, **keys: make_executor(unruly_policy(*args, **keys))


@pytest.fixture
def change(tmp_path):
    """Adds, changes or removes definitions of `unruly.py`."""

    def write(**definitions):
        (tmp_path / "workspace").mkdir(exist_ok=True)
        (tmp_path / "workspace" / "tools.json").write_text(json.dumps(definitions))

    return write


@pytest.fixture(scope="session")
def filesystem_server():
    npm = need("npm")
    folder = CACHE / "filesystem"
    _install(
        folder, [npm, "install", "--prefix", folder, "@modelcontextprotocol/server-filesystem"]
    )
    return folder / "node_modules" / ".bin" / "mcp-server-filesystem"


@pytest.fixture(scope="session")
def git_server():
    folder = CACHE / f"git-{sys.version_info.minor}"
    # Later releases of GitPython need git 2.42, and Debian 12 has 2.39.
    install = [folder / "bin" / "python", "-m", "pip", "install", "mcp-server-git", "gitpython<3.2"]
    _install(folder, [sys.executable, "-m", "venv", folder], install)
    return folder / "bin" / "mcp-server-git"


def _install(folder, *commands):
    if not (done := folder / "installed").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for command in commands:
            ran = subprocess.run(command, capture_output=True, text=True, timeout=240, check=False)
            assert ran.returncode == 0, ran.stderr
        done.touch()
