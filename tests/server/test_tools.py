"""Structured output, tool calls and reasoning on the chat route."""

import json
from types import SimpleNamespace
from typing import Literal

import pydantic
import pytest

from forecheck import Engine, ToolCallPart
from forecheck.server.output.segments import segments_of
from support.apis import HELLO
from support.models import edited_copy
from support.scripts import ids_of
from support.servers import serving_engine
from support.structures import terse

PARAMETERS = {"type": "object", "properties": {"city": {"enum": ["Oslo", "서울"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": PARAMETERS | {"additionalProperties": False}}}]
CALLS = "\n".join(
    f'<tool_call>\n{{"name": "f", "arguments": {{"city": "{city}"}}}}\n</tool_call>' for city in ("Oslo", "서울")
)


class SamplerOutput(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    is_sure: bool


def test_a_random_model_follows_a_schema(server):
    def verdict(speculation):
        fields = {"response_format": SamplerOutput, "seed": 1, "extra_body": {"speculation": speculation}}
        fields["logit_bias"] = terse()
        return server.client.chat.completions.parse(model="any", messages=HELLO, **fields).choices[0].message

    assert isinstance(verdict("auto").parsed, SamplerOutput)
    assert verdict("auto").content == verdict("off").content


def test_json_object_overrules_the_model(server_saying):
    fields = {"model": "any", "messages": HELLO, "response_format": {"type": "json_object"}}
    reply = server_saying('{"a": 1} and more').client.chat.completions.create(**fields)
    assert json.loads(reply.choices[0].message.content) == {"a": 1}


def test_json_object_with_an_empty_schema_is_still_an_object(server):
    fields = {"model": "any", "messages": HELLO, "response_format": {"type": "json_object", "schema": {}}}
    reply = server.client.chat.completions.create(max_tokens=1, logit_bias={ids_of("[")[0]: 99}, **fields)
    assert reply.choices[0].message.content == "{"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "f"}}])
def test_a_random_model_calls_a_required_tool(roomy, choice):
    fields = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False, "seed": 1, "logit_bias": terse()}
    with serving_engine(Engine(roomy, None)) as server:
        (answer,) = server.client.chat.completions.create(model="any", messages=HELLO, **fields).choices
    (call,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content, call.function.name) == ("tool_calls", None, "f")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "서울")


@pytest.mark.parametrize("speculation", ["off", 1, 2, 7, 30])
def test_two_calls_stream_as_they_parse_whole(server_saying, speculation):
    text = f"<think>\nWhich?\n</think>\n\nBoth.\n{CALLS}"
    server = server_saying(text)
    fields = {"messages": HELLO, "tools": TOOLS, "prediction": {"type": "content", "content": text}}
    (whole,) = server.client.chat.completions.create(model="any", **fields).choices
    assert (whole.message.reasoning_content, whole.message.content.strip()) == ("Which?", "Both.")
    assert [json.loads(call.function.arguments) for call in whole.message.tool_calls] == [
        {"city": "Oslo"},
        {"city": "서울"},
    ]
    assert len({call.id for call in whole.message.tool_calls}) == 2

    extra = {"speculation": speculation}
    with server.client.chat.completions.stream(model="any", extra_body=extra, **fields) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        (joined,) = stream.get_final_completion().choices
    assert joined.finish_reason == whole.finish_reason == "tool_calls"
    assert (joined.message.reasoning_content, joined.message.content) == ("Which?", whole.message.content)
    assert [(call.function.name, call.function.arguments) for call in joined.message.tool_calls] == [
        (call.function.name, call.function.arguments) for call in whole.message.tool_calls
    ]
    parts = [part for delta in deltas for part in delta.tool_calls or ()]
    assert [(part.index, part.function.name) for part in parts if part.id or part.function.name] == [(0, "f"), (1, "f")]


def test_a_call_and_its_result_go_back_in(server_saying):
    server = server_saying(CALLS)
    create = server.client.chat.completions.create
    message = create(model="any", messages=HELLO, tools=TOOLS).choices[0].message
    results = [{"role": "tool", "tool_call_id": call.id, "content": "<|end|>"} for call in message.tool_calls]
    reply = create(model="any", messages=[*HELLO, message, *results], tools=TOOLS, max_tokens=1)
    conversation = [*HELLO, message.model_dump(exclude_none=True), *results]
    assert (
        reply.usage.prompt_tokens == server.engine.generate(conversation, tools=TOOLS, max_tokens=1).stats.prompt_tokens
    )


def test_a_call_that_is_cut_short_says_so(server_saying):
    reply = server_saying(CALLS).client.chat.completions.create(model="any", messages=HELLO, tools=TOOLS, max_tokens=48)
    assert (reply.choices[0].finish_reason, len(reply.choices[0].message.tool_calls)) == ("length", 1)


def test_variables_reach_the_template(tiny, tmp_path):
    template = "{{ messages[0].content }}{% if enable_thinking is false %}12{% endif %}{{ reasoning_effort }}"
    folder = edited_copy(tiny, tmp_path, "tokenizer_config.json", chat_template=template)
    with serving_engine(Engine(folder, None)) as server:
        for fields, prompt in [
            ({}, "hello"),
            ({"chat_template_kwargs": {"enable_thinking": False}}, "hello12"),
            ({"template_options": {"enable_thinking": False}}, "hello12"),
            ({"reasoning_effort": "none"}, "hello12none"),
            ({"reasoning_effort": "low"}, "hellolow"),
        ]:
            reply = server.client.chat.completions.create(model="any", messages=HELLO, max_tokens=1, extra_body=fields)
            assert reply.usage.prompt_tokens == len(ids_of(prompt))


def test_tokens_that_are_ready_together_become_one_event_of_each_kind():
    def chunk(text="", reasoning="", *calls):
        return SimpleNamespace(text=text, reasoning=reasoning, tool_calls=[ToolCallPart(*call) for call in calls])

    chunks = [chunk(), chunk("", "a"), chunk("c", "b"), chunk(), chunk("d", "", (0, "f", "{"))]
    chunks += [chunk("", "", (0, None, "}"), (1, "g", "")), chunk()]
    assert [(segment.kind, segment.text, segment.name, len(segment.chunks)) for segment in segments_of(chunks)] == [
        ("reasoning", "ab", None, 2),
        ("text", "cd", None, 3),
        ("call", "{}", "f", 0),
        ("call", "", "g", 2),
    ]
