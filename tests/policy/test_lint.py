import pytest

from sandbox.grants import Grants
from sandbox.policy import Judge, ToolFacts, load_policy
from sandbox.policy.lint import warnings

SCHEMA = {
    "properties": {
        "url": {},
        "to": {"type": "array", "items": {"properties": {"email": {}}}},
        "cc": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "id": {"type": "integer"},
        "unit": {"type": "string", "enum": ["EUR", "USD"]},
    },
    "required": ["url", "to", "id", "unit"],
}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("""rules: [ask: 'args.url.lowerAscii().startsWith("a")']""", "Use host(args.url)"),
        ("""rules: [ask: 'host(args.url).endsWith("a.test")']""", "hosts of strangers"),
        ("""rules: [ask: 'domain(args.url).startsWith("a.test")']""", "hosts of strangers"),
        ("""rules: [ask: 'host(args.url).endsWith(".a.test")']""", None),
        ("""rules: [allow: 'args.id < 5']""", "changes nothing"),
        ("""rules: [deny: 'args.unit == "eur"']""", "never 'eur'"),
        ("""rules: [deny: 'args.unit in ["EUR", "usd"]']""", "never 'usd'"),
        ("""rules: [deny: 'args.id == "13"']""", "never '13'"),
        ("""rules: [deny: 'args.cc != 13']""", "never 13"),
        (
            """rules: [deny: 'args.id in [1, 2] || args.unit == "E" + "UR" || args.url == 1']""",
            None,
        ),
        ("""rules: [deny: 'host(args.url) == "Other.test"']""", "never 'Other.test'"),
        ("""rules: [deny: 'host(args.url) in ["::1", "a.test", "*.a.test"]']""", "never '*.a"),
        ("""rules: [deny: 'domain(args.to) != "a.test"']""", "args.to.all(x"),
        ("""rules: [deny: 'has(args.cc) && domain(args.cc) != "a.test"']""", "args.cc != null"),
        ("""rules: [deny: 'args.cc != null && domain(args.cc) != "a.test"']""", None),
        ("""rules: [deny: 'args.cc == "a" || context.user != args.cc']""", None),
        ("destinations: [to]", "has no effects"),
        ("after_untrusted: deny", "has no effects"),
        ("effects: true, destinations: [to.emial]", "no field 'to.emial'"),
        ("effects: true, destinations: [to.email]", None),
    ],
)
def test_a_guard_that_guards_less_than_it_seems_to_is_pointed_out(write_policy, entry, expected):
    policy = load_policy(write_policy(f"tools:\n  t: {{default: allow, {entry}}}"))
    facts = ToolFacts(SCHEMA, "Does it.", Grants(str(policy.workdir)), "kernel", "built_in")
    found = warnings(Judge(policy, {"t": facts}))
    assert [expected in warning for warning in found] == ([True] if expected else [])
