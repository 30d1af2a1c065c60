"""Text is a call only where the model meant one, and a call may be spelled in any way that its format allows."""

import functools
import json
import random

import pytest
from markdown_it import MarkdownIt

from forecheck import Result
from forecheck.text.chat.encoder import ChatEncoder
from forecheck.text.chat.jinja_template import JinjaTemplate
from forecheck.text.structured.call_triggers import CallTrigger
from forecheck.text.structured.compiler import GrammarCompiler
from forecheck.text.structured.markdown_code import open_tail
from forecheck.text.structured.markup import AnswerFormat
from forecheck.text.structured.parser import AnswerParser
from forecheck.text.structured.settings import check_structure
from support import templates
from support.models import END, byte_tokenizer
from support.structures import LLAMA_STYLE, QUESTION, QWEN_STYLE, tool

PROPERTIES = {
    "command": {"type": "string"},
    "count": {"type": "integer"},
    "shell": {"enum": ["sh", "zsh", None]},
    "note": {"type": "string", "maxLength": 30},
}
TOOLS = [tool("run", {"properties": PROPERTIES, "required": ["command"]}), tool("run_all")]
STRUCTURE = check_structure({"tools": TOOLS})
# MiniMax's format: a string's closing tag has no line of its own.
IN_LINE = templates.XML.replace("}}>\n{{ value", "}}>{{ value").replace("}}\n</parameter>", "}}</parameter>")
TEMPLATES = templates.ALL | {"hermes": QWEN_STYLE, "llama": LLAMA_STYLE, "in line": IN_LINE}
# A `~` marks each place where blanks are free.
TWO_CALLS = {
    "hermes": '<tool_call>~{~"name"~:~"run"~,~"arguments"~:~{~"command"~:~"ls"~,~"count"~:~2~}~}~</tool_call>~'
    '<tool_call>~{~"name"~:~"run_all"~,~"arguments"~:~{~}~}~</tool_call>~',
    "llama": '{~"name"~:~"run"~,~"parameters"~:~{~"command"~:~"ls"~,~"count"~:~2~}~}~;~'
    '{"name": "run_all", "parameters": {~}~}~',
    "xml": "<tool_call>~<function=run>~<parameter=command>ls</parameter>~<parameter=count>~2~</parameter>~</function>~"
    "</tool_call>~<tool_call>~<function=run_all>~</function>~</tool_call>~",
    "gemma": '<|tool_call>call:run{~command:~<|"|>ls<|"|>~,~count:~2~}~<tool_call|>~'
    "<|tool_call>call:run_all{~}~<tool_call|>~",
    "mistral": '[TOOL_CALLS]run[ARGS]~{~"command"~:~"ls"~,~"count"~:~2~}~[TOOL_CALLS]run_all[ARGS]~{~}',
    "nemo": '[TOOL_CALLS]~[~{~"name"~:~"run"~,~"arguments"~:~{"command":"ls","count":2}~,~"id"~:~"abcDEF123"~}~,~'
    '{~"name"~:~"run_all"~,~"arguments"~:~{}~,~"id"~:~"abcDEF124"~}~]~',
    "granite": '<|tool_call|>~[~{~"name"~:~"run"~,~"arguments"~:~{"command":"ls","count":2}~}~,~'
    '{~"name"~:~"run_all"~,~"arguments"~:~{}~}~]~',
    "pythonic": "<|tool_call_start|>~[run(~command=~'ls'~,~count=~2~,~)~,~run_all(~)~]~<|tool_call_end|>~",
}
TWO_CALLS["in line"] = TWO_CALLS["xml"]
EXPECTED = [("run", {"command": "ls", "count": 2}), ("run_all", {})]
TAGGED = [family for family in TWO_CALLS if family != "llama"]


@functools.cache
def compiled(family, thinking):
    tokenizer = byte_tokenizer()
    (markup,) = ChatEncoder(tokenizer, JinjaTemplate(TEMPLATES[family], {})).markups
    answer_format = AnswerFormat(thinking, markup)
    return answer_format, GrammarCompiler(tokenizer, tokenizer.get_vocab_size(), range(4)).compile(
        STRUCTURE, answer_format, {END}
    )


@functools.cache
def ids_of(character):
    return byte_tokenizer().encode(character, add_special_tokens=False).ids


def is_admitted(family, text, thinking="never"):
    return compiled(family, thinking)[1].copy().admits([i for character in text for i in ids_of(character)], END)


