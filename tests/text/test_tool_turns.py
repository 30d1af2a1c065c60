"""Results reach the prompt in their calls' order, the text beside calls is kept, and a foreign format is refused."""

import itertools
import json
import re

import pytest

from forecheck import OptionError
from forecheck.text.chat.encoder import ChatEncoder
from forecheck.text.chat.jinja_template import JinjaTemplate
from forecheck.text.structured.parser import AnswerParser
from forecheck.text.structured.settings import check_structure
from support import templates
from support.models import TEMPLATE, byte_tokenizer
from support.structures import LLAMA_STYLE, QUESTION, QWEN_STYLE, tool

TOKENIZER = byte_tokenizer()
TOOLS = [tool(name, {"properties": {"x": {"type": "string"}}}, description="Does.") for name in "fgh"]
ALL = templates.ALL | {"llama": LLAMA_STYLE, "hermes": QWEN_STYLE, "plain": TEMPLATE}


def template_with(calls, before="", result="{{ m.content }}"):
    """A template that prints `calls` in place of the text of a message that has some."""
    return (
        f"{before}{{{{ tools | tojson if tools }}}}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}\n"
        f"{{% if m.tool_calls %}}{calls}{{% elif m.role == 'tool' %}}{result}"
        "{% else %}{{ m.content }}{% endif %}<|end|>{% endfor %}{{ '<|turn|>assistant\n' if add_generation_prompt }}"
    )


def kimi_calls(header):
    return (
        f"<|tool_calls_section_begin|>{{% for c in m.tool_calls %}}<|tool_call_begin|>{header}"
        "<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
        "<|tool_calls_section_end|>"
    )


def encoder(template):
    return ChatEncoder(TOKENIZER, JinjaTemplate(template, {"bos_token": "<s>", "eos_token": "<|end|>"}))


def renderer(template, tools=TOOLS):
    chat = encoder(template)
    return lambda messages: TOKENIZER.decode(
        chat.encode([*QUESTION, *messages], check_structure({"tools": tools}), None)[0], False
    )


def calling(*calls, content=""):
    """An assistant message with these calls, each given as "name" or "name:id"."""
    made = [
        {"type": "function", "function": {"name": name, "arguments": {"x": f"#{name}{key}"}}}
        | ({"id": key} if key else {})
        for name, _, key in (call.partition(":") for call in calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made}


def result(text, key=None, **fields):
    return {"role": "tool", "content": f"@{text}", **({"tool_call_id": key} if key else {}), **fields}


def message(role):
    return {"role": role, "content": f"@{role}"}


@pytest.mark.parametrize("template", ALL.values(), ids=ALL)
def test_every_order_of_results_gives_one_prompt(template):
    render, asked = renderer(template), calling("f:1", "g:2", "f:3")
    orders = itertools.permutations([result(key, key) for key in "123"])
    (prompt,) = {render([asked, *order]) for order in orders}
    assert re.findall(r"@(\d)", prompt) == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (  # The next turn has the same ids in another order.
            [
                *(calling("f:1", "g:2"), result("g", "2"), result("f", "1")),
                *(calling("g:2", "f:1"), result("F", "1"), result("G", "2")),
            ],
            "#f1 #g2 @f @g #g2 #f1 @G @F",
        ),
        ([calling("f", "g"), result("a"), result("b")], "#f #g @a @b"),
        ([calling("f", "g", "f"), result("g", name="g"), *(result(x, name="f") for x in "ab")], "#f #g #f @a @g @b"),
        ([calling("f", "g"), result("g", tool_name="g"), result("f", tool_name="f")], "#f #g @f @g"),
        ([calling("f:0", "g:0"), result("g", "0", name="g"), result("f", "0", name="f")], "#f0 #g0 @f @g"),
        ([calling("f:1", "g:2"), result("g"), result("f", "1")], "#f1 #g2 @f @g"),
        ([calling("f:1", "g:2"), result("a", "8"), result("b", "9")], "#f1 #g2 @a @b"),
        ([calling("f:1", "g:2"), result("g", "2"), message("user"), result("f", "1")], "#f1 #g2 @f @user @g"),
        ([calling("f:1"), calling("g:2"), result("g", "2"), result("f", "1")], "#f1 #g2 @f @g"),
        ([calling("f:1", "g:2"), result("g", "2")], "#g2 #f1 @g"),
        ([calling("f:1", "g:2"), result("g", "2"), result("a", "1"), result("b", "1")], "#f1 #g2 @a @b @g"),
        (
            [calling("f:1", "g:2"), result("g", "2"), calling("h:3"), result("f", "1"), result("h", "3")],
            "#f1 #g2 @f @g #h3 @h",
        ),
    ],
)
def test_results_are_matched_with_their_calls(messages, expected):
    assert re.findall(r"[#@]\w+", renderer(templates.XML)(messages)) == expected.split()


@pytest.mark.parametrize("calls", [("f", "g"), ("f:0", "g:0")])
def test_a_template_that_looks_up_a_results_function_by_its_id(calls):
    lookup = (
        "{% for each in messages if each.tool_calls %}{% for c in each.tool_calls "
        "if c.get('id') == m.get('tool_call_id') %}{{ c.function.name }}={% endfor %}{% endfor %}{{ m.content }}"
    )
    template = template_with(kimi_calls("{{ c.function.name }}"), result=lookup)
    prompt = renderer(template)([calling(*calls), result("a"), result("b")] * 2)
    assert re.findall(r"\n(\S*@\w)", prompt) == ["f=@a", "g=@b"] * 2


