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
        for piece in cut(arguments, size):
            function = {"name": name * repeat_name, "arguments": piece}
            message.add({"tool_calls": [{**labels, "function": function}]})
    functions = [call["function"] for call in message.message()["tool_calls"]]
    assert [(function["name"], function["arguments"]) for function in functions] == calls


def cut(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(CALLS, st.sampled_from(sorted(LABELS)), st.integers(1, 9), st.data())
def test_labelled_calls_survive_any_interleaving(calls, style, size, data):
    message, waiting = StreamedMessage(), []
    for number, (name, arguments) in enumerate(calls):
        message.add({"tool_calls": [{**LABELS[style](number), "function": {"name": name}}]})
        waiting.append(cut(arguments, size))
    turns = [number for number, pieces in enumerate(waiting) for _ in pieces]
    for number in data.draw(st.permutations(turns)):
        function = {"arguments": waiting[number].pop(0)}
        message.add({"tool_calls": [{**LABELS[style](number), "function": function}]})
    functions = [call["function"] for call in message.message()["tool_calls"]]
    assert [(function["name"], function["arguments"]) for function in functions] == calls


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.text("a 好", min_size=1), st.text("a 好", min_size=1), st.integers(1, 4))
def test_prose_is_joined_and_labels_are_not(reasoning, content, size):
    message = StreamedMessage()
    labels = {"role": "assistant", "extra_content": {"google": {"thought_signature": "S"}}}
    for name, text in (("reasoning_content", reasoning), ("content", content)):
        for piece in cut(text, size):
            message.add({**labels, "content": None, "reasoning_content": "", name: piece})
    prose = {"reasoning_content": reasoning, "content": content}
    assert message.message() == {**labels, **prose, "tool_calls": []}
