import json
import select
import socket
import time
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox.errors import InvalidArguments
from sandbox.tools.arguments import MAX_DEPTH, MAX_SIZE, parse
from sandbox.tools.definition import validator_for

CYCLE = {}
CYCLE["again"] = CYCLE


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ('{"a": {"b": 1, "b": 2}}', "`a.b`: given twice"),
        ('{"a": 1, "\\u0061": 2}', "`a`: given twice"),
        ('{"a": [NaN]}', r"`a\[0\]`: expected a finite number"),
        ('{"a": 1e999}', "finite"),
        ({"a": float("-inf")}, "finite"),
        ('{"a": "x\\u0000y"}', "`a`: .*NUL"),
        ('{"a\\u0000": 1}', "NUL"),
        ('{"a": "\\ud800"}', "surrogates"),
        ('{"a": 9223372036854775808}', "64 bits"),
        pytest.param('{"a": ' + "9" * 5000 + "}", "too many digits", id="digits"),
        ('{"a": "unfinish', "cut off"),
        ('{"a": [1, ', "cut off"),
        ("{'a': 1}", "not valid JSON"),
        ('{"a": 1} {"a": 2}', "not valid JSON"),
        ("[]", "one JSON object"),
        (b"{}", "one JSON object"),
        ({1: 2}, "every key"),
        ({"a": {1, 2}}, "not set"),
        (CYCLE, "deeper"),
        pytest.param("[" * 500_000, "deeper", id="very deep"),
        pytest.param('{"a":' * (MAX_DEPTH + 1) + "1" + "}" * (MAX_DEPTH + 1), "deeper", id="deep"),
        pytest.param(json.dumps({"a": "x" * MAX_SIZE}), "longer", id="long text"),
        pytest.param({"a": [["x" * 1000] * 1000] * 1000}, "longer", id="long dict"),
    ],
)
def test_refusals_name_the_cause(raw, message):
    with pytest.raises(InvalidArguments, match=message) as refusal:
        parse(raw)
    str(refusal.value).encode()


def test_the_result_is_a_private_copy():
    original = {"a": [1]}
    parsed = parse(original)
    original["a"].append(2)
    assert parsed == {"a": [1]}


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"))
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | TEXT
VALUES = st.recursive(
    SCALARS | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=15,
)


@settings(derandomize=True, database=None, deadline=None)
@given(st.dictionaries(TEXT, VALUES), st.data())
def test_whole_json_is_kept_and_a_cut_one_is_refused(value, data):
    text = json.dumps(value)
    assert json.dumps(parse(text)) == json.dumps(parse(value)) == text
    with pytest.raises(InvalidArguments):
        parse(text[: data.draw(st.integers(1, len(text) - 1))])


def check(properties, arguments, **more):
    return validator_for({"type": "object", "properties": properties, **more}).validate(arguments)


@pytest.mark.parametrize(
    ("schema", "value", "message"),
    [
        ({"type": "integer"}, "1", '`a`: .*"integer"'),
        ({"type": "integer"}, True, "integer"),
        ({"type": "integer"}, 1e30, "64 bits"),
        ({"enum": list("pqrstuv")}, "x", "'p', .*'v'"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "x", "integer.*or.*null"),
        ({"pattern": "^[a-z]+$"}, "abc\n", r"matches \^"),
        ({"pattern": r"^\d+$"}, "٣", "matches"),
        ({"format": "date"}, "tomorrow", "date"),
        ({"items": {"properties": {"name": {}}}}, [{"nmae": 1}], r"`a\[0\].nmae`.*mean 'name'"),
    ],
)
def test_a_misfit_gives_the_field_and_the_form(schema, value, message):
    with pytest.raises(InvalidArguments, match=message):
        check({"a": schema}, {"a": value})


def test_undeclared_arguments_pass_only_if_the_schema_says_so():
    with pytest.raises(InvalidArguments, match="`b` is not an argument"):
        check({}, {"b": 1})
    assert check({}, {"b": 1}, additionalProperties=True) == {"b": 1}
    assert check({"a": {"type": "object"}}, {"a": {"b": 1}}) == {"a": {"b": 1}}
    assert check({}, {"b": 1}, allOf=[{"properties": {"b": {}}}]) == {"b": 1}


