"""Sets up .venv beside this file, and runs the demo or the quick tests in it.

python3 start.py demo
python3 start.py test [pytest's arguments, such as -m slow]
"""

import os
import platform
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
JOBS = {
    "demo": (".", ["sandbox", "demo"]),
    "test": (".[test]", ["pytest", "-n", "auto", "--maxprocesses", "4", "-m", "not slow"]),
}


def obstacle():
    """cel-expr-python, which evaluates the rules, comes only as wheels for some Pythons."""
    if not (3, 11) <= sys.version_info[:2] <= (3, 14):
        return "This needs Python 3.11 to 3.14."
    if sys.platform == "linux" and platform.libc_ver()[0] != "glibc":
        return "This needs a Linux with glibc, such as Debian or Ubuntu. Alpine's musl will not do."
    return None


def main(job="", *arguments):
    if job not in JOBS:
        sys.exit(__doc__)
    if problem := obstacle():
        sys.exit(problem)
    requirement, module = JOBS[job]
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=os.name != "nt")
    print("Installing into .venv ...", file=sys.stderr)
    for command in (["pip", "install", "-q", "-e", requirement], [*module, *arguments]):
        if code := subprocess.call([PYTHON, "-m", *command], cwd=ROOT):
            sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