def parsed(family, text, thinking="never"):
    """The reasoning, the text and the calls, which must be the same when streamed by characters."""

    def parse(pieces):
        parser = AnswerParser(STRUCTURE, compiled(family, thinking)[0])
        released, calls = [*map(parser.push, pieces), parser.push("", is_last=True)], []
        for part in (part for piece in released for part in piece.tool_calls):
            calls += [[part.name, ""]] * bool(part.name)
            calls[-1][1] += part.arguments
        return "".join(piece.reasoning for piece in released), "".join(piece.text for piece in released), calls

    reasoning, said, calls = whole = parse([text])
    assert parse(text) == whole
    return reasoning, said, [(name, json.loads(arguments)) for name, arguments in calls]


def read(family, text, thinking="never"):
    assert is_admitted(family, text, thinking), text
    return parsed(family, text, thinking)


def calls(family):
    return TWO_CALLS[family].replace("~", "")


@pytest.mark.parametrize("family", TWO_CALLS)
def test_blanks_are_free_between_the_parts_of_a_call(family):
    rng = random.Random(family)
    for _ in range(12):
        blanks = rng.sample(["", "", " ", "\n", "\n\n", "\r\n", "\n    ", "\t"], 3)
        text = "".join(part + rng.choice(blanks) for part in TWO_CALLS[family].split("~")[:-1])
        assert read(family, text + TWO_CALLS[family].rpartition("~")[2]) == ("", "", EXPECTED)


@pytest.mark.parametrize("family", TWO_CALLS)
def test_a_model_cannot_loop_on_blanks(family):
    parts = TWO_CALLS[family].split("~")
    # Llama's call is free text until its arguments begin.
    for place in range(8 if family == "llama" else 3, len(parts)):
        is_in_string = parts[place - 1].endswith("ls</parameter>")  # until markup follows
        assert is_admitted(family, "".join(parts[:place]) + " " * 200 + "".join(parts[place:])) == is_in_string


@pytest.mark.parametrize("family", TAGGED)
@pytest.mark.parametrize(
    "quoted",
    [
        "Write `TAG` first.",
        "Write ``TAG`` or `CALLS`",
        "Write TAG first, or (TAG), or **TAG**: it opens a call.",
        "TAG is the tag",
        "The tag is TAG",
        "用TAG标签",
        "Like so:\n```xml\nCALLS\n```\nThat is all.",
        "Like so: ```TAG```",
        "```py\nfence = '```'\nexample = '''CALLS'''\n```\nDone",
        "~~~ c++\n~~~xml\nCALLS\n~~~\nDone",
        "> ```\n> CALLS\n> ```\nDone",
        "The tag is TAG\n\nIt opens a call:\n- TAG\n- and more",
        "~~~\nCALLS\n~~~\nDone",
        "````markdown\n```\nCALLS\n```\nCALLS\n````\nDone",
        "1. Then:\n   ```\n   CALLS\n   ```\nDone",
    ],
)
def test_a_quoted_call_is_text_and_a_call_may_follow_it(family, quoted):
    tag = calls(family)[: min(filter((0).__lt__, map(calls(family).find, ">]"))) + 1]
    text = quoted.replace("CALLS", calls(family)).replace("TAG", tag)
    assert read(family, text) == ("", text, [])
    assert read(family, f"{text}.\n\n{calls(family)}") == ("", text + ".", EXPECTED)
    closing = compiled(family, "open")[0].markup.thought[1]
    assert read(family, f"{text}.\n{closing}No.", "open") == (text + ".", "No.", [])


@pytest.mark.parametrize("family", TAGGED)
@pytest.mark.parametrize(
    "text",
    ["So.", "Run `ls`", "```sh\nls\n```", "A ` alone\nand so", "~/a ~~b~~", "a ~~~^^\nb", "Use ``` to fence.\nSo"],
)
def test_a_call_follows_text_on_the_same_line(family, text):
    assert read(family, text + calls(family)) == ("", text, EXPECTED)


@pytest.mark.parametrize("family", TWO_CALLS)
def test_no_blanks_after_a_call_make_the_model_write_another(family):
    constraint = compiled(family, "never")[1]
    for blanks in ("\n", "\n\n", "\n\n\n", " " * 9, "\n\n \n"):
        path = [i for character in calls(family) + blanks for i in ids_of(character)]
        assert constraint.admits(path, END) == constraint.admits(path[:-1], path[-1])


