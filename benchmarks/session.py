"""Times a step of a Python session against a Jupyter kernel's round trip.

pip install ipykernel
python benchmarks/session.py
"""

import tempfile
from pathlib import Path

from interfaces import table
from jupyter_client.manager import start_new_kernel

from sandbox import Executor

SESSION = """
version: 1
budget: {calls: 100000}
tools:
  run_python: &session
    default: allow
    after_untrusted: allow
    options: {session: true, restricted: false}
  with_files: {<<: *session, use: run_python, files: {write: [results]}}
"""


def session(folder):
    (folder / "results").mkdir()
    (folder / "session.yaml").write_text(SESSION)
    manager, kernel = start_new_kernel()
    try:
        with Executor(folder / "session.yaml", store=folder / "session.db") as executor:
            run = executor.start()

            def ours(name, code="x += 1; x"):
                assert run.call(name, {"code": code}).status == "ok"

            def theirs(code="x += 1; x"):
                reply = kernel.execute_interactive(code, output_hook=lambda _: None)
                assert reply["content"]["status"] == "ok"

            ours("run_python", "x = 0"), ours("with_files", "x = 0"), theirs("x = 0")
            steps = {
                "a session": lambda: ours("run_python"),
                "one that may write, so the log syncs": lambda: ours("with_files"),
                "a Jupyter kernel": theirs,
            }
            table("One step", steps, 200)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        session(Path(name))
