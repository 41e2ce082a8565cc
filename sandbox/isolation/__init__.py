"""Runs one call in a process of its own. Knows grants, not policies."""
