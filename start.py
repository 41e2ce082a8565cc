"""Sets up .venv beside this file, and runs the demo or the quick tests in it.

python3 start.py demo
python3 start.py test [pytest's arguments, such as -m slow]
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VERSION = (ROOT / ".python-version").read_text().strip()
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
JOBS = {
    "demo": (".", ["sandbox", "demo"]),
    "test": (".[test]", ["pytest", "-n", "auto", "--maxprocesses", "4", "-m", "not slow"]),
}


def interpreter():
    """cel-expr-python, which evaluates the rules, comes only as wheels for some Pythons."""
    if sys.platform == "linux" and platform.libc_ver()[0] != "glibc":
        sys.exit("This needs a Linux with glibc, such as Debian. Alpine's musl will not do.")
    if "{}.{}".format(*sys.version_info) == VERSION:
        return sys.executable
    if found := shutil.which(f"python{VERSION}"):
        return found
    sys.exit(f"This needs Python {VERSION}. Install it, as with `uv python install {VERSION}`.")


def main(job="", *arguments):
    if job not in JOBS:
        sys.exit(__doc__)
    requirement, module = JOBS[job]
    python = interpreter()
    settings = ROOT / ".venv/pyvenv.cfg"
    if not (settings.exists() and f"= {VERSION}" in settings.read_text()):
        subprocess.check_call([python, "-m", "venv", "--clear", ROOT / ".venv"], cwd=ROOT)
    print("Installing into .venv ...", file=sys.stderr)
    for command in (["pip", "install", "-q", "-e", requirement], [*module, *arguments]):
        if code := subprocess.call([PYTHON, "-m", *command], cwd=ROOT):
            sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
