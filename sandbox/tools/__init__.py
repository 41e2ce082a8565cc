"""Tools, their schemas, and the checks on their arguments."""
