"""Why a call with effects may be the work of injected text."""

from sandbox.calls import Call
from sandbox.policy.memory import Memory
from sandbox.policy.model import ToolPolicy


def doubts(tool: ToolPolicy, call: Call, memory: Memory) -> tuple[str, ...]:
    with memory.lock:
        memory.catch_up()
        if memory.first_untrusted is None:
            return ()
        return (f"This run has read untrusted text, from {memory.first_untrusted}.",)
