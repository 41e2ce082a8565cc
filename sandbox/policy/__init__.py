"""The policy file and its decisions. Nothing here opens the store or starts a process."""

from sandbox.policy.judge import Judge
from sandbox.policy.loading import load_policy
from sandbox.policy.model import FilesSpec, Policy, ServerPolicy, ToolFacts, ToolPolicy, WebhookSpec
from sandbox.policy.provenance.memory import Memory

__all__ = [
    "FilesSpec",
    "Judge",
    "Memory",
    "Policy",
    "ServerPolicy",
    "ToolFacts",
    "ToolPolicy",
    "WebhookSpec",
    "load_policy",
]
