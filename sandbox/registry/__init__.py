"""Joins a policy with its tools. No process starts until a tool is called."""

from sandbox.registry.offer import Offer
from sandbox.registry.registry import Registry

__all__ = ["Offer", "Registry"]
