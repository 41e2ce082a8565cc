"""A tool-calling loop for any OpenAI-compatible endpoint, with every call through the gate."""

from sandbox.agent.loop import Agent
from sandbox.agent.values import Ending, Listener, Reply, Tokens

__all__ = ["Agent", "Ending", "Listener", "Reply", "Tokens"]
