"""Gives a copy a repository of its own.

Git obeys a repository's settings, so it is run on the owner's, and on a copy only while that is
being made. Once a tool has had the copy, its repository is only ever read as plain files.
"""

import os
import re
import shutil
import subprocess  # nosec B404
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

from sandbox.errors import ChangesError
from sandbox.workspace.tree import Tree

OBJECT_ID = re.compile(r"^(?:[0-9a-f]{40}|[0-9a-f]{64})\b", re.M)

# The settings that shape `git status` and `git log`. Others may hold a token or name a program.
_KEPT_SETTING = re.compile(
    r"""core\.(repositoryformatversion|filemode|ignorecase|precomposeunicode|symlinks|autocrlf|eol
        |sparsecheckout|sparsecheckoutcone)
    |extensions\.objectformat|index\.sparse|init\.defaultbranch|status\.\w+|submodule\.active
    |branch\..+\.(remote|merge)|remote\..+\.(url|fetch)|submodule\..+\.(url|active|ignore)
    """,
    re.X,
)
_NAMES_HOOKS = re.compile(r"core\.(hookspath|fsmonitor)|include(if\..+)?\.path")
_LOGIN_OR_QUERY = re.compile(r"(?<=://)[^/]*@|\?.*")
# The index remembers inodes, which are new in the copy. Git would read every file again.
_QUICK_STATUS = "[core]\n\tcheckStat = minimal\n\ttrustctime = false\n"
_SHARED_FILES = ("shallow", "info/attributes")
_OWN_FILES = ("index", "sharedindex.*", "info/sparse-checkout", "MERGE_*", "*_PICK_HEAD")
_REDIRECTING = re.compile("GIT_(DIR|WORK_TREE|INDEX_FILE|COMMON_DIR|OBJECT_DIRECTORY|NAMESPACE)")
_NO_PROGRAMS = (
    "core.fsmonitor=",
    f"core.hooksPath={os.devnull}",
    "gc.auto=0",
    "maintenance.auto=0",
)


class Checkout(NamedTuple):
    tracked: list[str]
    excludes: str  # the ignore rules that stand in no .gitignore
    hooks: list[str]  # absolute paths that its settings name as hooks or as more settings


def git(folder: str, *arguments: str, stdin: bytes | IO[bytes] = b"", plain: bool = False) -> str:
    """`plain` leaves out the settings of the user and of the system."""
    environment = {k: v for k, v in os.environ.items() if not _REDIRECTING.fullmatch(k)}
    if plain:
        environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    settings = [word for setting in _NO_PROGRAMS for word in ("-c", setting)]
    try:
        ran = subprocess.run(  # nosec B603 B607  # no shell, and the owner's own git
            ["git", "-C", folder, *settings, *arguments],
            input=stdin if isinstance(stdin, bytes) else None,
            stdin=None if isinstance(stdin, bytes) else stdin,
            capture_output=True,
            env=environment,
            cwd="/",
            check=False,
        )
    except OSError as error:
        raise ChangesError(f"git could not be started: {error}") from None
    if ran.returncode:
        raise ChangesError(f"git failed: {ran.stderr.decode(errors='replace').strip()[-500:]}")
    return os.fsdecode(ran.stdout)


def checkout_of(folder: str) -> str | None:
    """The nearest checkout that `folder` is, or lies in."""
    places = (Path(folder), *Path(folder).parents)
    return next((str(place) for place in places if (place / ".git").exists()), None)


def tracked(folder: str) -> list[str]:
    return git(folder, "ls-files", "-z").split("\0")[:-1]


def common_folder(checkout: str) -> Path:
    """Where its objects are. For a submodule or a linked worktree, that is not `.git`."""
    return Path(checkout, git(checkout, "--git-dir=.git", "rev-parse", "--git-common-dir")[:-1])


def copy_repository(checkout: str, into: str) -> Checkout:
    """Whatever kind of checkout it is, `into` gets a plain `.git` folder that stands alone.

    `copy_objects` must follow.
    """
    common, made = common_folder(checkout), Path(into, ".git")
    own = Path(git(checkout, "rev-parse", "--absolute-git-dir")[:-1])
    listed = git(checkout, "config", "--list", "-z").split("\0")[:-1]
    settings = [(key, value) for key, _, value in (line.partition("\n") for line in listed)]
    excludes = _excludes(checkout, common, dict(settings))
    refs = git(checkout, "for-each-ref", "--format=%(objectname) %(refname)")
    try:
        head = "ref: " + git(checkout, "symbolic-ref", "HEAD")
    except ChangesError:
        head = git(checkout, "rev-parse", "HEAD")

    for name in ("refs/heads", "info", "objects/info", "objects/pack"):
        (made / name).mkdir(parents=True)
    for folder, patterns in ((common, _SHARED_FILES), (own, _OWN_FILES)):
        for source in (path for pattern in patterns for path in folder.glob(pattern)):
            shutil.copy2(source, made / source.relative_to(folder))
    texts = {
        "HEAD": head,
        "packed-refs": re.sub(r"(?m)^\w+ refs/stash\n", "", refs),
        "config": "".join(_config(settings)) + _QUICK_STATUS,
        "info/exclude": excludes,
    }
    for name, text in texts.items():
        (made / name).write_bytes(os.fsencode(text))
    named = (os.path.expanduser(path) for key, path in settings if _NAMES_HOOKS.fullmatch(key))
    hooks = [os.path.realpath(os.path.join(checkout, path)) for path in named if path]
    return Checkout(tracked(checkout), excludes, hooks)


