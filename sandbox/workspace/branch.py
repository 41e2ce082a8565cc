"""Brings a run's commits into the owner's repository, without running git in the copy.

The copy's object files are put in a new, empty repository. The owner's git fetches from that one,
and checks each object as it would a stranger's.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

from sandbox.errors import ChangesError
from sandbox.text import one_line
from sandbox.workspace.copy import Copy
from sandbox.workspace.git import common_folder, git
from sandbox.workspace.screening import Screen

_LOOSE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}")
_PACK = re.compile(r"pack/[\w-]+\.pack")
_LINK_MODE = "120000"


def make_branch(copy: Copy, commit: str, name: str) -> None:
    top = copy.origin.top
    git(top, "check-ref-format", "--branch", name)
    own = copy.note("branches").split()
    if name not in own and git(top, "branch", "--list", "--", name):
        raise ChangesError(f"You already have a branch {one_line(name)}. Choose another name.")
    with tempfile.TemporaryDirectory(dir=copy.folder) as clean:
        _fill(clean, copy, commit)
        _screen(clean, copy)
        options = ("--quiet", "--no-tags", "--no-recurse-submodules", "--no-write-fetch-head")
        settings = ("-c", "fetch.fsckObjects=true", "-c", "protocol.file.allow=always")
        git(top, *settings, "fetch", *options, clean, f"refs/heads/run:refs/heads/{name}")
    copy.set_note("branches", " ".join({*own, name}))


def _fill(clean: str, copy: Copy, commit: str) -> None:
    common, tree = common_folder(copy.origin.top).resolve(), copy.tree
    hashing = "sha1" if len(commit) == 40 else "sha256"
    git(clean, "init", "--quiet", "--bare", "--template=", f"--object-format={hashing}", plain=True)
    Path(clean, "objects/info/alternates").write_bytes(os.fsencode(common / "objects"))
    if (common / "shallow").exists():
        shutil.copy(common / "shallow", clean)
    for path, _ in tree.files(".git/objects"):
        name = path.removeprefix(".git/objects/")
        if (common / "objects" / name).exists():
            continue
        if _LOOSE.fullmatch(name):
            target = Path(clean, "objects", name)
            target.parent.mkdir(exist_ok=True)
            with target.open("wb") as file:
                tree.state(path, file.write)
        elif _PACK.fullmatch(name):
            with tempfile.TemporaryFile(dir=clean) as pack:
                tree.state(path, pack.write)
                pack.seek(0)
                git(clean, "--git-dir=.", "index-pack", "--stdin", stdin=pack, plain=True)
    git(clean, "--git-dir=.", "update-ref", "refs/heads/run", commit, plain=True)


def _screen(clean: str, copy: Copy) -> None:
    """Checking the branch out must not bring what an apply would have left behind."""
    start = copy.note("first commit").split()
    listing = ("log", "--raw", "-z", "-m", "--no-renames", "--no-abbrev", "--format=")
    commits = ("--ignore-missing", "run", "--not", "--alternate-refs", *start, "--")
    raw = git(clean, "--git-dir=.", *listing, *commits, plain=True)
    changes = re.findall(r":\d+ (\d+) \w+ (\w+) \w+\0([^\0]*)\0", raw)
    screen = Screen(copy, (path for *_, path in changes))
    for mode, blob, path in changes:
        why = screen.objection(path)
        if not why and mode == _LINK_MODE:
            target = git(clean, "--git-dir=.", "cat-file", "blob", blob, plain=True)
            why = screen.link_objection(path, target)
        if why:
            raise ChangesError(
                f"No branch was made, since a commit changes {one_line(path)} ({why}). "
                "Apply the changes instead, which leaves that file out."
            )
