"""First steps: the demo, the check of a machine, and a first policy."""
