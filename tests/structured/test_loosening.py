"""What cannot be enforced in a schema that is not strict is ignored, and the rest still holds."""

import json
import sys
from pathlib import Path

import pydantic
import pytest

from forecheck import OptionError, Result
from support import templates
from support.structures import QUESTION, QWEN_STYLE, tool

INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
UNENFORCEABLE = [
    (INT64, -5),
    ({"type": "number", "minimum": -sys.float_info.max, "maximum": sys.float_info.max}, 1.5),
    ({"type": "string", "maxLength": 2**53 - 1}, "a"),
    *(({"type": "string", "pattern": each}, "a") for each in (r"\ba", r"[^\0]", "(", "^a{1000000000}$", 7)),
    ({"type": "any"}, [1]),
    ({"type": ["string", "date"]}, "a"),
    ({"$ref": "#/$defs/nothing"}, 1),
    ({"$ref": "https://example.com/a.json"}, 1),
    ({"$ref": "#/properties/odd"}, 1),
    ({"type": "array", "items": "string", "minItems": "1"}, [1]),
    ({"type": "array", "items": [{"type": "colour"}]}, [1]),
    ({"type": "object", "properties": [], "required": True}, {}),
    ({"anyOf": [{"not": {}}, {"type": "integer", "exclusiveMinimum": True}]}, 1),
    ("string", 1),
    (None, 1),
    ({"$id": "http://[", "$ref": "#nowhere", "properties": 1}, 1),
]
VIOLATED = [
    ({"type": "string", "pattern": r"(a)\1"}, "a", "pattern"),
    ({"type": "integer", "minimum": 2, "maximum": 1}, 3, "maximum"),
    ({"type": "string", "enum": []}, "a", "enum"),
    ({"allOf": [{"type": "string"}, {"type": "integer"}]}, 1, "type"),
]


def object_with(odd):
    return {"type": "object", "properties": {"odd": odd, "kept": {"const": 1}}, "required": ["odd", "kept"]}


@pytest.mark.parametrize(("odd", "value"), UNENFORCEABLE + [each[:2] for each in VIOLATED], ids=str)
def test_a_tool_never_fails_a_request(scripted_stream, odd, value):
    tools = [
        tool("f", object_with(odd)),
        tool("g", {"type": "any", "properties": {"a": {"type": "array", "items": odd}}}),
    ]
    text = f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': {'odd': value, 'kept': 2}})}\n</tool_call>"
    result = Result.from_chunks(scripted_stream(text, QUESTION, QWEN_STYLE, tools=tools, parallel_tool_calls=False))
    assert json.loads(result.tool_calls[0].arguments) == {"odd": value, "kept": 1}
    for template in (templates.XML, templates.GEMMA, templates.PYTHONIC):
        assert Result.from_chunks(scripted_stream("hi", QUESTION, template, tools=tools)).text == "hi"


@pytest.mark.parametrize(("odd", "value", "keyword"), VIOLATED, ids=str)
def test_an_answer_that_breaks_what_was_passed_over_fails(scripted_stream, odd, value, keyword):
    schema = object_with(odd) | {"additionalProperties": False}
    with pytest.raises(OptionError, match=rf"breaks '{keyword}' of json_schema at \$.odd"):
        scripted_stream(json.dumps({"odd": value, "kept": 1}), QUESTION, json_schema=schema, strict_schema=False)


@pytest.mark.parametrize(("odd", "value"), UNENFORCEABLE, ids=str)
def test_a_schema_that_is_not_strict_fails_no_other_answer(scripted_stream, odd, value):
    schema = object_with(odd) | {"additionalProperties": False}
    chunks = scripted_stream(json.dumps({"odd": value, "kept": 2}), QUESTION, json_schema=schema, strict_schema=False)
    assert json.loads(Result.from_chunks(chunks).text) == {"odd": value, "kept": 1}


@pytest.mark.parametrize("parameters", [object_with({"type": "string", "minLength": 5000}), [], True], ids=str)
@pytest.mark.parametrize("template", [QWEN_STYLE, templates.XML, templates.GEMMA], ids=["hermes", "xml", "gemma"])
def test_a_tool_that_is_long_or_empty_fails_no_request(scripted_stream, parameters, template):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert Result.from_chunks(scripted_stream("hi", QUESTION, template, tools=tools)).text == "hi"


def test_a_tools_samples_count_towards_no_limit(scripted_stream):
    tools = [tool("f", {"properties": {"a": {"const": 1, "default": "a" * 30_000, "examples": list(range(2000))}}})]
    text = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    chunks = scripted_stream(text, "hello", tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert Result.from_chunks(chunks).tool_calls[0].arguments == '{"a": 1}'


def test_only_the_keyword_at_fault_is_dropped(scripted_stream):
    schema = {"type": "string", "pattern": r"\ba", "maxLength": 2}
    chunks = scripted_stream('"abc"', QUESTION, json_schema=schema, strict_schema=False)
    assert Result.from_chunks(chunks).text == '"ab"'


def test_pydantics_own_types(scripted_stream):
    class Files(pydantic.BaseModel):
        tags: set[int]
        path: Path
        data: bytes

    text, schema = '{"tags": [1], "path": "a", "data": "b"}', Files.model_json_schema()
    assert Result.from_chunks(scripted_stream(text, QUESTION, json_schema=schema, strict_schema=False)).text == text
    with pytest.raises(OptionError, match="uniqueItems"):
        scripted_stream(text, QUESTION, json_schema=schema)


@pytest.mark.parametrize(
    ("bounds", "number", "fits"),
    [
        *((INT64, number, True) for number in (2**63 - 1, -(2**63), 0)),
        *((INT64, number, False) for number in (2**63, -(2**63) - 1)),
        ({"type": "integer", "maximum": 10**18 - 1}, 10**18, False),
    ],
)
def test_a_strict_schema_is_held_to_large_bounds(scripted_stream, bounds, number, fits):
    assert (Result.from_chunks(scripted_stream(str(number), QUESTION, json_schema=bounds)).text == str(number)) == fits
