"""Thin callers of the gate. Each needs its own extra, so none is imported here."""
