"""Whatever bytes a worker sends, the host's parsers give a clean value or a clean refusal."""

import json

from hypothesis import example, given, settings
from hypothesis import strategies as st

from sandbox.grants import Limits
from sandbox.isolation.backend import Ending
from sandbox.isolation.child.messages import read_reply
from sandbox.isolation.linux import dns
from sandbox.output import CUT
from sandbox.policy import load_policy
from sandbox.registry.outcome import interpret
from sandbox.registry.secrets import Secrets

SECRET = "made-up-4f9a1c"
ROOM = 200

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)
pieces = st.sampled_from([SECRET, SECRET[:9], SECRET[9:], CUT, "\0", "\ud800", "文" * 40, '"'])
texts = st.lists(pieces | st.text(max_size=3), max_size=5).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
replies = st.fixed_dictionaries(
    {"printed": texts | values},
    optional={"value": values, "limit": st.just("cpu") | values, "cut": values, "failed": values},
).map(lambda reply: json.dumps(reply).encode())


@seeded
@given(replies | st.binary(max_size=20))
@example(b'{"printed": "", "value": 1' + b"0" * 5000 + b"}")
def test_any_reply_gives_bounded_clean_json_without_the_secret(tmp_path_factory, reply):
    folder = tmp_path_factory.getbasetemp()
    (folder / ".env").write_text(f"KEY_OF_THE_TEST={SECRET}")
    (folder / "policy.yaml").write_text("version: 1\ntools: {tool: {secrets: [KEY_OF_THE_TEST]}}")
    policy = load_policy(folder / "policy.yaml")
    outcome = interpret(
        Ending(read_reply(reply)), Limits(output=ROOM), Secrets(policy, required=True)
    )
    shown = [outcome.value, outcome.content, outcome.printed]
    encoded = json.dumps(shown, ensure_ascii=False, allow_nan=False).encode()
    assert SECRET.encode() not in encoded
    assert "\0" not in outcome.content + outcome.printed
    assert len(outcome.content.encode()) < ROOM + 200


@seeded
@given(st.lists(st.binary(min_size=1, max_size=4) | st.just(b"Example"), max_size=4), st.data())
def test_a_question_is_read_whole_or_refused(labels, data):
    name = b"".join(bytes([len(label)]) + label for label in labels)
    packet = b"id" + bytes(10) + name + b"\0" + b"\0\1\0\1"
    length = data.draw(st.just(len(packet)) | st.integers(0, len(packet)))
    try:
        question = dns.read_question(packet[:length])
    except ValueError:
        assert length < len(packet) or not all(label.isalnum() for label in labels)
        return
    assert length == len(packet)
    assert question.name.split(".") == ([label.decode().lower() for label in labels] or [""])
    assert dns.answer(question, ["192.0.2.1", "2001:db8::1"]).endswith(b"\0\4\xc0\0\2\1")
