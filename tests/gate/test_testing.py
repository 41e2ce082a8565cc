import os
import sys
from unittest.mock import patch

from sandbox import Status, testing

SERVICE = '''
import os

import requests

from sandbox import tool

@tool
def refund(amount: int) -> str:
    """Refund an order."""
    return requests.post("https://pay.invalid/", json=amount).text

@tool
def process_id() -> int:
    """Say where this runs."""
    return os.getpid()
'''
POLICY = """
import: [refund_service.py]
tools:
  refund:
    default: allow
    network: [pay.invalid]
    secrets: [A_KEY_THAT_CI_LACKS]
    rules: [{ask: args.amount > 100}]
  process_id: allow
"""


def test_mocks_apply_the_policy_holds_and_nothing_is_left(write_policy, tmp_path, monkeypatch):
    (tmp_path / "refund_service.py").write_text(SERVICE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "refund_service", raising=False)
    with (
        patch("refund_service.requests.post") as post,
        testing.executor(write_policy(POLICY)) as made,
    ):
        post.return_value.text = "done"
        run = made.start()
        assert run.call("process_id").value == os.getpid()
        assert not made.has_effects("process_id")  # as when it is confined
        assert run.call("refund", {"amount": 5}).value == "done"
        assert run.call("refund", {"amount": 500}).status is Status.PENDING
        folder = made.store.database.path.parent
    post.assert_called_once_with("https://pay.invalid/", json=5)
    assert not folder.exists() and not os.path.exists(os.environ["SANDBOX_STORE"])
