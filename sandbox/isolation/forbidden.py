"""What no call may put in a write grant: names in `files.forbid`, and whatever git would run.

The owner's next `git status` runs unconfined, so these are refused before they are written.
Git reads hooks and settings from any folder that holds `objects` and `refs`, whatever its name.
"""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from sandbox.grants import Files, inside

_REPOSITORY = ("objects", "refs")
_REDIRECTS = ("commondir", "config.worktree")  # and `.git`, unless it is a folder
_LONGEST_CONFIG = 1_000_000
_MOST_LINKS = _MOST_INCLUDED = 40

# The settings that `git init`, `clone` and `branch` write, and a few more that start no program.
_HARMLESS = {
    "core": "repositoryformatversion filemode bare logallrefupdates ignorecase precomposeunicode "
    "symlinks autocrlf safecrlf eol quotepath",
    "extensions": "objectformat refstorage",
    "user": "name email",
    "init": "defaultbranch",
    "commit": "gpgsign",
    "gc": "auto",
    "pull": "rebase ff",
    "branch": "remote merge rebase",
    "remote": "url fetch tagopt mirror",
}
_SECTION = re.compile(r'\[(\w+)(?: "[^"\\\n]*")?\]')
_SETTING = re.compile(r"(\w+) *= *(?!.*::)[^\n]*")  # "ext::" in a URL names a program
_PATH_SETTING = re.compile(
    r'^\s*(?:hookspath|path|fsmonitor)\s*=\s*"?([^"\n;#\0]{1,500})', re.I | re.M
)


def check(files: Files, path: str, *, is_folder: bool = False, source: str | None = None) -> None:
    """Raises unless the resolved `path` may be made or written, or `source` may be moved there."""
    grant = next((grant for grant in files.guarded if inside(path, grant)), None)
    if grant is None:
        return
    if files.hides(path):
        raise _refusal(path, "The policy's `files.hide` covers this name")
    folder, name = os.path.split(path)
    forbid = {name.casefold() for name in files.forbid}
    if not forbid.isdisjoint(path[len(grant) :].casefold().split(os.sep)):
        raise _refusal(path, "The policy's `files.forbid` rules out this name")
    if name.casefold() in _REDIRECTS or (name.casefold() == ".git" and not is_folder):
        raise _refusal(path, "No tool may point git at another folder's settings")
    if _is_hook(path) and not (is_folder and source is None):
        raise _refusal(path, "No tool may write git's hooks, or files that its settings name")
    if completes_repository(path):
        _check_repository(folder)
    if source and name.casefold() == ".git":  # its settings may name hooks in the new checkout
        _check_repository(source)
    if is_config(path):
        if source is None:
            raise _refusal(path, "Git's settings can be changed only with `git config`")
        check_config(read_config(source), path, is_update=True)


def check_move(files: Files, old: str, new: str) -> None:
    """Raises if the move would bring a hidden path to light, or make one."""

    def refuse(error: OSError) -> None:
        raise error

    paths = [old]
    if os.path.isdir(old) and not os.path.islink(old):
        for folder, subfolders, names in os.walk(old, onerror=refuse):
            paths += (os.path.join(folder, name) for name in subfolders + names)
    if any(files.hides(path) or files.hides(new + path[len(old) :]) for path in paths):
        raise _refusal(old, "This is or holds a path that the policy's `files.hide` covers")


def is_config(path: str) -> bool:
    folder, name = os.path.split(path)
    return name.casefold() == "config" and _is_repository(folder)


def completes_repository(path: str) -> bool:
    folder, name = os.path.split(path)
    missing = (n for n in _REPOSITORY if not os.path.lexists(os.path.join(folder, n)))
    return name.casefold() in _REPOSITORY and list(missing) == [name.casefold()]


def read_config(path: str) -> bytes:
    if os.path.islink(path) or not os.path.isfile(path):
        raise _refusal(path, "Git's settings must be a regular file")
    with open(path, "rb") as file:
        data = file.read(_LONGEST_CONFIG + 1)
    if len(data) > _LONGEST_CONFIG:
        raise _refusal(path, "Git's settings are too long")
    return data


