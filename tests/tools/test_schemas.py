"""Defaults, references, and the form in which providers are shown a schema."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox import Answer, Tool
from sandbox.errors import InvalidArguments, ToolError
from sandbox.tools.definition import validator_for


def check(properties, arguments, **more):
    return validator_for({"type": "object", "properties": properties, **more}).validate(arguments)


def echo(properties, **more):
    schema = {"type": "object", "properties": properties, **more}
    return Tool.from_openai([{"name": "echo", "parameters": schema}], lambda _, given: given)[0]


@pytest.mark.parametrize(
    ("schema", "filled"),
    [
        ({"type": "boolean", "default": "false"}, {"a": False}),
        ({"type": "boolean", "default": "True"}, {"a": True}),
        ({"type": "integer", "default": "10"}, {"a": 10}),
        ({"type": "string", "default": "10"}, {"a": "10"}),
        ({"type": "string", "default": None}, {}),
        ({"type": "number", "default": "NaN"}, {}),
        ({"type": "integer", "default": 0.5}, {}),
        ({"enum": ["x"], "default": "all"}, {}),
        ({"format": "date", "default": "today"}, {}),
        ({"properties": {"b": {}}, "default": {"c": 1}}, {}),
        ({"properties": {"b": {"type": "string", "default": 1}}, "default": {}}, {"a": {}}),
        ({"$ref": "#", "default": {}}, {"a": {"a": {}}}),
    ],
)
def test_only_a_default_that_fits_is_filled_in(schema, filled):
    assert json.dumps(check({"a": schema}, {})) == json.dumps(filled)


def test_defaults_do_not_break_the_whole_schema():
    either = [{"required": ["id"]}, {"required": ["name"]}]
    assert check({"id": {}, "name": {"default": "x"}}, {"id": 1}, oneOf=either) == {"id": 1}


def test_rules_see_a_default_that_the_tool_is_not_sent(make_executor):
    scope = {"properties": {"of": {"enum": ["mine"], "default": "all"}}}
    tool = echo({"scope": scope, "shelf": {"type": "string", "default": None}})
    policy = """
        tools:
          echo:
            default: allow
            rules:
              - deny: 'has(args.scope.of) && args.scope.of == "all"'
              - deny: 'args.shelf != null && args.shelf == "top"'
    """
    run = make_executor(policy, tool).start()
    assert run.call("echo", {"scope": {}}).status == "denied"
    assert run.call("echo", {"scope": {"of": "mine"}}).value == {"scope": {"of": "mine"}}


def test_a_functions_own_default_survives_an_approval(make_executor):
    def find(shelf: str = None, rows: int = "all"):  # noqa: RUF013
        return [shelf, rows]

    executor = make_executor("tools: {find: ask}", find)
    run = executor.start()
    waiting = run.call("find", {})
    executor.approvals.approve(waiting.id)
    assert run.proceed(waiting.id).value == [None, "all"]
    run = make_executor("tools: {find: ask}", find, approver=lambda r: Answer.edit(r.arguments))
    assert run.start().call("find", {}).value == [None, "all"]


def test_a_function_that_relies_on_an_unfit_default_is_refused(make_executor):
    schema = {"properties": {"shelf": {"type": "string", "default": None}}}
    with pytest.raises(ToolError, match="a default that fits"):
        make_executor("tools: {find: allow}", Tool(lambda shelf: shelf, schema, name="find"))


def test_null_counts_as_left_out_where_it_is_not_a_value():
    inner = {"items": {"properties": {"n": {"type": "integer", "default": 1}}}}
    properties = {"a": {"type": "string"}, "b": {"type": ["string", "null"]}, "c": inner}
    given = {"a": None, "b": None, "c": [{"n": None}]}
    assert check(properties, given) == {"b": None, "c": [{"n": 1}]}
    with pytest.raises(InvalidArguments, match="'a' is a required"):
        check(properties, given, required=["a"])


@pytest.mark.parametrize("reference", ["#/$defs/place", "#spot", "https://x.test/a#/$defs/place"])
def test_a_ref_is_resolved_against_the_nearest_id(reference):
    place = {"$anchor": "spot", "properties": {"zip": {"type": "integer", "default": 1}}}
    inner = {
        "$id": "https://x.test/a",
        "$defs": {"place": place},
        "properties": {"to %/": {"$ref": reference}},
    }
    assert check({"a": inner}, {"a": {"to %/": {}}}) == {"a": {"to %/": {"zip": 1}}}
    for wrong, message in [({"zip": "x"}, "zip`: .*integer"), ({"zap": 1}, "not an argument")]:
        with pytest.raises(InvalidArguments, match=message):
            check({"a": inner}, {"a": {"to %/": wrong}})


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer"},
        {"maxLength": 1},
        {"not": {}},
        {"pattern": "^x"},
        {"format": "uuid"},
        False,
    ],
)
def test_an_explanation_never_quotes_the_value(schema):
    with pytest.raises(InvalidArguments) as refusal:
        check({"a": schema}, {"a": "canary"})
    assert "canary" not in str(refusal.value)


def test_explaining_keeps_the_deadline_for_patterns_under_a_named_draft():
    more = {"$schema": "http://json-schema.org/draft-07/schema#"}
    properties = {"n": {"type": "integer"}, "self": {"$ref": "#"}, "a": {"pattern": r"^(a|aa)+\1$"}}
    with pytest.raises(InvalidArguments, match="too long to match"):
        check(properties, {"n": "x", "self": {"a": "a" * 40 + "!"}}, **more)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"maximum": 1, "exclusiveMaximum": False}, 1, 2),
        ({"items": [{"type": "string"}], "additionalItems": False}, ["x"], ["x", "y"]),
        ({"items": [{"type": "string"}, {"$ref": "#/properties/a/items/0"}]}, ["x", "y"], ["x", 1]),
        ({"properties": {"b": {"required": True}, "c": {"required": False}}}, {"b": 1}, {"c": 1}),
        ({"dependencies": {"b": ["c"], "c": {"maxProperties": 2}}}, {"b": 1, "c": 1}, {"b": 1}),
        ({"type": "STRING", "nullable": True, "description": None}, None, 1),
        ({"type": "dict", "properties": {"b": {"type": "any"}}}, {"b": 1}, []),
        ({"$id": "#/properties/a", "type": ["float", "bool"]}, 0.5, "x"),
        ({"definitions": {"n": {"$id": "#n", "type": "int"}}, "items": {"$ref": "#n"}}, [1], [""]),
        (
            {"$schema": "http://json-schema.org/schema#", "const": {"type": "int"}},
            {"type": "int"},
            1,
        ),
    ],
)
def test_the_habits_of_older_drafts_keep_their_meaning(schema, good, bad):
    assert check({"a": schema}, {"a": good}) == {"a": good}
    with pytest.raises(InvalidArguments):
        check({"a": schema}, {"a": bad})


NAMES = st.sampled_from("abc")
NUMBERS = st.integers(-2, 3) | st.sampled_from([0.5, 1.0, 0.3])
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | st.text("aé😀", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner),
    max_leaves=6,
)
TYPES = st.sampled_from("null boolean integer number string array object".split())
SIZES = "minLength maxLength minItems maxItems minProperties".split()
LEAVES = st.one_of(
    st.fixed_dictionaries({"type": TYPES}),
    st.fixed_dictionaries({"enum": st.lists(VALUES, min_size=1, max_size=1)}),
    st.fixed_dictionaries({"required": st.lists(NAMES, unique=True)}),
    st.dictionaries(st.sampled_from(["minimum", "exclusiveMaximum", "const"]), NUMBERS),
    st.dictionaries(st.sampled_from(SIZES), st.integers(0, 2), max_size=2),
    st.sampled_from([{"uniqueItems": True}, {"multipleOf": 0.1}, {"$ref": "#/$defs/short"}]),
)
ONE = st.sampled_from("items contains not if then else additionalProperties".split())
MANY = st.sampled_from("allOf anyOf oneOf prefixItems".split())
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.dictionaries(ONE, inner, max_size=3),
        st.dictionaries(MANY, st.lists(inner, min_size=1, max_size=3), max_size=2),
        st.fixed_dictionaries({"properties": st.dictionaries(NAMES, inner)}),
    ),
    max_leaves=5,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(SCHEMAS, st.lists(VALUES, min_size=3, max_size=3))
def test_the_quick_validator_and_jsonschema_agree(part, values):
    from sandbox.tools.explain import errors_in

    schema = json.loads(
        json.dumps({"properties": {"a": part}, "$defs": {"short": {"maxLength": 1}}})
    )
    structure = validator_for(schema).structure
    for value in values:
        errors = list(errors_in(structure, "#", {"a": value}))
        assert structure.is_valid({"a": value}) == (not errors)


def test_providers_are_shown_no_array_without_items_and_no_union_at_the_top(make_executor):
    def route(start: tuple[float, float], stop: tuple[str, int] | None = None):
        return [type(start).__name__, *start]

    by = [{"properties": {key: {"type": "array"}}, "required": [key]} for key in ("ids", "names")]
    executor = make_executor("tools: {route: allow, echo: allow}", route, echo({}, oneOf=by))
    first, second = (schema["function"]["parameters"] for schema in executor.schemas())
    assert first["properties"]["start"]["items"] == {"type": "number"}
    assert len(first["properties"]["stop"]["anyOf"][0]["items"]["anyOf"]) == 2
    jsonschema.validate({"start": [1, 2], "stop": ["a", 1]}, first)
    anything = {"type": "array", "items": {}}
    assert second == {
        "type": "object",
        "properties": {"ids": anything, "names": anything},
        "required": [],
    }
    run = executor.start()
    assert run.call("route", {"start": [1, 2]}).value == ["tuple", 1, 2]
    assert run.call("echo", {"ids": [], "names": []}).status == "invalid"
