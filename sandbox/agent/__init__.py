"""A tool-calling loop for any OpenAI-compatible endpoint, with every call through the gate."""

from sandbox.agent.loop import Agent
from sandbox.agent.values import Listener, Reply, ReplyStatus, TokenUsage

__all__ = ["Agent", "Listener", "Reply", "ReplyStatus", "TokenUsage"]
