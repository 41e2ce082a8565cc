"""The starter policies, fitted to the folder that they are written into."""

import glob
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

from sandbox.errors import ChangesError, PolicyError
from sandbox.grants import Files, inside
from sandbox.isolation import runtime
from sandbox.text import did_you_mean
from sandbox.workspace import git

# Programs and downloaded packages. The settings and tokens that lie beside them are left out.
_TOOLCHAINS = """
    ~/.rustup ~/.cargo/bin ~/.cargo/registry ~/.cargo/git ~/go/bin ~/go/pkg/mod ~/sdk
    ~/.nvm/versions ~/.volta/bin ~/.volta/tools ~/.local/share/fnm ~/.bun/bin ~/.deno/bin
    ~/.pyenv/versions ~/.local/share/uv/python ~/.asdf/installs ~/.local/share/mise/installs
    ~/.sdkman/candidates ~/.m2/repository /usr/local/go
""".split()
# Variables that name a toolchain's folder, each with the parts of it to grant.
_HOMES = {
    "RUSTUP_HOME": [""],
    "CARGO_HOME": ["bin", "registry", "git"],
    "GOROOT": [""],
    "GOMODCACHE": [""],
    "JAVA_HOME": [""],
}
# Not all of `share`, since the prefix may be ~/.local, where other programs keep their data.
_OF_A_PYTHON = """
    bin lib lib64 include pyvenv.cfg share/zoneinfo share/terminfo ssl/cacert.pem ssl/cert.pem
    ssl/openssl.cnf
""".split()
_TEST_DATA = re.compile(r"(^|/)(_*tests?_*|testdata|fixtures|spec|examples?)/")


def starter(name: str, folder: Path) -> str:
    """The text of the policy. Folders that it needs are created."""
    available = {
        path.name.removesuffix(".yaml"): path for path in files("sandbox_starters").iterdir()
    }
    if name not in available:
        choices = ", ".join(sorted(available))
        hint = did_you_mean(name, available) or f" Choose from {choices}, or give a .py file."
        raise PolicyError(f"There is no starter {name!r}.{hint}")
    text = available[name].read_text(encoding="utf-8")
    if name == "coding":
        return _fit_to_project(text, folder.resolve())
    made = "workspace/results" if name == "data" else "workspace"
    (folder / made).mkdir(parents=True, exist_ok=True)
    return text


def _fit_to_project(text: str, root: Path) -> str:
    top, tracked = root, []
    with suppress(ChangesError):
        if (checkout := git.checkout_of(str(root))) and git.tracked(str(root)):
            top, tracked = Path(checkout), git.tracked(checkout)
    homes = {name: os.environ[name] for name in _HOMES if os.path.isdir(os.environ.get(name, ""))}
    toolchains = [_written(path) for path in _toolchains(root, top, homes)]
    read = [os.path.relpath(top, root)] * (top != root) + toolchains

    lines = [f"- {json.dumps(f'!{path}')}" for path in toolchains]
    lines += [f'- "!{found.parent.name}"' for found in root.glob(".env/pyvenv.cfg")]
    for path in _hidden_by(text, tracked):
        exception = json.dumps("!" + glob.escape(os.path.relpath(top / path, root)))
        is_test_data = _TEST_DATA.search(path)
        lines.append(f"- {exception}  # test data" if is_test_data else f"# - {exception}")
    listed = "".join(f"\n    {json.dumps(path)}," for path in read)
    return (
        text.replace("read: []  ", f"read: [{listed}\n  ]{' ' * 9}" if read else "read: []  ")
        .replace("\nlimits:", "".join(f"\n    {line}" for line in lines) + "\nlimits:")
        .replace("    env: {}\n", f"    env: {json.dumps(homes)}\n" if homes else "")
    )


def _toolchains(root: Path, top: Path, homes: dict[str, str]) -> Iterator[str]:
    places = [*map(os.path.expanduser, _TOOLCHAINS)]
    places += [os.path.join(home, part) for name, home in homes.items() for part in _HOMES[name]]
    active = [os.environ[name] for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)]
    # A virtual environment only links to its Python, which may be anywhere.
    local = [mark.parent for folder in {root, top} for mark in folder.glob("*/pyvenv.cfg")]
    for environment in (*local, *map(Path, active)):
        for prefix in (environment, (environment / "bin/python").resolve().parents[1]):
            places += [str(prefix / part) for part in _OF_A_PYTHON]
    found = runtime.outermost([os.path.realpath(path) for path in places if os.path.exists(path)])
    known = (str(top), *runtime.readable())
    return (path for path in found if not any(inside(path, folder) for folder in known))


def _hidden_by(text: str, paths: list[str]) -> Iterator[str]:
    hide, unhide = (
        tuple(("/", pattern) for pattern in re.findall(rf'- "{mark}(\*\*/.*)"', text))
        for mark in ("", "!")
    )
    starters = Files(hide_below=hide, unhide=unhide)
    return (path for path in paths if starters.hides(f"/{path}"))


def _written(path: str) -> str:
    home = os.path.realpath(os.path.expanduser("~"))
    return f"~/{os.path.relpath(path, home)}" if inside(path, home) else path
