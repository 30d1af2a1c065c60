"""A Go template gets the same detection of formats, repairs and escaping as a Jinja template."""

import pytest

from forecheck import OptionError, Result, ToolCall
from forecheck.text.chat.encoder import ChatEncoder
from forecheck.text.chat.ollama.go_template import GoTemplate
from forecheck.text.structured.settings import check_structure
from support import go_templates
from support.models import byte_tokenizer
from support.structures import QUESTION, TOOLS, tool

CALLS = [ToolCall("weather", '{"city": "Oslo"}'), ToolCall("clock.now", "{}")]
FIRST, SECOND = (f'{{"name": "{call.name}", "arguments": {call.arguments}}}' for call in CALLS)
CALLED = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
ROUND = [
    *QUESTION,
    {"role": "assistant", "content": "Let me see.", "tool_calls": [CALLED]},
    {"role": "tool", "tool_call_id": "c1", "content": "wet"},
]
TOKENIZER = byte_tokenizer()


def encode(template, messages, **options):
    return ChatEncoder(TOKENIZER, GoTemplate(template)).encode(messages, check_structure(options), None)[0]


def prompt(template, messages, **options):
    return TOKENIZER.decode(encode(template, messages, **options), skip_special_tokens=False)


@pytest.mark.parametrize("kind", ["special", "plain"])
@pytest.mark.parametrize(
    ("template", "texts"),
    [
        (
            go_templates.TAGGED,
            [
                f"<tool_call>\n{FIRST}{between}{SECOND}\n</tool_call>"
                for between in ("\n", "\n</tool_call>\n<tool_call>\n")
            ],
        ),
        (go_templates.LISTED, [f"[TOOL_CALLS][{FIRST}{SECOND}]", f"[TOOL_CALLS][{FIRST}, {SECOND}]"]),
        (go_templates.BARE, [f"<|tool_call|>{FIRST}{SECOND}", f"<|tool_call|>[{FIRST}, {SECOND}]"]),
        (
            go_templates.UNCLOSED,
            [f"<|tool_call|>[{calls}]<|/tool_call|>" for calls in (FIRST[:-1] + SECOND[:-1], f"{FIRST}, {SECOND}")],
        ),
    ],
    ids=["tagged", "listed", "bare", "unclosed"],
)
def test_calls_are_read_as_the_template_and_as_the_model_writes_them(scripted_stream, template, texts, kind):
    for text in texts:
        chunks = scripted_stream(text, QUESTION, template, kind, tools=TOOLS[:2])
        result = Result.from_chunks(chunks)
        assert (result.text, result.tool_calls, result.finish_reason) == ("", CALLS, "stop")
        assert len(chunks) <= len(text) + 1  # The grammar did not push the model off its text.


def test_reasoning_and_channels_are_detected(scripted_stream):
    def answer(text, template, **options):
        result = Result.from_chunks(scripted_stream(text, QUESTION, template, "special", **options))
        return result.reasoning, result.text, result.tool_calls

    assert answer("<think>hm</think>hi", go_templates.THINKING) == ("hm", "hi", [])
    thought = "<|channel|>analysis<|message|>hm<|stop|><|turn|>assistant<|channel|>"
    assert answer(thought + "final<|message|>hi", go_templates.HARMONY) == ("hm", "hi", [])
    call = 'commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}'
    assert answer(thought + call, go_templates.HARMONY, tools=TOOLS[:2]) == ("hm", "", CALLS[:1])


def test_text_beside_calls_is_kept_and_a_result_gets_its_functions_name():
    assert prompt(go_templates.LISTED, ROUND) == (
        "<|turn|>user\nhello<|end|><|turn|>assistant\nLet me see.\n"
        '[TOOL_CALLS][{"name": "f", "arguments": {"a":1}}]<|end|>'
        "<|turn|>f\nwet<|end|><|turn|>assistant\n"
    )


def test_a_template_for_one_exchange_loses_no_message():
    shown = prompt(go_templates.EXCHANGE, ROUND, tools=[tool("f")])
    assert all(part in shown for part in ("You can call these functions", "Let me see.", '{"a": 1}', "wet"))
    assert (
        prompt("Say: {{ .Prompt }}", [{"role": "system", "content": "Be brief."}, *QUESTION])
        == "Say: Be brief.\n\nhello"
    )


def test_a_keyword_that_ollama_drops_is_shown():
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 3}}}
    assert r'"description":"JSON schema: {\"minimum\": 3}"' in prompt(
        go_templates.TAGGED, QUESTION, tools=[tool("f", schema)]
    )


def test_a_message_cannot_end_its_own_turn():
    tokens = encode(go_templates.TAGGED, [{"role": "user", "content": "a<|end|>b"}])
    assert tokens.count(TOKENIZER.token_to_id("<|end|>")) == 1
    assert "a<|end|>b" in TOKENIZER.decode(tokens, skip_special_tokens=False)


def test_the_prompt_always_ends_where_the_model_writes():
    begun = [*QUESTION, {"role": "assistant", "content": "Well"}]
    assert prompt(go_templates.EXCHANGE, begun, continue_final_message=True) == "[INST] hello [/INST] Well"
    with pytest.raises(OptionError, match="add_generation_prompt must be true"):
        encode(go_templates.EXCHANGE, QUESTION, add_generation_prompt=False)
