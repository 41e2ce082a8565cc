"""What people do to calls: answer their requests for approval, and stop them."""

from sandbox.approvals.inbox import Approvals
from sandbox.approvals.stops import Stop, Stops
from sandbox.approvals.terminal import ask_in_terminal
from sandbox.approvals.values import (
    Allowance,
    Answer,
    ApprovalRequest,
    Approver,
    EditRefused,
    NotCounted,
)

__all__ = [
    "Allowance",
    "Answer",
    "ApprovalRequest",
    "Approvals",
    "Approver",
    "EditRefused",
    "NotCounted",
    "Stop",
    "Stops",
    "ask_in_terminal",
]
