"""Makes a project's environment work in its copy, and never lead back to the original."""

import os
import re
import shlex
import sys
import sysconfig
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from sandbox.grants import inside
from sandbox.isolation import job
from sandbox.workspace.copy import Copy, Origin

_PACKAGES = "lib*/*/site-packages/"
_EDITABLE = ("*.pth", "__editable__*.py", "*.egg-link", "*.dist-info/direct_url.json")
_NAMING_THEIR_PLACE = ("pyvenv.cfg", "bin/*", ".bin/*", *(_PACKAGES + name for name in _EDITABLE))
_LARGEST_SCRIPT = 1_000_000
_LONGEST_SHEBANG = 127


def is_environment(folder: str, names: Container[str]) -> bool:
    return "pyvenv.cfg" in names or os.path.basename(folder) == "node_modules"


def is_tied_to_place(entry: os.DirEntry[str], path: str) -> bool:
    """Compiled files that name the original's paths. They are left out, and get built again."""
    if entry.name == "__pycache__":
        return "/site-packages/" not in path
    return (
        entry.is_dir(follow_symlinks=False)
        and os.path.exists(f"{entry.path}/CMakeCache.txt")
        and not os.path.exists(f"{entry.path}/CMakeLists.txt")
    )


def relocate(old: str, new: str, environments: list[str]) -> Iterator[str]:
    """Points scripts and editable installs at the copy. Yields the files that it changed."""
    mention = re.compile(re.escape(os.fsencode(old)) + rb"(?![\w.-])")
    for folder in environments:
        for file in (p for name in _NAMING_THEIR_PLACE for p in Path(new, folder).glob(name)):
            # A link may lead out of the copy.
            if file.resolve() != file or not file.is_file():
                continue
            text = file.read_bytes() if file.stat().st_size < _LARGEST_SCRIPT else b""
            if b"\0" not in text and mention.search(text):
                mode = file.stat().st_mode
                file.unlink()
                file.write_bytes(_runnable(mention.sub(lambda _: os.fsencode(new), text), new))
                file.chmod(mode)
                yield str(file.relative_to(new))


def link_home(origin: Origin, home: str) -> None:
    """Toolchains look for their files below HOME, so the granted ones appear there."""
    owners = os.path.realpath(os.path.expanduser("~"))
    for grant in origin.files.read:
        if inside(grant, owners) and grant != owners and not inside(grant, origin.top):
            link = Path(home, os.path.relpath(grant, owners))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(grant)


def variables(copy: Copy, origin: Origin) -> dict[str, str]:
    """The environment of a shell in which the project's own environment is active."""
    moved = partial(copy.counterpart, origin)
    workdir = Path(origin.workdir)
    places = [place for place in (workdir, *workdir.parents) if inside(str(place), origin.top)]
    marks = (mark for place in places for mark in sorted(place.glob("*/pyvenv.cfg")))
    virtual = moved(str(next(marks, workdir / ".venv/pyvenv.cfg").parent))
    programs = [f"{virtual}/bin", *(moved(f"{place}/node_modules/.bin") for place in places)]
    owners = [os.path.realpath(p) for p in os.get_exec_path() if os.path.isabs(p)]
    programs += [moved(p) for p in owners if origin.files.can_read(p)]
    found = {"PATH": os.pathsep.join(dict.fromkeys([*programs, *job.PROGRAM_FOLDERS]))}
    if os.path.isdir(virtual):
        found["VIRTUAL_ENV"] = virtual
    elif editable := [moved(path) for path in _editable_installs(origin.top)]:
        found["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(editable))
    return found


def _editable_installs(top: str) -> Iterator[str]:
    """The folders in `top` that a Python environment outside it imports from."""
    folders = [Path(sysconfig.get_path("purelib"))]
    for prefix in {os.environ.get(name, sys.prefix) for name in ("VIRTUAL_ENV", "CONDA_PREFIX")}:
        folders += Path(prefix).glob(_PACKAGES)
    for folder in folders:
        for file in (*folder.glob("*.pth"), *folder.glob("__editable__*.py")):
            with suppress(OSError):
                text = os.fsdecode(file.read_bytes())
                if file.suffix == ".pth":
                    paths = text.splitlines()
                else:  # setuptools maps each package's name to its folder
                    paths = list(map(os.path.dirname, re.findall(r"': '(/[^']*)'", text)))
                yield from (path for path in paths if inside(path, top))


def _runnable(script: bytes, top: str) -> bytes:
    """The kernel takes no space in an interpreter's path, and no long one. A shell does."""
    first, _, rest = script.partition(b"\n")
    if not first.startswith(b"#!" + os.fsencode(top)):
        return script
    if " " not in top and len(first) <= _LONGEST_SHEBANG:
        return script
    program, *options = os.fsdecode(first)[2 + len(top) :].split()
    command = os.fsencode(shlex.join([top + program, *options]))
    return b"#!/bin/sh\n'''exec' " + command + b' "$0" "$@"\n' + b"' '''\n" + rest
