import pytest

from sandbox.grants import Grants
from sandbox.policy import Judge, ToolFacts, load_policy
from sandbox.policy.lint import warnings

SCHEMA = {
    "properties": {"url": {}, "to": {"items": {"properties": {"email": {}}}}},
    "required": ["url", "to"],
}


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("""rules: [ask: 'args.url.lowerAscii().startsWith("a")']""", "Use host(args.url)"),
        ("""rules: [ask: 'host(args.url).endsWith("a.test")']""", "hosts of strangers"),
        ("""rules: [ask: 'domain(args.url).startsWith("a.test")']""", "hosts of strangers"),
        ("""rules: [ask: 'host(args.url).endsWith(".a.test")']""", None),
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
