"""The parts of the gate that `sandbox.executor` puts in order."""
