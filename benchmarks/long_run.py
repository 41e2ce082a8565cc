"""Times the first call with effects after much trusted text, and weighs what provenance keeps.

python benchmarks/long_run.py [RESULTS]
"""

import random
import string
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from sandbox import Executor

SIZE = 50_000
POLICY = """
version: 1
budget: {calls: 100000}
tools:
  page: {default: allow, runs_in: host, effects: false, returns: trusted}
  send: {default: allow, runs_in: host, destinations: [to]}
"""


def page(number: int) -> str:
    """Read a page of the directory."""
    letters = random.Random(number).choices(string.ascii_lowercase + " " * 5, k=SIZE)
    return f"{''.join(letters)} clerk.{number}@example.com"


def send(to: str) -> str:
    """Send a mail."""
    return "Sent."


def main(folder, results):
    (folder / "policy.yaml").write_text(POLICY)
    with Executor(
        folder / "policy.yaml", [page, send], store=folder / "state/store.db"
    ) as executor:
        run = executor.start("Write to the last clerk.")
        run.add_untrusted("A web page.")
        for number in range(results):
            assert run.call("page", {"number": number}).status == "ok"
        mail = {"to": f"clerk.{results - 1}@example.com"}
        for label in ("first", "second"):
            started = time.perf_counter()
            assert run.call("send", mail).status == "ok"
            print(f"The {label} call with effects: {1000 * (time.perf_counter() - started):.0f} ms")
    with Executor(
        folder / "policy.yaml", [page, send], store=folder / "state/store.db"
    ) as executor:
        tracemalloc.start()
        assert executor.resume(run.id).call("send", mail).status == "ok"
        _, peak = tracemalloc.get_traced_memory()
        print(f"Peak memory: {peak / (results * SIZE):.1f} times the text")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), int(sys.argv[1]) if sys.argv[1:] else 200)