@pytest.mark.parametrize(
    ("template", "written"),
    [
        (templates.NEMO, "[/INST]So.[TOOL_CALLS]["),
        (
            template_with(kimi_calls("{{ c.function.name }}")),
            "assistant\nSo.\n<|tool_calls_section_begin|><|tool_call_begin|>f<|",
        ),
        (LLAMA_STYLE, 'So.<|end|><|turn|>assistant\n{"name": "f"'),
        (
            templates.HARMONY.replace("m.thinking or (m.tool_calls and m.content)", "m.thinking"),
            "<|turn|>assistant<|channel|>commentary<|message|>So.<|stop|><|turn|>assistant to=functions.f<|",
        ),
    ],
    ids=["nemo", "kimi", "llama", "harmony"],
)
def test_text_beside_calls_is_written_as_the_model_would_and_keeps_the_prefix(template, written):
    render, messages = renderer(template), []
    for number in range(1, 4):
        before = render(messages)
        messages += [calling(f"f:{number}", content="So."), result("f", str(number))]
        assert (after := render(messages)).startswith(before) and after.count("So.") == number
    assert written in after


KIMI_CALL = "<|tool_call_begin|>functions.g:1<|tool_call_argument_begin|>"
KIMI_TEMPLATES = {
    "keeps a list": template_with(
        kimi_calls("functions.{{ c.function.name }}:{{ seen | length }}{{ seen.append(c) or '' }}"),
        "{% set seen = [] %}",
    ),
    "shows only ids": template_with(kimi_calls("{{ c.id }}"), result="{{ m.tool_call_id }} {{ m.content }}"),
}


@pytest.mark.parametrize("template", KIMI_TEMPLATES.values(), ids=KIMI_TEMPLATES)
def test_kimis_calls(template):
    assert KIMI_CALL + '{"x": "#g2"}' in renderer(template)([calling("f:1", "g:2"), result("f", "1"), result("g", "2")])
    text = f'<|tool_calls_section_begin|>{KIMI_CALL}{{"x": "y"}}<|tool_call_end|><|tool_calls_section_end|>'
    assert parsed(template, text) == [("g", {"x": "y"})]


def test_indented_calls():
    calls = "Do:\n{{ m.tool_calls | map(attribute='function') | tojson(indent=4) }}"
    sent = [{"name": name, "arguments": {"x": "y"}} for name in "fg"]
    assert parsed(template_with(calls), "Do:\n" + json.dumps(sent, indent=4)) == [("f", {"x": "y"}), ("g", {"x": "y"})]


def parsed(template, text):
    structure = check_structure({"tools": TOOLS})
    piece = AnswerParser(structure, encoder(template).encode(QUESTION, structure, None)[1]).push(text, True)
    return [(part.name, json.loads(part.arguments)) for part in piece.tool_calls]


def test_a_template_cannot_change_the_messages_for_the_next_rendering():
    template = "{% set last = messages.pop() %}{% for m in messages %}{{ m.content }}{% endfor %}!{{ last.content }}"
    assert renderer(template, [])([message("assistant")]) == "hello!@assistant"


NESTED = (
    "{% for c in m.tool_calls %}<{{ c.function.name }}>{% for k, v in c.function.arguments.items() %}"
    "<{{ k }}>{{ v }}</{{ k }}>{% endfor %}</{{ c.function.name }}>{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (template_with(NESTED), "it writes '<NAME><PARAMETER>VALUE</PARAMETER></NAME>'"),
        (template_with("{{ m.tool_calls | tojson | reverse }}"), "a trial call does not come out"),
        ("{{ 'Reply with RUN name. ' + tools | tojson if tools }}" + TEMPLATE, "only describes that format in words"),
    ],
)
def test_a_format_that_is_not_understood_is_refused(template, cause):
    with pytest.raises(OptionError, match=re.escape(cause)) as raised:
        renderer(template)([])
    assert raised.value.param == "tools" and not encoder(template).can_call_tools
    prompt = renderer(template, [])([calling("f:1"), result("f", "1")])
    assert "#f1" in prompt and "@f" in prompt


def test_hermes_format_is_taught_once():
    taught = """{{ 'Reply <tool_call>{"name": N, "arguments": A}</tool_call> ' + tools | tojson if tools }}"""
    assert "You can call" not in renderer(taught + TEMPLATE)([])
    assert "You can call" in renderer("{{ tools | tojson if tools }}" + TEMPLATE)([])


def test_what_a_template_can_call():
    assert all(encoder(template).can_call_tools for template in ALL.values())
    joiners = {name: markup.calls.joiner for name, template in ALL.items() for markup in encoder(template).markups}
    assert [name for name, joiner in joiners.items() if joiner is None] == ["harmony"]


def test_text_is_not_put_before_an_earlier_turns_calls():
    first_only = kimi_calls("{{ c.function.name }}").replace(
        "<|tool_calls_section_begin|>", "{{ '<|do|>' if loop.index < 3 }}"
    )
    messages = [calling("f:1"), result("f", "1"), calling("g:2", content="@said"), result("g", "2")]
    assert re.findall(r"[#@]\w+", renderer(template_with(first_only))(messages)) == ["#f1", "@f", "@said", "#g2", "@g"]
