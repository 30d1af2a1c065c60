"""A schema means the same in each dialect, and inside each wrapper."""

import json
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from forecheck import OptionError, Result
from forecheck.text.structured.settings import check_structure
from support import templates
from support.grammars import answer_grammar_of, tool_grammar_of
from support.structures import QUESTION, WEATHER, tool

INTEGER = {"type": "integer"}
DRAFT_4, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 7))
PETS = {"Cat": {"properties": {"lives": INTEGER}}, "Dog": {"properties": {"lives": {"const": 1}}}}
PETS = {
    "type": "object",
    "oneOf": [{"$ref": f"#/components/schemas/{name}"} for name in PETS],
    "discriminator": {"propertyName": "kind", "mapping": {"cat": "#/components/schemas/Cat"}},
    "components": {"schemas": PETS},
}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    friend: "Cat | None" = None


class Dog(pydantic.BaseModel):
    kind: Literal[1] = 1
    marks: dict[Literal["a", "b"], tuple[int, str]] = {}


UNION = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]).json_schema()


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (INTEGER | {"nullable": True}, [None, 1], ["a"]),
        (INTEGER | {"nullable": False}, [1], [None]),
        ({"type": "string", "enum": ["a"], "x-nullable": True}, [None, "a"], ["b"]),
        ({"$ref": "#/definitions/n", "nullable": True, "definitions": {"n": INTEGER}}, [None, 1], ["a"]),
        ({"items": {"allOf": [INTEGER, {"minimum": 2}], "nullable": True}}, [[None, 2]], [[1]]),
        ({"properties": {"nullable": INTEGER, "id": INTEGER}}, [{"nullable": 1}], [{"nullable": None}, {"id": "a"}]),
        ({"const": {"nullable": True, "type": "STRING"}}, [{"nullable": True, "type": "STRING"}], [None]),
        (INTEGER | {"minimum": 1, "exclusiveMinimum": True, "maximum": 3, "exclusiveMaximum": False}, [2, 3], [1, 4]),
        ({"type": "ARRAY", "min_items": "1", "items": {"type": "STRING", "nullable": True}}, [[None]], [[], [1]]),
        ({"type": "INTEGER", "format": "enum", "enum": ["101", "201"]}, [101], [102, "101"]),
        ({"type": "dict", "properties": {"a": {"type": "float", "required": True}}}, [{"a": 1.5}], [{}, {"a": "b"}]),
        ({"type": "string", "enum": None, "maxLength": 1.0}, ["a"], ["ab"]),
        (
            DRAFT_4 | {"items": [INTEGER, {"$ref": "#/items/0"}], "additionalItems": False},
            [[1, 2]],
            [[1, "a"], [1] * 3],
        ),
        (DRAFT_7 | {"items": {"$ref": "#/definitions/n", "maximum": 1}, "definitions": {"n": INTEGER}}, [[2]], [["a"]]),
        ({"items": {"$ref": "#/$defs/n", "maximum": 1}, "$defs": {"n": INTEGER}}, [[1]], [[2], ["a"]]),
        ({"items": {"$ref": "#n"}, "$defs": {"a": INTEGER | {"$anchor": "n"}}}, [[1]], [["a"]]),
        ({"$id": "urn:a", "items": {"$ref": "urn:b"}, "$defs": {"a": INTEGER | {"$id": "urn:b"}}}, [[1]], [["a"]]),
        ({"type": "array", "$dynamicAnchor": "n", "items": {"$dynamicRef": "#n"}}, [[[]]], [[[1]]]),
        (PETS, [{"lives": 9, "kind": "cat"}, {"kind": "Dog"}], [{}, {"kind": "Cat"}, {"lives": 9, "kind": "Dog"}]),
        (UNION, [{"kind": "cat", "friend": {}}, {"kind": 1, "marks": {"b": [1, "a"]}}], [{}, {"kind": "1"}]),
        (UNION, [], [{"kind": 1, "marks": {"c": [1, "a"]}}, {"kind": 1, "marks": {"a": [1]}}]),
        # As zod writes an optional value, and a record.
        ({"anyOf": [{"not": {}}, INTEGER]}, [1], [None]),
        ({"propertyNames": {"type": "string"}, "additionalProperties": INTEGER}, [{"a": 1}], [{"a": "b"}]),
    ],
)
def test_a_dialect(schema, valid, invalid):
    judge = jsonschema.Draft202012Validator(plain := check_structure({"json_schema": schema}).json_schema)
    judge.check_schema(plain)
    for admits in (answer_grammar_of(schema).admits, tool_grammar_of(schema).admits):
        assert [value for value in valid + invalid if admits(json.dumps(value))] == valid
    assert list(filter(judge.is_valid, valid + invalid)) == valid


def test_geminis_order_of_properties():
    schema = {"properties": {"a": {}, "b": {}}, "required": ["a", "b"], "propertyOrdering": ["b", "a"]}
    assert list(map(answer_grammar_of(schema).admits, ['{"b": 1, "a": 1}', '{"a": 1, "b": 1}'])) == [True, False]


def test_a_nullable_string_arrives_as_null_where_strings_have_no_quotes(scripted_stream):
    tools = [tool("f", {"type": "OBJECT", "properties": {"a": {"type": "STRING", "nullable": True}}})]
    text = "<tool_call>\n<function=f>\n<parameter=a>\nnull\n</parameter>\n</function>\n</tool_call>"
    result = Result.from_chunks(scripted_stream(text, QUESTION, templates.XML, "special", tools=tools))
    assert json.loads(result.tool_calls[0].arguments) == {"a": None}


@pytest.mark.parametrize(
    "wrapper",
    [
        {"name": "f", "parameters": WEATHER},
        {"name": "f", "strict": True, "schema": WEATHER},
        {"name": "f", "description": "The weather.", "input_schema": WEATHER},
        {"type": "json_schema", "json_schema": {"name": "f", "schema": WEATHER}},
        {"response_format": {"type": "json_schema", "schema": WEATHER}},
        {"type": "function", "name": "f", "parameters": WEATHER},
        tool("f", WEATHER),
    ],
)
def test_a_wrapper_gives_the_schema_inside(wrapper):
    assert check_structure({"json_schema": wrapper}).json_schema == WEATHER


def test_what_only_looks_like_a_wrapper():
    schema = {"type": "object", "properties": {"schema": WEATHER}, "parameters": {"type": "string"}}
    assert check_structure({"json_schema": schema}).json_schema == schema
    with pytest.raises(OptionError, match="would allow any JSON, since 'city'"):
        check_structure({"json_schema": {"city": {"type": "string"}}, "strict_schema": False})
