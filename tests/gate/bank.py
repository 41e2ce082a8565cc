"""A few tools whose effects a test can see, and the fixtures that most tests of the gate share."""

import time

import pytest

from sandbox import tool
from sandbox.audit import AuditLog

POLICY = """
tools:
  balance: {default: allow, runs_in: host, effects: false, returns: trusted}
  pay:
    default: allow
    runs_in: host
    after_untrusted: allow
    rules:
      - ask: args.amount > 100
      - ask: args.to == "abroad"
      - {ask: args.to == "boss", always: true}
      - {deny: args.amount > 10000, reason: Too much.}
"""
SMALL = {"amount": 1}
GOVERNED = f"""{POLICY}\
      - ask: args.amount > 500
        approvers: {{count: 2, group: finance, except: context.user}}
"""


class Bank:
    def __init__(self, make_executor):
        self.paid = paid = []
        self._make_executor = make_executor

        @tool
        def pay(amount: float, to: str = "ann") -> str:
            """Pay someone."""
            paid.append((to, amount))
            return f"Paid {amount} to {to}."

        @tool
        def balance() -> int:
            """Count the payments."""
            return len(paid)

        self.tools = (pay, balance)

    def open(self, policy=POLICY, **options):
        self.executor = self._make_executor(policy, *self.tools, **options)
        self.approvals = self.executor.approvals
        self.log = AuditLog(self.executor.store)
        return self.executor

    def start(self, policy=POLICY, context=None, **options):
        return self.open(policy, **options).start("Pay the bills.", context)


@pytest.fixture
def bank(make_executor):
    return Bank(make_executor)


def stored_bytes(executor):
    """All that is on the disk for a SQLite store, free pages and write-ahead log included."""
    path = executor.store.database.path
    executor.close()
    return b"".join(file.read_bytes() for file in path.parent.iterdir() if file.is_file())


def tamper(store, statement, *parameters):
    with store.database.transaction() as sql:
        sql(statement, parameters)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