@pytest.mark.parametrize(
    ("begun", "text", "is_call"),
    [
        ("Like so:\n```xml", "\nCALLS\n```\nDone", False),
        ("```py\nx = 1", "\n```\nNow:\nCALLS", True),
        ("```\nx\n```", "\nCALLS", True),
    ],
)
def test_a_continued_message_may_begin_inside_code(scripted_stream, begun, text, is_call):
    messages, text = [*QUESTION, {"role": "assistant", "content": begun}], text.replace("CALLS", calls("hermes"))
    result = Result.from_chunks(scripted_stream(text, messages, tools=TOOLS, continue_final_message=True))
    assert (len(result.tool_calls), result.text == text) == (2 * is_call, not is_call)


def test_many_fences_and_quoted_tags_leave_little_to_read_again():
    assert parsed("hermes", text := "~~~a\n" * 99 + "~~~\n" + "`<tool_call>`\n" * 99) == ("", text, [])
    assert open_tail("a\n```\nb\n```\n````py\nc\nd") == "````py\nd"


BARE = "<function=run>\n<parameter=command>\nls\n</parameter>\n<parameter=count>\n2\n</parameter>\n</function>"


@pytest.mark.parametrize("before", ["", "So.\n", "So.\n\n  "])
@pytest.mark.parametrize("between", ["\n", "\n</tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n<tool_call>"])
@pytest.mark.parametrize("after", ["", "\n</tool_call>"])
def test_a_call_may_lack_its_wrapping_tags(before, between, after):
    text = f"{before}{BARE}{between}<function=run_all>\n</function>{after}"
    assert read("xml", text) == ("", before.strip(), EXPECTED)


@pytest.mark.parametrize("text", [f"It is {BARE}", f"```\n{BARE}\n```", BARE.replace("run", "runner"), "<function=ru"])
def test_without_its_tag_a_call_must_begin_a_line_and_name_a_tool(text):
    assert read("xml", text) == ("", text, [])


def test_json_without_its_tag_is_text():
    text = '{"name": "run", "arguments": {"command": "rm -r build"}}'
    assert read("hermes", text) == ("", text, [])


@pytest.mark.parametrize(
    "value",
    [
        "rm old.log",
        "",
        'if "</parameter>" in text:\n    pass',
        "<a>\n  <parameter>1</parameter>\n  <parameter>2</parameter>\n</a>",
        "a</parameter></b>",
        "a\n</parameter>\nends a value",
        "<parameter>1</parameter>",
        "a</parameter> <function=run>",
    ],
)
@pytest.mark.parametrize("line_break", ["", "\n"])
def test_a_closing_tag_ends_a_value_only_where_markup_follows(value, line_break):
    first, count = f"<parameter=command>\n{value}{line_break}</parameter>\n", "<parameter=count>2</parameter>"
    for members, others in [(first, {}), (first + count, {"count": 2})]:
        text = (
            f"<tool_call>\n<function=run>\n{members}</function>\n</tool_call>\n<tool_call><function=run_all></function>"
        )
        assert read("xml", text)[2] == [("run", {"command": value} | others), EXPECTED[1]]


@pytest.mark.parametrize("family", ["xml", "in line"])
@pytest.mark.parametrize("key", ["command", "note"])
def test_a_closing_tag_before_another_tag_is_text_in_any_string(family, key):
    value, other = "<a>1</parameter>\n</a>", "<parameter=command>ls</parameter>" * (key == "note")
    assert read(family, f"<function=run><parameter={key}>{value}</parameter>{other}</function>")[2][0][1][key] == value


