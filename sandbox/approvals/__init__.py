"""Requests for approval, and the ways to answer them."""

from sandbox.approvals.inbox import Approvals
from sandbox.approvals.terminal import ask_in_terminal
from sandbox.approvals.values import Allowance, Answer, ApprovalRequest, Approver

__all__ = ["Allowance", "Answer", "ApprovalRequest", "Approvals", "Approver", "ask_in_terminal"]
