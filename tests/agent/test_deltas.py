"""However a stream cuts and labels its calls, the same calls come out."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.agent.deltas import StreamedMessage

TEXT = st.text('{}"\\ a好', max_size=6)
ARGUMENTS = st.dictionaries(TEXT, TEXT | st.dictionaries(TEXT, TEXT, max_size=1), max_size=2)
CALLS = st.lists(
    st.tuples(st.sampled_from(["read", "write"]), ARGUMENTS.map(json.dumps)),
    max_size=4,
    unique=True,
)
LABELS = {
    "both": lambda number: {"index": number, "id": f"c{number}"},
    "index": lambda number: {"index": number, "id": ""},
    "id": lambda number: {"id": f"c{number}"},
    "index 0": lambda number: {"index": 0, "id": f"c{number}"},
    "repeated id": lambda number: {"index": number, "id": "c"},
}


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(CALLS, st.sampled_from(sorted(LABELS)), st.integers(1, 9), st.booleans(), st.booleans())
def test_calls_survive_any_cutting(calls, style, size, repeat_name, repeat_id):
    message = StreamedMessage()
    for number, (name, arguments) in enumerate(calls):
        labels = LABELS[style](number)
        message.add({"tool_calls": [{**labels, "function": {"name": name}}]})
        if not repeat_id:
            labels.pop("id")
        for start in range(0, len(arguments), size):
            function = {"name": name * repeat_name, "arguments": arguments[start : start + size]}
            message.add({"tool_calls": [{**labels, "function": function}]})
    functions = [call["function"] for call in message.message()["tool_calls"]]
    assert [(function["name"], function["arguments"]) for function in functions] == calls
