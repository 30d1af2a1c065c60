"""The parse of an answer is the same wherever its text is split."""

from itertools import combinations, pairwise

import pytest

from forecheck.text.structured.markup import HERMES, LLAMA, AnswerFormat, Markup
from forecheck.text.structured.parser import AnswerParser
from forecheck.text.structured.settings import check_structure
from support.structures import TOOLS

TRICKY = '{"city": "}{ \\"}\\\\", "a": [{"b": "</tool_call><tool_call>"}]}'
TWO = [("weather", TRICKY), ("clock.now", "{}")]
HERMES_TWO = (
    f'<tool_call>\n{{"name": "weather", "arguments": {TRICKY}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "clock.now", "arguments": {}}\n</tool_call>'
)
LLAMA_TWO = f'{{"name": "weather", "parameters": {TRICKY}}}; {{"name": "clock.now", "parameters": {{}}}}'
AUTO, WITH_SCHEMA = {"tools": TOOLS}, {"tools": TOOLS, "json_schema": {}}


def parse(structure, answer_format, pieces):
    parser = AnswerParser(structure, answer_format)
    released = [*map(parser.push, pieces[:-1]), parser.push(pieces[-1], is_last=True)]
    calls = []
    for part in (part for piece in released for part in piece.tool_calls):
        calls += [(part.name, "")] if part.name else []
        assert part.index == len(calls) - 1
        calls[-1] = (calls[-1][0], calls[-1][1] + part.arguments)
    return "".join(piece.reasoning for piece in released), "".join(piece.text for piece in released), calls


@pytest.mark.parametrize(
    ("options", "thinking", "form", "text", "expected"),
    [
        (AUTO, "never", HERMES, HERMES_TWO, ("", "", TWO)),
        (AUTO, "unexpected", HERMES, f" a <tool b \n\n{HERMES_TWO}", ("", " a <tool b", TWO)),
        (AUTO, "optional", HERMES, f"<think>\na <tool_call>\n</think>\n\n{HERMES_TWO}", ("a <tool_call>", "", TWO)),
        (AUTO, "never", HERMES, "no call \n<tool_ca", ("", "no call \n<tool_ca", [])),
        (AUTO, "never", HERMES, 'a\n<tool_call>\n{"name": "wea', ("", "a", [])),
        (AUTO, "never", HERMES, HERMES_TWO[:52], ("", "", [("weather", '{"city"')])),
        (AUTO, "never", LLAMA, LLAMA_TWO, ("", "", TWO)),
        (AUTO, "open", LLAMA, f"a</think>\n<|python_tag|>{LLAMA_TWO}", ("a", "", TWO)),
        (AUTO, "never", LLAMA, ' {\n "type": "function",\n "name":"clock.now","arguments":{}}', ("", "", TWO[1:])),
        (AUTO, "never", LLAMA, '{"name": "weather", "age": 3}', ("", '{"name": "weather", "age": 3}', [])),
        (AUTO, "never", LLAMA, '{"name": "clockxnow", "parameters": {}}', None),
        (AUTO, "never", LLAMA, '{"name": "wea', None),
        (AUTO, "never", LLAMA, f"Like so: {LLAMA_TWO}", None),
        (WITH_SCHEMA, "never", HERMES, '["<tool_call>"]', None),
        (WITH_SCHEMA, "never", HERMES, HERMES_TWO, ("", "", TWO)),
        (WITH_SCHEMA, "never", LLAMA, '{"name": "weather", "parameters": 1}', None),
        ({}, "optional", HERMES, "\n<think>\n a\n\n</ b \n</think>\n\nc </think> ", ("a\n\n</ b", "c </think> ", [])),
        ({}, "optional", HERMES, "<think>\n\n</think>\n\n", ("", "", [])),
        ({}, "open", HERMES, "cut short </thi", ("cut short </thi", "", [])),
        ({}, "unexpected", HERMES, "<think>a</think>b", ("a", "b", [])),
        ({}, "optional", HERMES, " \n<thin air> <think>", None),
        ({}, "never", HERMES, f"<think>a</think>{HERMES_TWO}", None),
    ],
)
def test_every_split_gives_the_same_parse(options, thinking, form, text, expected):
    """If `expected` is None, the whole text must come out as content."""
    structure, places = check_structure(options), range(len(text) + 1)
    for cuts in [(), *combinations(places, 1), *((cut, cut + 7) for cut in places), places]:
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text) + 7])]
        assert parse(structure, AnswerFormat(thinking, Markup(form)), pieces) == (expected or ("", text, [])), pieces


def test_nothing_is_held_longer_than_it_must_be():
    parser = AnswerParser(check_structure(AUTO), AnswerFormat("optional"))
    assert parser.push("<think>a").reasoning == "a"
    assert parser.push("</think>b <").text == "b"
    assert parser.push("c").text == " <c"
    (part,) = parser.push('<tool_call>\n{"name": "weather", "arguments": {"ci').tool_calls
    assert (part.name, part.arguments) == ("weather", '{"ci')
