from sandbox.gate.recorder import keyed_id

__all__ = ["keyed_id"]
