"""Sets up .venv beside this file, and runs the demo or the tests in it.

python3 start.py demo
python3 start.py test [pytest's arguments]
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
PYTHON = ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
JOBS = {"demo": (".", ["sandbox", "demo"]), "test": (".[test]", ["pytest"])}


def main(job="", *arguments):
    if job not in JOBS:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036 - this file is what an older Python would run
        sys.exit("This needs Python 3.11 or later.")
    requirement, module = JOBS[job]
    if not PYTHON.exists():
        venv.create(ROOT / ".venv", with_pip=True, symlinks=os.name != "nt")
    print("Installing into .venv ...", file=sys.stderr)
    for command in (["pip", "install", "-q", "-e", requirement], [*module, *arguments]):
        if code := subprocess.call([PYTHON, "-m", *command], cwd=ROOT):
            sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
