"""What a private copy costs: making it against `cp -a`, and calls among many files against none.

Usage: python benchmarks/workspace.py [FILES]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sandbox import Executor
from sandbox.onboarding.starters import starter

CALLS = {
    "write_file": {"path": "new.txt", "content": "text"},
    "run_command": {"argv": ["true"]},
}


def make_project(root: Path, files: int) -> Path:
    """Half of the files are tracked, and half are installed packages."""
    root.mkdir()
    for number in range(files):
        folder = root / ("src", "node_modules")[number % 2] / f"part{number // 100}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"file{number}.js").write_text(f"// line {number % 5000}\n" * (number % 200))
    (root / ".gitignore").write_text("node_modules/\n")
    (root / "policy.yaml").write_text(starter("coding", root))
    author = ["-c", "user.name=Owner", "-c", "user.email=owner@localhost", "-c", "gc.auto=0"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"], ["gc"]):
        subprocess.run(["git", *author, *command], cwd=root, check=True, capture_output=True)
    return root


def timed(work, *arguments, **options) -> float:
    started = time.perf_counter()
    outcome = work(*arguments, **options)
    assert getattr(outcome, "status", "ok") == "ok", outcome
    return time.perf_counter() - started


def main(files: int) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        base = Path(temporary)
        os.environ |= {"XDG_STATE_HOME": str(base / "state"), "SANDBOX_STORE": str(base / "db")}
        full, empty = make_project(base / "full", files), make_project(base / "empty", 0)
        with Executor(full / "policy.yaml") as many, Executor(empty / "policy.yaml") as none:
            ours, plain = [], []
            for turn in range(1 if files > 50_000 else 3):
                plain.append(timed(subprocess.run, ["cp", "-a", full, base / f"cp{turn}"]))
                run = many.start()
                ours.append(timed(many.registry.offers["write_file"].grants_in, run.id))
            report(f"making the copy of {files} files, against cp -a", min(ours), min(plain))
            other = none.start()
            for name, arguments in CALLS.items():
                turns = [[timed(r.call, name, arguments) for r in (run, other)] for _ in range(100)]
                medians = map(statistics.median, zip(*turns, strict=True))
                report(f"{name} among them, against among none", *medians)
            print(
                f"review: {timed(run.changes.diff):.2f} s; apply: {timed(run.changes.apply):.2f} s"
            )


def report(what: str, ours: float, other: float) -> None:
    print(f"{what}: {ours / other:.2f}x ({ours * 1000:.1f} ms and {other * 1000:.1f} ms)")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
