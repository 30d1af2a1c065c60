"""The responses route, through OpenAI's client, which checks every event against its types."""

import itertools
import json
from typing import Literal

import openai
import pydantic
import pytest

LONG = {"ignore_eos": True}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
TOOLS = [{"type": "function", "name": "f", "parameters": PARAMETERS, "strict": False}]
CALLS = "\n".join(f'<tool_call>\n{{"name": "f", "arguments": {{"x": {x}}}}}\n</tool_call>' for x in (1, 2))


def created(server, **fields):
    return server.client.responses.create(model="any", **fields)


def streamed(server, **fields):
    """The last event's response, once the events before it are seen to add up to it."""
    with server.client.responses.stream(model="any", **fields) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}"
    for position, item in enumerate(response.output):
        own = [event for event in events if getattr(event, "output_index", None) == position]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == text
        assert (own[0].item.id, own[0].item.status) == (item.id, "in_progress")
        assert (own[-1].item.id, own[-1].item.status) == (item.id, item.status)
    return response


both_ways = pytest.mark.parametrize("get", [created, streamed])


@both_ways
def test_it_gives_the_librarys_answer(server, engine, get):
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello"}]
    expected = engine.generate(messages, seed=2, temperature=0.8, max_tokens=30, logprobs=2, **LONG)
    fields = {"temperature": 0.8, "max_output_tokens": 30, "top_logprobs": 2, "metadata": {"a": "b"}, "store": True}
    response = get(server, input="hello", instructions="be brief", extra_body=LONG | {"seed": 2}, **fields)
    assert response.output_text == expected.text
    assert [entry.logprob for entry in response.output[0].content[0].logprobs] == [e.logprob for e in expected.logprobs]
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.stats.prompt_tokens, 30)
    assert (response.metadata, response.store, response.timings["predicted_n"]) == ({"a": "b"}, False, 30)


def test_the_order_of_events(server_saying):
    events = server_saying(f"<think>\nHm.\n</think>\n\nSo.\n{CALLS}").events("/v1/responses", input="hi", tools=TOOLS)

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def prose(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    kinds = [kind for kind, _ in itertools.groupby(event["type"].removeprefix("response.") for event in events)]
    assert kinds == [
        "created",
        "in_progress",
        *prose("reasoning_text"),
        *prose("output_text"),
        *call,
        *call,
        "completed",
    ]


@both_ways
def test_reasoning_and_calls_come_out_and_go_back_in(server_saying, get):
    server = server_saying(f"<think>\nHm.\n</think>\n\nSo.\n{CALLS}")
    response = get(server, input="hi", tools=TOOLS, reasoning={"effort": "low", "summary": "auto"})
    thought, message, *calls = response.output
    assert (thought.content[0].text, message.content[0].text.strip(), response.status) == ("Hm.", "So.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("f", {"x": 1}), ("f", {"x": 2})]
    assert 3 <= response.usage.output_tokens_details.reasoning_tokens <= len("<think>\nHm.\n</think>\n\n")

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "7"} for call in calls]
    question = {"role": "user", "content": [{"type": "input_text", "text": "hi"}]}
    second = get(server, input=[question, *response.output, *results], tools=TOOLS, max_output_tokens=1)
    chat_calls = [
        {"id": c.call_id, "type": "function", "function": {"name": "f", "arguments": c.arguments}} for c in calls
    ]
    turn = {"role": "assistant", "content": response.output_text, "reasoning_content": "Hm.", "tool_calls": chat_calls}
    chat = server.client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "hi"}, turn, *[{"role": "tool", "content": "7"}] * 2],
        tools=[{"type": "function", "function": {"name": "f", "parameters": PARAMETERS, "strict": False}}],
        max_tokens=1,
    )
    # All of the chat's prompt is in the cache, so the two routes made the same one.
    assert (
        chat.usage.prompt_tokens_details.cached_tokens == second.usage.input_tokens - 1 == chat.usage.prompt_tokens - 1
    )


def test_a_named_tool_is_called(server_saying):
    fields = {"tools": TOOLS, "tool_choice": {"type": "function", "name": "f"}}
    (call,) = created(server_saying(CALLS), input="hi", parallel_tool_calls=False, **fields).output
    assert (call.name, json.loads(call.arguments)) == ("f", {"x": 1})


def test_a_random_model_follows_a_text_format(server):
    class SamplerOutput(pydantic.BaseModel):
        mood: Literal["good", "bad"]

    response = server.client.responses.parse(model="any", input="hi", text_format=SamplerOutput, extra_body={"seed": 1})
    assert isinstance(response.output_parsed, SamplerOutput)


@both_ways
def test_an_empty_answer_is_an_empty_message(server_saying, get):
    response = get(server_saying(""), input="hi")
    assert ([item.type for item in response.output], response.output_text, response.status) == (
        ["message"],
        "",
        "completed",
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call_output", "output": "7"}]}, "input[0]"),
    ],
)
def test_what_needs_state_or_other_tools_is_refused_by_name(server, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        created(server, **{"input": "hi"} | fields)
    assert caught.value.param == param