@pytest.mark.parametrize("family", ["xml", "in line"])
@pytest.mark.parametrize(
    ("key", "text", "value"),
    [("shell", "zsh", "zsh"), ("shell", "null", None), ("note", "a" * 30, "a" * 30), ("note", "</parameter>!", None)],
)
def test_a_limited_value_may_end_inside_its_line(family, key, text, value):
    call = f"<function=run><parameter={key}>{text}</parameter><parameter=command></parameter></function>"
    assert read(family, call)[2] == [("run", {key: text if key == "note" else value, "command": ""})]
    assert not is_admitted(family, call.replace(f"{key}>{text}", f"{key}>{text * 4}"))
    assert key == "note" or not is_admitted(family, call.replace(text, text + " "))


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"s": "4.0", "x": 4.0, "n": 4.0, "in": INNER}}</tool_call>'),
        ("xml", "<function=f>" + "".join(f"<parameter={key}>4.0</parameter>" for key in "sxn") + "<parameter=in>INNER"),
    ],
)
def test_an_integer_arrives_as_one_however_it_is_spelled(family, text):
    kinds = {"s": {"type": "string"}, "x": {"type": "number"}, "n": {"type": "integer"}}
    inner = {"type": "array", "prefixItems": [kinds["x"], {"properties": kinds}], "items": {"enum": [10, "a"]}}
    structure = check_structure({"tools": [tool("f", {"properties": kinds | {"in": inner}})]})
    text = text.replace("INNER", '[1e1, {"s": "],\\"n", "x": 1e3, "n": 1e3}, 1.0E+01]') + "</parameter></function>"
    expected = '{"s": "4.0", "x": 4.0, "n": 4, "in": [1e1, {"s": "],\\"n", "x": 1e3, "n": 1000}, 10]}'
    for pieces in ([text], text):
        parser = AnswerParser(structure, compiled(family, "never")[0])
        assert "".join(part.arguments for piece in pieces for part in parser.push(piece).tool_calls) == expected


PIECES = ["`", "``", "```", "````", "~~~", "~", "\n", "\n", " ", "a", "xml", ".", "<", "</", "</think>", "<tool_call>"]


@pytest.mark.parametrize("thinking", ["never", "open"])
def test_the_grammar_and_the_parser_agree_on_where_a_call_begins(thinking):
    rng, outcomes = random.Random(thinking), set()
    for _ in range(250):
        start = "".join(rng.choices([*PIECES, "<function=", "run>"], k=rng.randint(0, 8)))
        text = start + rng.choice([BARE, f"<tool_call>\n{BARE}"])
        if not is_admitted("xml", text, thinking):
            # The text begins a call and breaks it, so the parser must not go on with the text.
            parser = AnswerParser(STRUCTURE, compiled("xml", thinking)[0])
            piece = parser.push(text, is_last=True)
            assert not (piece.reasoning + piece.text).endswith("</function>"), text
            continue
        reasoning, said, found = parsed("xml", text, thinking)
        # Anything may follow text, and nothing of this kind may follow a call.
        assert is_admitted("xml", text + " So.", thinking) != bool(found), text
        assert found == EXPECTED[:1] or (reasoning + said).endswith("</function>"), text
        outcomes.add(bool(found))
    assert outcomes == {True, False}


def test_code_is_where_a_markdown_parser_finds_it():
    rng, markdown = random.Random(0), MarkdownIt()
    blocks = ["a ``` b", "~~~ a\n~~~b\n@\n~~~", "```\na ``` @\n```", "```@``` @"]
    blocks += ["a @ b", "a `@` b", "``a ` @``", "`a` @", "```py\n@\n```", "~~~\n```\n@\n~~~", "````\n```\n@\n````"]
    for _ in range(100):
        text = "\n\n".join(rng.choices(blocks, k=4))
        for place in (i for i, character in enumerate(text) if character == "@"):
            before, _, _ = markdown.render(f"{text[:place]}%{text[place + 1 :]}").partition("%")
            is_outside = before.count("<code") == before.count("</code>")
            assert CallTrigger("@", "").may_follow(text[:place], begins_line=True) == is_outside, text


@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"tools": TOOLS, "json_schema": {"type": "string"}}])
@pytest.mark.parametrize("kind", ["special", "added"])
def test_only_its_own_token_closes_a_thought(scripted_stream, kind, options):
    spoken = '<think>Is <\0/think> a tag?</think>"a </think> b"'
    result = Result.from_chunks(scripted_stream(spoken, QUESTION, QWEN_STYLE, kind, **options))
    assert (result.reasoning, result.text) == ("Is </think> a tag?", '"a </think> b"')


def test_the_usual_spelling_is_guessed_and_another_still_comes_through(scripted_stream):
    usual = '<tool_call>\n{"name": "run", "arguments": {"command": "ls", "count": 2}}\n</tool_call>'
    guessed = []
    for text in (usual, usual.replace(" ", "").replace("\n", "")):
        chunks = scripted_stream(text, QUESTION, QWEN_STYLE, "added", tools=TOOLS)
        (call,) = Result.from_chunks(chunks).tool_calls
        assert (call.name, json.loads(call.arguments)) == EXPECTED[0]
        guessed.append(sum(chunk.origin == "grammar" for chunk in chunks))
    assert guessed[0] > 30 and guessed[0] > guessed[1]
