"""Tool calls and thinking, from the model's tokens to the result."""

import json

import jsonschema
import pytest

from forecheck import Result, ToolCall
from support.models import TEMPLATE, byte_tokenizer
from support.scripts import Replay
from support.sentencepiece import sentencepiece_tokenizer
from support.structures import LLAMA_STYLE, QUESTION, QWEN_STYLE, TOOLS, WEATHER, named, terse, tool

CALLS = [ToolCall("weather", '{"city": "Zürich }</tool_call>"}'), ToolCall("clock.now", "{}")]
HERMES = "\n".join(f'<tool_call>\n{{"name": "{c.name}", "arguments": {c.arguments}}}\n</tool_call>' for c in CALLS)
LLAMA = "; ".join(f'{{"name": "{call.name}", "parameters": {call.arguments}}}' for call in CALLS)
THOUGHT = "<think>\nhello {\n</think>\n\n"
TWO_TOOLS = TOOLS[:2]


def parts(chunks):
    result = Result.from_chunks(chunks)
    return result.reasoning, result.text, result.tool_calls, result.finish_reason


@pytest.mark.parametrize("make", [byte_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("kind", ["special", "added", "plain"])
@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (QWEN_STYLE, f"{THOUGHT}Let me see.\n{HERMES}", ("hello {", "Let me see.", CALLS)),
        (LLAMA_STYLE, f"<|python_tag|>{LLAMA}", ("", "", CALLS)),
    ],
    ids=["hermes", "llama"],
)
def test_tags_of_every_kind(scripted_stream, make, kind, template, text, expected):
    chunks = scripted_stream(text, QUESTION, template, kind, make, tools=TWO_TOOLS)
    assert parts(chunks) == (*expected, "stop")
    streamed = [part for chunk in chunks for part in chunk.tool_calls]
    assert [(part.index, part.name) for part in streamed if part.name] == [(0, "weather"), (1, "clock.now")]
    assert len(streamed) > 10


def test_two_calls_with_a_pass_ending_at_each_token(scripted_stream, padded_engine):
    plain = scripted_stream(HERMES, QUESTION, tools=TWO_TOOLS, speculation="off")
    whole = padded_engine.encode(QUESTION, tools=TWO_TOOLS) + [chunk.token_id for chunk in plain]
    for length in (1, 2, 3, 7, 64):
        chunks = scripted_stream(HERMES, QUESTION, tools=TWO_TOOLS, speculation=length, drafter=Replay(whole))
        assert [chunk.tool_calls for chunk in chunks] == [chunk.tool_calls for chunk in plain]
    assert parts(plain) == ("", "", CALLS, "stop")


@pytest.mark.parametrize(("template", "text"), [(QWEN_STYLE, HERMES), (LLAMA_STYLE, LLAMA), (TEMPLATE, HERMES)])
def test_the_choices(scripted_stream, template, text):
    def answer(text, **options):
        return parts(scripted_stream(text, QUESTION, template, "plain", tools=TWO_TOOLS, **options))[1:3]

    assert answer(text) == answer(text, tool_choice="required") == ("", CALLS)
    assert answer(text, parallel_tool_calls=False) == answer(text, tool_choice=named("weather")) == ("", CALLS[:1])
    assert answer(text, tool_choice="none") == (text, [])
    assert answer('{"name": "Ann"} \n') == ('{"name": "Ann"} \n', [])
    at_once = {"enable_thinking": False}
    assert answer("No.", tool_choice=named("clock.now"), template_options=at_once) == ("", CALLS[1:])
    assert answer(text, json_schema=WEATHER) == ("", CALLS)
    assert answer(CALLS[0].arguments, json_schema=WEATHER) == (CALLS[0].arguments, [])


@pytest.mark.parametrize(("template", "text"), [(QWEN_STYLE, HERMES), (LLAMA_STYLE, LLAMA)])
def test_once_a_call_has_begun_it_is_held_to_the_schema(scripted_stream, template, text):
    chunks = scripted_stream(
        text.replace("city", "town"), QUESTION, template, tools=TWO_TOOLS, parallel_tool_calls=False
    )
    (call,) = Result.from_chunks(chunks).tool_calls
    jsonschema.validate(json.loads(call.arguments), WEATHER)


@pytest.mark.parametrize("prompt", [QUESTION, "hello"])
def test_a_required_call_on_a_model_that_knows_no_tools(engine, prompt):
    tools = [tool("a", {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}), tool("b")]
    for seed in range(3):
        options = {"tool_choice": "required", "parallel_tool_calls": False, "logit_bias": terse()}
        result = engine.generate(prompt, tools=tools, seed=seed, **options)
        assert (result.text, result.finish_reason) == ("", "stop")
        assert result.tool_calls in ([ToolCall("a", '{"n": 1}')], [ToolCall("a", '{"n": 2}')], [ToolCall("b", "{}")])


def test_a_tool_that_is_not_strict_may_use_keywords_that_cannot_be_enforced(scripted_stream):
    city = {"type": "string", "format": "town", "pattern": "^(?!x)", "not": {"const": ""}}
    tools = [tool("weather", {"properties": {"city": city}}), TOOLS[1]]
    assert parts(scripted_stream(HERMES, QUESTION, tools=tools))[2] == CALLS


@pytest.mark.parametrize("kind", ["special", "added", "plain"])
def test_a_schema_applies_only_after_the_thinking(scripted_stream, kind):
    def answer(text, **template_options):
        options = {"json_schema": {"enum": [[1], 2]}, "template_options": template_options}
        return parts(scripted_stream(text, QUESTION, QWEN_STYLE + "{{ '<think>\n' if opens }}", kind, **options))[:2]

    assert answer(THOUGHT + "[1]") == answer(THOUGHT[8:] + "[1]", opens=True) == ("hello {", "[1]")
    assert answer("[1]") == ("", "[1]")
    assert answer(THOUGHT + "[1]", enable_thinking=False) in (("", "[1]"), ("", "2"))


@pytest.mark.parametrize("kind", ["special", "plain"])
def test_thinking_without_a_grammar(scripted_stream, kind):
    assert parts(scripted_stream(THOUGHT + "world", QUESTION, QWEN_STYLE, kind)) == ("hello {", "world", [], "stop")
    assert parts(scripted_stream(THOUGHT, "hello", QWEN_STYLE, "plain"))[:2] == ("", THOUGHT)


def test_a_special_tag_that_nothing_parses_has_no_text(scripted_stream):
    assert parts(scripted_stream("<|python_tag|>hello", QUESTION, LLAMA_STYLE, "special"))[1] == "hello"


def test_stop_strings_see_the_content_alone(scripted_stream):
    text = f"{THOUGHT}a, b\n{HERMES}"
    assert parts(scripted_stream(text, QUESTION, tools=TWO_TOOLS, stop=["{", "\n", "b!"])) == (
        "hello {",
        "a, b",
        CALLS,
        "stop",
    )
    assert parts(scripted_stream(text, QUESTION, tools=TWO_TOOLS, stop=",")) == ("hello {", "a", [], "stop")


def test_the_limit_may_cut_a_call_short(scripted_stream):
    _, _, (call,), reason = parts(scripted_stream(HERMES, QUESTION, tools=TWO_TOOLS, max_tokens=42))
    assert reason == "length" and call.arguments != CALLS[0].arguments and CALLS[0].arguments.startswith(call.arguments)
