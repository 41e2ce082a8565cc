"""The starter policies, fitted to the folder that they are written into."""

import json
import os
import re
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path

from sandbox.errors import PolicyError
from sandbox.grants import inside
from sandbox.isolation import forbidden, runtime
from sandbox.text import did_you_mean

_SOURCE_SUFFIXES = (".py", ".js", ".ts", ".go", ".rs", ".c", ".h", ".md", ".rst")
_INSTALLED = ("node_modules", "__pycache__")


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
        return _fit_to_repository(text, folder.resolve())
    (folder / "workspace").mkdir(exist_ok=True)
    return text


def _fit_to_repository(text: str, root: Path) -> str:
    nested = list(_must_stay_out(root))
    hooks = [place for top in (root, *root.parents) for place in forbidden.hook_places(str(top))]
    guarded = [*map(str, nested), *hooks]
    write = [path.relative_to(root).as_posix() for path in _editable(root, guarded)]
    if not write:
        (root / "src").mkdir(exist_ok=True)
    hide = [path.relative_to(root).as_posix() for path in nested if path.name.startswith(".env")]
    read = [".", *_interpreter_of(root / ".venv")]
    fitted = {"read": read, "write": write or ["src"], "hide": [".env", ".env.*", *hide]}
    for key, paths in fitted.items():
        listed = ", ".join(
            p if re.fullmatch(r"[.a-z][\w./*-]*", p) else json.dumps(p) for p in paths
        )
        before, after = re.split(rf"(?m)(?<=^  {key}: )\[.*?\]", text, maxsplit=1)
        text = f"{before}[{listed}]{after}"
    return text


def _must_stay_out(root: Path) -> Iterator[Path]:
    """Below the top: files of secrets, and other repositories."""
    for folder, subfolders, names in os.walk(root):
        if folder != str(root):
            secrets = [name for name in names if name == ".env" or name.startswith(".env.")]
            repositories = {".git"} & {*subfolders, *names}
            yield from (Path(folder, name) for name in (*secrets, *repositories))
        subfolders[:] = [name for name in subfolders if _is_own(Path(folder, name))]


def _editable(folder: Path, guarded: list[str]) -> Iterator[Path]:
    for path in sorted(filter(_is_own, folder.iterdir())):
        if not any(inside(place, str(path)) for place in guarded):
            if path.is_dir() or path.suffix in _SOURCE_SUFFIXES:
                yield path
        elif path.is_dir() and not os.path.lexists(path / ".git"):
            yield from _editable(path, guarded)


def _is_own(path: Path) -> bool:
    is_installed = path.name in _INSTALLED or os.path.exists(path / "pyvenv.cfg")
    return not (path.name.startswith(".") or path.is_symlink() or is_installed)


def _interpreter_of(environment: Path) -> list[str]:
    """A virtual environment only links to its Python, which may be anywhere."""
    python = (environment / "bin/python").resolve()
    if not python.exists() or any(inside(str(python), known) for known in runtime.readable()):
        return []
    return [str(python.parent), str(python.parent.with_name("lib"))]
