"""Moved to `sandbox.redaction`."""

from sandbox.redaction import REDACTED, Redaction, map_text

__all__ = ["REDACTED", "Redaction", "map_text"]
