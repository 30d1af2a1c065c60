"""Classes as schemas, functions as tools, `chat`, `Result.message`, and a batch that returns its errors."""

import dataclasses
import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from forecheck import ContextLengthError, OptionError, PromptError, Result
from forecheck.text.structured.unlisted_keys import forbid_unlisted_throughout
from support.scripts import outcome
from support.servers import serving_engine
from support.structures import QUESTION, tool


class Pet(pydantic.BaseModel):
    legs: int


class Person(pydantic.BaseModel):
    pet: Pet | None
    scores: dict[str, int]


@dataclasses.dataclass
class Animal:
    legs: int


def weather(city: str, unit: Literal["C", "F"] = "C"):
    """The weather in a city.

    Args:
        city: Its name.
    """


@pytest.mark.parametrize(
    ("kind", "text", "is_allowed"),
    [
        (Person, '{"pet": {"legs": 4}, "scores": {"any": 1}}', True),
        (Person, '{"pet": null, "scores": {}, "more": 1}', False),
        (Person, '{"pet": {"legs": 4, "more": 1}, "scores": {}}', False),
        (Animal, '{"legs": 4, "more": 1}', False),
    ],
)
def test_a_class_gets_no_keys_beyond_its_fields(scripted_stream, kind, text, is_allowed):
    def answer(schema, **options):
        return Result.from_chunks(scripted_stream(text, QUESTION, json_schema=schema, max_tokens=60, **options)).text

    schema = pydantic.TypeAdapter(kind).json_schema()
    assert answer(schema) == answer(kind, unlisted_keys=True) == text
    assert answer(kind) == answer(schema, unlisted_keys=False)
    assert (answer(kind) == text, "more" in answer(kind)) == (is_allowed, False)


A, B = ({"properties": {name: {}}, "required": [name]} for name in "ab")


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"allOf": [A, B]}, {"a": 1, "b": 2}),
        ({"$defs": {"A": A}, "$ref": "#/$defs/A"} | B, {"a": 1, "b": 2}),
        ({"definitions": {"A": A}, "allOf": [{"$ref": "#/definitions/A"}, B]}, {"a": 1, "b": 2}),
        ({"$defs": {"A": A | {"$anchor": "A"}}, "allOf": [{"$ref": "#A"}, B]}, {"a": 1, "b": 2}),
        ({"allOf": [{"properties": {"x": A}}, {"properties": {"x": B}}]}, {"x": {"a": 1, "b": 2}}),
        ({"anyOf": [A]} | B, {"a": 1, "b": 2}),
        ({"oneOf": [A], "discriminator": {"propertyName": "b"}}, {"a": 1, "b": "A"}),
        (A | {"additionalProperties": True}, {"a": 1, "b": 2}),
        (A | {"required": ["b"]}, {"b": 2}),
        ({"type": "object"}, {"b": 2}),
    ],
)
def test_keys_that_another_part_of_the_schema_asks_for_stay(schema, value):
    jsonschema.validate(value, forbid_unlisted_throughout(schema))


def test_ollamas_format_gets_only_the_listed_keys(engine):
    schema = {"definitions": {"none": {"type": "object", "properties": {}}}, "$ref": "#/definitions/none"}
    with serving_engine(engine) as server:
        for seed in range(4):
            reply = server.ollama.chat("any", QUESTION, format=schema, options={"seed": seed, "num_predict": 200})
            assert json.loads(reply.message.content) == {}


def test_a_function_is_the_tool_that_its_signature_and_docstring_describe(padded_engine):
    properties = {"city": {"type": "string", "description": "Its name."}}
    properties["unit"] = {"default": "C", "enum": ["C", "F"], "type": "string"}
    parameters = {"properties": properties, "required": ["city"], "type": "object"}
    described = {"name": "weather", "description": "The weather in a city.", "parameters": parameters}
    prompts = [
        padded_engine.decode(padded_engine.encode(QUESTION, tools=[each, tool("other")]))
        for each in (weather, {"type": "function", "function": described})
    ]
    assert prompts[0] == prompts[1]
    assert "Its name." in prompts[0]


def by_position(*cities: str): ...
def of_a_socket(where: pytest.Item): ...
def of_nothing_known(where: "Unknown"): ...  # noqa: F821


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [lambda city: 1]}, r"tools\[0\] must be a named function"),
        ({"tools": [by_position]}, "'cities' of the tool by_position"),
        ({"tools": [of_a_socket]}, "of_a_socket has a type that JSON cannot describe.*Item"),
        ({"tools": [of_nothing_known]}, "of_nothing_known has a type.*Unknown"),
        ({"json_schema": pytest.Item}, "The class Item has a type"),
        ({"system": 3}, "system must be a string"),
    ],
)
def test_what_cannot_be_described_is_refused(engine, options, message):
    with pytest.raises(OptionError, match=message) as raised:
        engine.chat("hello", **options)
    assert raised.value.param in options


def test_the_message_gives_the_next_turn_what_the_model_wrote(scripted_stream, padded_engine):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    result = Result.from_chunks(scripted_stream(f"<think>\nhm\n</think>\n\nWait.\n{call}", QUESTION, tools=[weather]))
    calls = [{"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
    assert result.message == {"role": "assistant", "content": "Wait.", "reasoning_content": "hm", "tool_calls": calls}
    messages = [*QUESTION, result.message, {"role": "tool", "content": "Rain"}]
    assert call in padded_engine.decode(padded_engine.encode(messages, tools=[weather]))


def test_chat_goes_through_the_template(engine):
    options, system = {"temperature": 0, "max_tokens": 8}, {"role": "system", "content": "Be brief."}
    expected = engine.generate([system, *QUESTION], **options)
    for given in ("hello", QUESTION):
        result = engine.chat(given, system="Be brief.", **options)
        assert (outcome(result), result.stats.prompt_tokens) == (outcome(expected), expected.stats.prompt_tokens)
    assert expected.message == {"role": "assistant", "content": expected.text}
    with pytest.raises(OptionError, match="has a system message already"):
        engine.chat([system, *QUESTION], system="Be long.")
    with pytest.raises(PromptError, match="a string or a list of messages"):
        engine.chat([1, 2])


def test_a_batch_returns_each_error_in_its_place(engine):
    options = {"temperature": 0, "max_tokens": 8, "prediction": "abc"}
    prompts = ["", "hello", [5] * engine.info.context, "world"]
    empty, first, long, second = engine.generate_batch(iter(prompts), return_exceptions=True, **options)
    assert (type(empty), type(long)) == (PromptError, ContextLengthError)
    assert [outcome(first), outcome(second)] == [outcome(engine.generate(each, **options)) for each in prompts[1::2]]
    with pytest.raises(OptionError):
        engine.generate_batch(["hello"], return_exceptions=True, json_schema={"type": "text"})
