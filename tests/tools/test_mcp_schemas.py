"""MCP input schemas are rewritten so that providers and llama.cpp accept them, and lose no valid arguments."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from wakeline.tools.mcp.schemas import UnsupportedSchemaError, adapt_schema

STRING = {"type": "string"}
NODE = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#/definitions/Node"}}}}
UNPORTABLE_KEYWORD = re.compile(r'(?<!\\)"((min|max)(Length|Items)|oneOf|not|prefixItems|\$schema)":|"pattern": "')


def make_object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


# Each case is a schema and arguments that its MCP server accepts.
CASES = {
    "no properties": ({"type": "object"}, {}),
    "top-level oneOf": ({"type": "object", "oneOf": [make_object(id=STRING), make_object(email=STRING)]}, {"id": "1"}),
    "top-level allOf": ({"allOf": [make_object(a=STRING), make_object(b=STRING)]}, {"a": "", "b": ""}),
    "top-level not": (make_object(a=STRING) | {"not": {"required": ["b"]}}, {"a": ""}),
    "top-level $ref": ({"$ref": "#/definitions/Node", "definitions": {"Node": NODE}}, {"children": [{"children": []}]}),
    "discriminator": ({"anyOf": [make_object(op={"const": "a"}), make_object(op={"const": "b"})]}, {"op": "b"}),
    "large bounds": (make_object(a=make_object(b=STRING | {"maxLength": 65536})), {"a": {"b": "x"}}),
    "huge maximum": (make_object(n={"type": "integer", "minimum": 0, "maximum": 1e308}), {"n": 5}),
    "pattern": (make_object(a=make_object(b=STRING | {"pattern": r"\d+(?=x)"})), {"a": {"b": "1x"}}),
    "array without items": (make_object(a={"type": "array", "maxItems": 10000}), {"a": [1, "b"]}),
    "draft 7 tuple": (make_object(a={"type": "array", "items": [STRING, {"type": "number"}]}), {"a": ["b", 1]}),
    "draft 4 keywords": (make_object(a={"type": "number", "exclusiveMinimum": True, "required": True}), {"a": 1}),
    "unknown type": (make_object(a={"type": "any"}, b=True), {"a": 1, "b": None}),
    "pointer to a property": (make_object(a=STRING, b={"$ref": "#/properties/a"}), {"a": "", "b": ""}),
    "undeclared required": (make_object(a={"anyOf": [{"required": ["b"]}, {"required": ["c"]}]}), {"a": {"b": 1}}),
    "dangling $ref": (make_object(a={"$ref": "#/$defs/Missing"}, b={"$ref": "other.json"}), {"a": 1, "b": 2}),
}


def assert_required_is_declared(schema):
    assert set(schema.get("required", ())) <= set(schema.get("properties", ()))
    return schema


def assert_portable(schema):
    Draft202012Validator.check_schema(schema)
    assert schema["type"] == "object"
    assert not schema.keys() & {"anyOf", "allOf", "oneOf", "enum", "not", "$ref"}
    assert not UNPORTABLE_KEYWORD.search(json.dumps(schema))
    json.loads(json.dumps(schema), object_hook=assert_required_is_declared)


@pytest.mark.parametrize(("schema", "arguments"), CASES.values(), ids=CASES)
def test_adapted_schema_is_portable_and_accepts_arguments(schema, arguments):
    adapted = adapt_schema(schema).schema
    assert_portable(adapted)
    assert arguments.keys() <= adapted["properties"].keys()
    Draft202012Validator(adapted).validate(arguments)


def test_builtin_schemas_are_portable(harness):
    for tool in harness.load_tools().values():
        assert_portable(tool.spec.parameters)
    assert "4096" in harness.get_error("search_files", pattern="x" * 4097)


def test_removed_constraints_are_described():
    schema = {"oneOf": [make_object(id=STRING | {"maxLength": 9}), make_object(email=STRING)]}
    adapted = adapt_schema(schema).schema
    assert adapted["required"] == []
    assert '[["id"],["email"]]' in adapted["description"]
    assert adapted["properties"]["id"] == STRING | {"description": 'Constraints: {"maxLength":9}'}


def test_invalid_argument_names_are_renamed():
    adapted = adapt_schema(make_object(**{"$filter": STRING, "top": STRING}))
    assert (adapted.schema["required"], adapted.original_names) == (["_filter", "top"], {"_filter": "$filter"})


@pytest.mark.parametrize("schema", [{"$ref": "#"}, make_object(**{"a[": STRING, "a]": STRING})])
def test_unadaptable_schema_is_rejected(schema):
    with pytest.raises(UnsupportedSchemaError):
        adapt_schema(schema)


def test_required_names_of_alternatives_are_kept():
    schema = {"properties": {"a": STRING, "b": STRING}, "anyOf": [{"required": ["a"]}, {"required": ["a", "b"]}]}
    adapted = adapt_schema(schema).schema
    assert (adapted["required"], '[["a"],["a","b"]]' in adapted["description"]) == (["a"], True)


def test_shared_definitions_are_not_expanded():
    """A chain of references also does not count toward the nesting limit."""
    levels = {f"L{n}": make_object(**{key: {"$ref": f"#/$defs/L{n + 1}"} for key in "abcd"}) for n in range(100)}
    schema = make_object(root={"$ref": "#/$defs/L0"}) | {"$defs": levels}
    assert len(json.dumps(adapt_schema(schema).schema)) < 2 * len(json.dumps(schema))


names = st.sampled_from("ab")
values = st.recursive(
    st.integers(0, 2) | st.text("x", max_size=2),
    lambda child: st.lists(child) | st.dictionaries(names, child),
    max_leaves=4,
)
schemas = st.recursive(
    st.sampled_from([{}, True, STRING, {"maxLength": 1}, {"type": "integer", "minimum": 1}, {"type": "array"}]),
    lambda child: st.fixed_dictionaries(
        {},
        optional={
            "properties": st.dictionaries(names, child),
            "required": st.lists(names, unique=True),
            "items": child,
            "not": child,
            **dict.fromkeys(("allOf", "anyOf", "oneOf"), st.lists(child, min_size=1, max_size=2)),
        },
    ),
    max_leaves=6,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(schemas, values)
def test_adaptation_never_rejects_valid_value(schema, value):
    adapted = adapt_schema(make_object(value=schema)).schema
    assert_portable(adapted)
    if Draft202012Validator(schema).is_valid(value):
        Draft202012Validator(adapted).validate({"value": value})
