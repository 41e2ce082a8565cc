"""Moved to `isolation.forbidden`."""

from sandbox.isolation.forbidden import route

__all__ = ["route"]
