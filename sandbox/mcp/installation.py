"""Finds a local server's program, and the files that it needs in order to run.

These are readable to the server beside its grants, so they are kept to installed code: never a
project's folder, where a `.env` may lie.
"""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path

_INTERPRETER = re.compile(r"python[\d.]*|node(js)?")
_DOWNLOADERS = ("uvx", "pipx", "bunx", "pnpx")
_PACKAGE = re.compile(r"((?:@[\w.-]+/)?\w[\w.-]*)(?:@(.+))?")
_SCRIPTS = (".py", ".js", ".mjs", ".cjs")
_SHEBANG = re.compile(rb"#![ \t]*(?:\S*/env[ \t]+(?:-S[ \t]+)?)?([^\s\0]+)")


@dataclass(frozen=True)
class Installation:
    argv: tuple[str, ...]
    code: tuple[Path, ...]  # as found, with links unresolved
    env: dict[str, str]


def locate(command: Sequence[str], base: Path) -> Installation:
    """The program, and an interpreter's script, are relative to `base`. FileNotFoundError."""
    program = _which(command[0], base)
    words = list(command[1:])
    if program.name == "npx":
        program, words = _installed_package(program, words, base)
    argv, code, env = [str(program), *words], [program], {}
    if _INTERPRETER.fullmatch(program.stem if os.name == "nt" else program.name):
        at = next((i for i, word in enumerate(argv) if i and not word.startswith("-")), 0)
        if argv[at].endswith(_SCRIPTS):
            code.append(base / os.path.expanduser(argv[at]))
            argv[at] = str(code[-1])
            if not code[-1].is_file():
                raise FileNotFoundError(f"There is no file {code[-1]}.")
        else:  # or `python -m` would import from the working folder, where tools write
            env["PYTHONSAFEPATH"] = "1"
    interpreters = [_which(name, base) for name in _interpreter_of(program)]
    code += interpreters
    needed = [found for path in code for at in (path, path.resolve()) for found in _around(at)]
    folders = [str(path.parent) for path in (*interpreters, program)]
    env["PATH"] = os.pathsep.join([*folders, "/usr/local/bin", os.defpath])
    return Installation(tuple(argv), tuple(dict.fromkeys(code + needed)), env)


def advice(found: Installation) -> str:
    """The likely reason why such a program did not start, as a line to append."""
    if (name := Path(found.argv[0]).stem) in _DOWNLOADERS:
        return (
            f"\n{name} downloads the server as it starts, which its grants may not allow. "
            "Install the server, and name its own program here."
        )
    for shim in (path for path in found.code if path.parent.name == "shims"):
        return f"\n{shim} belongs to a version manager. Name the real program here."
    return ""


def _which(name: str, base: Path) -> Path:
    if os.path.dirname(name):
        name = str(base / os.path.expanduser(name))
    folders = [os.path.dirname(sys.executable), *filter(os.path.isabs, os.get_exec_path())]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return Path(found)
    raise FileNotFoundError(f"There is no program {name}. Install it, or give its full path.")


def _installed_package(npx: Path, words: list[str], base: Path) -> tuple[Path, list[str]]:
    """What `npx PACKAGE ...` means. npx itself would download, and obey the working folder."""
    wanted, *rest = list(dropwhile(("-y", "--yes").__contains__, words)) or [""]
    if not (named := _PACKAGE.fullmatch(wanted)):
        raise FileNotFoundError("Write `npx PACKAGE ...`, or name the server's own program.")
    system = [folder for folder in npx.resolve().parents if folder.name == "node_modules"]
    for packages in (base / "node_modules", *system[-1:]):
        with suppress(OSError, ValueError, KeyError):
            about = json.loads((packages / named[1] / "package.json").read_bytes())
            [script] = about["bin"].values() if isinstance(about["bin"], dict) else [about["bin"]]
            if named[2] in (None, "latest", about["version"]):
                return packages / named[1] / script, rest
    raise FileNotFoundError(
        f"{wanted} is not installed, or has no single program, and a server is not downloaded as "
        f"it starts. Run `npm install --prefix {base} {wanted}`."
    )


def _interpreter_of(program: Path) -> list[str]:
    with suppress(OSError), program.open("rb") as file:
        if found := _SHEBANG.match(file.read(256)):
            return [os.fsdecode(found[1])]
    return []


def _around(path: Path) -> Iterator[Path]:
    prefix = path.parent.parent
    if path.parent.name == "bin" and (prefix / "pyvenv.cfg").is_file():
        yield from (prefix / name for name in ("bin", "lib", "pyvenv.cfg"))
        yield from _around_python((prefix / "bin" / "python").resolve())
    yield from _around_python(path)
    if packages := [folder for folder in path.parents if folder.name == "node_modules"]:
        yield packages[-1]
    elif path.suffix in _SCRIPTS[1:]:
        for root in [folder for folder in path.parents if (folder / "package.json").is_file()][:1]:
            yield from (root / "package.json", root / "node_modules")
            if path.parent != root and path.parent.name in ("dist", "build"):
                yield path.parent


def _around_python(path: Path) -> Iterator[Path]:
    library = path.parent.parent / "lib"
    if path.name.startswith("python") and any(library.glob("python3*/os.py")):
        yield from (path, library)
