import hashlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tests.store.test_formats import exported

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = {
    f"{page}-{number}": code
    for page in ("approvals", "audit")
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL)
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_runs_and_its_assertions_hold(write_policy, name):
    policy = write_policy("""
        workdir: workspace
        files: {write: [.]}
        tools: {calculator: allow, write_file: ask}
    """)
    assert "assert " in EXAMPLES[name]
    subprocess.run(
        [sys.executable, "-c", EXAMPLES[name]], cwd=policy.parent, check=True, timeout=60
    )


def test_an_export_checks_as_the_manual_says(bank):
    def sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    bank.start(context={"user": "ann"}).call("balance")
    *records, end = exported(bank.executor.store, with_context=True).decode().splitlines()
    log_hash, contexts = "0" * 64, ""
    for line in (each for each in records if not each.startswith('{"checkpoint"')):
        shape = r'{"context":(.*?),"seq":(\d+),(.*?)("salt":.*),"hash":"(\w+)"}'
        context, seq, fields, content, claimed = re.fullmatch(shape, line).groups()
        assert sha256(f'{{{fields}"erased":"{sha256(content)}"}}') == claimed
        log_hash, contexts = sha256(f"{log_hash} {seq} {claimed}"), f"{contexts}{seq} {context}\n"
    end = json.loads(end)["end"]
    message = f"toolcall-sandbox export 4 {sha256(f'{log_hash} {sha256(contexts)}')}"
    key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(end["key"]))
    key.verify(bytes.fromhex(end["signature"]), message.encode())