def copy_objects(checkout: str, into: str, hides: Callable[[str], bool]) -> None:
    """Takes what the branches and the index lead to, but no version of a hidden file.

    `hides` is asked about paths relative to the checkout.
    """
    made, source = Path(into, ".git"), common_folder(checkout).resolve() / "objects"

    def run(*arguments: str, lines: Iterable[str] = ()) -> list[str]:
        given = os.fsencode("".join(f"{line}\n" for line in lines))
        return git(into, *arguments, stdin=given, plain=True).split("\n")[:-1]

    (borrowing := made / "objects/info/alternates").write_bytes(os.fsencode(source))
    listed = run("rev-list", "--objects", "--all", "--indexed-objects", "--missing=allow-any")
    paths = {name: path for name, _, path in (line.partition(" ") for line in listed)}
    hidden = set(filter(hides, set(paths.values())))
    if withheld := {name for name, path in paths.items() if path in hidden}:
        kinds = map(str.split, run("cat-file", "--batch-check", lines=withheld))
        index = re.findall(r" (\w+) \d\t([^\0]*)", git(into, "ls-files", "-sz", plain=True))
        withheld = {name for name, kind, *_ in kinds if kind == "blob"}
        withheld -= {name for name, path in index if name in withheld and not hides(path)}
    kept = (name for name in paths if name not in withheld)
    run(
        "pack-objects",
        "--quiet",
        "--window=0",
        "--delta-base-offset",
        ".git/objects/pack/pack",
        lines=kept,
    )
    borrowing.unlink()
    for name in withheld:  # git commits only if each object in the index is there
        (made / "objects" / name[:2]).mkdir(exist_ok=True)
        (made / "objects" / name[:2] / name[2:]).write_bytes(zlib.compress(b"blob 0\0"))


def start_repository(into: str, paths: Iterable[str]) -> None:
    """For a part of a checkout, whose history would show the rest."""
    git(into, "init", "--quiet", "--template=", "--initial-branch=main", plain=True)
    git(into, "update-index", "--add", "-z", "--stdin", stdin=_joined(paths), plain=True)
    author = ("-c", "user.name=Owner", "-c", "user.email=owner@localhost")
    git(into, *author, "commit", "--quiet", "--allow-empty", "--message=Start", plain=True)


def overlook(into: str, paths: list[str]) -> None:
    """Tracked files that were left out of the copy must not look deleted."""
    if paths:
        arguments = ("update-index", "--skip-worktree", "-z", "--stdin")
        git(into, *arguments, stdin=_joined(paths), plain=True)


def head(tree: Tree, checkout: str = "") -> str | None:
    """The commit that a copy has checked out, at its top or in a checkout below."""
    own = os.path.join(checkout, ".git")
    text = tree.text(f"{own}/HEAD").strip()
    if text.startswith("ref: "):
        name, lines = text.removeprefix("ref: "), _packed_refs(tree, own).splitlines()
        packed = (line for line in lines if line.endswith(f" {name}"))
        text = ("\0" not in name and tree.text(f"{own}/{name}")) or next(packed, "")
    return found[0] if (found := OBJECT_ID.match(text)) else None


def tips(tree: Tree, checkout: str = "") -> set[str]:
    """What the branches, tags, stash and HEAD of a copy point at."""
    own = os.path.join(checkout, ".git")
    loose = (tree.text(path, 100) for path, _ in tree.files(f"{own}/refs"))
    texts = [tree.text(f"{own}/HEAD"), _packed_refs(tree, own), *loose]
    return set(OBJECT_ID.findall("\n".join(texts)))


def _packed_refs(tree: Tree, own: str) -> str:
    return tree.text(f"{own}/packed-refs", 50_000_000)


def _joined(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def _excludes(checkout: str, common: Path, settings: dict[str, str]) -> str:
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    users = Path(checkout, os.path.expanduser(settings.get("core.excludesfile", default)))
    text = ""
    for path in (users, common / "info/exclude"):
        with suppress(OSError):
            text += os.fsdecode(path.read_bytes()) + "\n"
    return text


def _config(settings: list[tuple[str, str]]) -> Iterator[str]:
    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", "\\n") + '"'

    for key, value in settings:
        if _KEPT_SETTING.fullmatch(key):
            section, *subsection, name = key.split(".")
            header = f"{section} {quoted('.'.join(subsection))}" if subsection else section
            yield f"[{header}]\n\t{name} = {quoted(_LOGIN_OR_QUERY.sub('', value) or 'true')}\n"