def test_defaults_are_filled_in_at_every_depth():
    item = {"properties": {"count": {"type": "integer", "default": 1}}, "type": "object"}
    properties = {
        "items": {"items": {"anyOf": [{"$ref": "#/$defs/item"}, {"type": "null"}]}},
        "unit": {"default": "kg"},
    }
    filled = check(properties, {"items": [{}, None, {"count": 2.0}]}, **{"$defs": {"item": item}})
    assert json.dumps(filled) == '{"items": [{"count": 1}, null, {"count": 2}], "unit": "kg"}'


@pytest.mark.parametrize("wrap", [lambda p: p, lambda p: {"not": p}], ids=["plain", "negated"])
def test_no_pattern_can_stall_the_host(wrap):
    started = time.process_time()
    with pytest.raises(InvalidArguments, match="too long to match"):
        check({"a": {"items": wrap({"pattern": r"^(a|aa)+\1$"})}}, {"a": ["a" * 38 + "!"] * 20})
    assert time.process_time() - started < 10
    assert check({"a": {"pattern": "^(?!-)[a-z$]+$"}}, {"a": "ok$"}) == {"a": "ok$"}


def test_a_ref_is_never_fetched(tmp_path):
    (tmp_path / "schema.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        remote = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        for reference in (remote, (tmp_path / "schema.json").as_uri()):
            with pytest.raises(ValueError, match="not valid"):
                check({"a": {"$ref": reference}}, {})
        assert not select.select([listener], [], [], 0)[0]


def test_a_misfit_deep_in_a_recursive_union_is_found_without_trying_every_branch():
    def node(word):
        children = {"type": "array", "items": {"$ref": "#/$defs/filter"}}
        return {"type": "object", "properties": {"of": children, "op": {"const": word}}}

    definitions = {"$defs": {"filter": {"anyOf": [node("and"), node("or"), {"type": "integer"}]}}}
    good, bad = 1, "leaf"
    for _ in range(12):  # deep enough to take seconds, and shallow enough to do no harm
        good, bad = {"of": [good], "op": "or"}, {"of": [bad], "op": "or"}
    started = time.process_time()
    assert check({"a": {"$ref": "#/$defs/filter"}}, {"a": good}, **definitions) == {"a": good}
    with pytest.raises(InvalidArguments, match=r"^`a(\.of\[0\]){10}"):
        check({"a": {"$ref": "#/$defs/filter"}}, {"a": bad}, **definitions)
    assert time.process_time() - started < 5


@pytest.mark.parametrize(
    "odd",
    [
        *('{"a": 1, "a": 2}', r'{"a": "\\", "\u0061": "\""}', r'{"a\"": "\\\"", "b": "\u0022"}'),
        *("NaN", "1e999", "-0.0", "1e-400", "0.1", str(2**63), str(2**63 - 1), str(-(2**63) - 1)),
        *(r'"\u0000"', r'"\ud800"', '"\ud800"', r'"\ud83d\ude00"', '"\t"', "[1,]", "9" * 5000),
        *("[" * n + "]" * n for n in (30, 31)),
    ],
    ids=lambda odd: ascii(odd[:40]),
)
def test_large_arguments_are_read_as_small_ones_are(odd):
    def read(sent):
        try:
            return repr(parse(sent)["list"][0])
        except InvalidArguments as error:
            return str(error)

    small, large = (f'{{"list": [{odd}{", 0" * count}]}}' for count in (1, 2000))
    assert read(large) == read(small)
    with suppress(ValueError):
        assert read(json.loads(large)) == read(json.loads(small))


@pytest.mark.parametrize(
    "odd", [{"n": 1}, {"n": 1.0, "tag": "x"}, {"m": 1, "tag": "x"}, {"tag": "x", "deep": [[2.0]]}]
)
def test_a_long_list_is_completed_as_a_short_one_is(odd):
    integer = {"type": "integer"}
    fields = {
        "n": {"anyOf": [integer]},
        "tag": {"default": "t"},
        "deep": {"items": {"items": integer}},
    }
    validator = validator_for({"properties": {"rows": {"items": {"properties": fields}}}})

    def first(count):
        try:
            return repr(validator.validate({"rows": [odd, *[{"tag": "x"}] * count]})["rows"][0])
        except InvalidArguments as error:
            return str(error)

    assert first(100) == first(1) != repr(odd)
