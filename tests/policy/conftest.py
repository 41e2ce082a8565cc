import pytest

from sandbox.grants import Grants
from sandbox.models import Call
from sandbox.policy import Judge, ToolFacts, load_policy

ANY_ARGUMENTS = {"type": "object", "additionalProperties": True}


@pytest.fixture
def decider(write_policy):
    """From a policy with the tool `t`, a function that decides a call of it."""

    def make(text, schema=ANY_ARGUMENTS):
        policy = load_policy(write_policy(text))
        facts = ToolFacts(schema, "", Grants(str(policy.workdir)), "kernel")
        judge = Judge(policy, dict.fromkeys(policy.tools, facts))

        def decide(context=None, tool="t", **arguments):
            memory = judge.memory(context or {}, lambda after: [])
            return judge.decide(Call("c", "r", tool, arguments), context or {}, memory)

        return decide

    return make
