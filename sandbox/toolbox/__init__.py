"""Joins a policy with its tools. No process starts until a tool is called."""

from sandbox.toolbox.offer import Offer
from sandbox.toolbox.toolbox import Toolbox

__all__ = ["Offer", "Toolbox"]
