"""Follows where the values of a call came from: the user, a tool, or untrusted text."""