def check_config(data: bytes, path: str, *, is_update: bool = False) -> None:
    """A setting must be known to be harmless, unless the repository already has it."""
    present = set(_settings(read_config(path))) if is_update and os.path.exists(path) else ()
    for section, line in _settings(data):
        header, setting = _SECTION.fullmatch(section), _SETTING.fullmatch(line)
        harmless = _HARMLESS.get(header[1].lower(), "").split() if header else []
        is_harmless = (setting and setting[1].lower() in harmless) or (header and line == section)
        if not is_harmless and (section, line) not in present:
            raise _refusal(path, f"The git setting {line[:60]!r} might run a program")


def hook_places(root: str) -> tuple[str, ...]:
    """Every place on the way to the hooks of the checkout `root`, or to files that it includes."""
    git = os.path.join(root, ".git")
    changed = []
    for name in ("config", "hooks"):
        with suppress(OSError):
            changed.append(os.stat(os.path.join(git, name)).st_ctime_ns)
    return _hook_places(root, tuple(changed)) if changed else ()


def route(path: str | Path) -> list[str]:
    """Every place that resolving `path` visits. Whoever can change one can redirect it."""
    steps = list(reversed(Path(os.getcwd(), path).parts))
    here, visited, links = "", [], 0
    while steps:
        step = steps.pop()
        place = os.path.dirname(here) if step == os.pardir else os.path.join(here, step)
        visited.append(place)
        if os.path.islink(place) and (links := links + 1) <= _MOST_LINKS:
            steps += reversed(Path(os.readlink(place)).parts)
        else:
            here = place
    return visited


@lru_cache(maxsize=64)
def _hook_places(root: str, _changed: tuple[int, ...]) -> tuple[str, ...]:
    """A place that ends in a slash stands for all that is in it."""
    git = Path(root, ".git")
    paths = [git / "config", git / "hooks"]
    with suppress(OSError, ValueError):
        settings = os.fsdecode(read_config(os.path.realpath(git / "config")))
        for written in _PATH_SETTING.findall(settings)[:_MOST_INCLUDED]:
            named = os.path.expanduser(written.strip())
            paths += [git.parent / named, git / named]
    for folder in list(paths):
        with suppress(OSError):
            paths += folder.iterdir()
    routes = [route(path) for path in paths]
    return tuple({*(p for places in routes for p in places[1:]), *(r[-1] + os.sep for r in routes)})


def _is_hook(path: str) -> bool:
    if is_config(path) or path.endswith(os.path.join(os.sep, ".git", "config")):
        return False  # it has a check of its own
    is_sample = path.endswith(".sample")
    place = path
    while (parent := os.path.dirname(place)) != place:
        if os.path.basename(place).casefold() == "hooks" and _is_repository(parent):
            return not is_sample
        for hooks in () if is_sample else hook_places(parent):
            if path == hooks or (hooks.endswith(os.sep) and path.startswith(hooks)):
                return True
        place = parent
    return False


def _is_repository(folder: str) -> bool:
    return all(os.path.lexists(os.path.join(folder, name)) for name in _REPOSITORY)


def _check_repository(folder: str) -> None:
    hooks, config = os.path.join(folder, "hooks"), os.path.join(folder, "config")
    names = os.listdir(hooks) if os.path.isdir(hooks) else []
    if os.path.islink(hooks) or not all(name.endswith(".sample") for name in names):
        raise _refusal(folder, "Git would take this folder for a repository, and run its hooks")
    if os.path.lexists(config):
        check_config(read_config(config), config)


def _settings(data: bytes) -> Iterator[tuple[str, str]]:
    """Each line with its section's header. A continued line stays whole."""
    section = ""
    for written in re.split(r"(?<!\\)\n", data.decode("latin-1").replace("\r\n", "\n")):
        line = written.strip(" \t\r")
        section = line if line.startswith("[") else section
        if "\n" in line or line[:1] not in ("", "#", ";"):
            yield section, line


def _refusal(path: str, reason: str) -> PermissionError:
    return PermissionError(errno.EACCES, reason, path)
