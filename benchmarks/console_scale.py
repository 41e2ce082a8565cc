"""The console alone, on a million records against a thousand, with 50 requests in its inbox.

python benchmarks/console_scale.py [RECORDS] [--postgres URL URL]    # two empty databases
"""

import argparse
import os
import tempfile
from pathlib import Path

import audit_scale

from sandbox import Executor


def ask(location, policy):
    """The same run and keys in both stores, so that the requests have the same addresses."""
    with Executor(policy, store=location) as executor:
        run = executor.resume(f"run_{10:020x}")
        asked = [run.call("calculator", {"expression": str(n)}, key=str(n)) for n in range(50)]
        if executor.store.database.shared:
            executor.store.database.read("ANALYZE")  # as autovacuum would, within a minute
    return asked[0].id


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("records", type=int, nargs="?", default=1_000_000)
    parser.add_argument("--postgres", nargs=2, metavar="URL")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["SANDBOX_KEYS"] = str(folder / "keys")
        policy = folder / "asks.yaml"
        policy.write_text("version: 1\ntools: {calculator: ask}")
        locations = options.postgres or [str(folder / f"{n}.db") for n in ("small", "large")]
        tokens = []
        for location, size in zip(locations, (audit_scale.SMALL, options.records), strict=True):
            tokens.append(audit_scale.fill(location, size))
            request = ask(location, policy)
        audit_scale.PAGES.remove("/")  # which now only leads to the oldest request
        audit_scale.PAGES += [f"/inbox/{request}", f"/calls/{request}", "/pulse"]
        audit_scale.compare_consoles(locations, tokens)


if __name__ == "__main__":
    main()
