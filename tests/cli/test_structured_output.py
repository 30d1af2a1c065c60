"""--json-schema, --tools and --template-option."""

import json

import jsonschema
import pytest

from forecheck import Chunk, OptionError, PromptError, ToolCallPart
from forecheck.bench.prompts import read_prompts
from forecheck.cli.display import AnswerPrinter
from forecheck.cli.structured_output import parse_template_option, read_schema, read_tools
from support.commands import forecheck
from support.models import TEMPLATE, edited_copy
from support.structures import SCHEMA, TOOLS, WEATHER, terse

NO_BLANKS_FLAGS = [f"--logit-bias={token}={bias}" for token, bias in terse().items()]


def write_file(folder, text, encoding="utf-8"):
    (folder / "saved.json").write_bytes(text.encode(encoding))
    return folder / "saved.json"


@pytest.mark.parametrize("held", [SCHEMA, {"name": "answer", "parameters": SCHEMA}], ids=["bare", "wrapped"])
def test_a_schema_as_powershell_saves_it(tiny, tmp_path, held):
    file = write_file(tmp_path, json.dumps(held, indent=2, ensure_ascii=False).replace("\n", "\r\n"), "utf-16")
    output, messages = forecheck(
        "generate", "-m", tiny, "hello", "--json-schema", file, "--show-speculation", *NO_BLANKS_FLAGS
    )
    jsonschema.validate(json.loads(output), SCHEMA)
    assert "\x1b[33mn" in messages


def test_a_call_is_a_line_of_json_and_thinking_stays_off_standard_output(tiny, tmp_path):
    template = TEMPLATE + "{{ '<think>' if opens }}"
    model = edited_copy(tiny, tmp_path / "model", "tokenizer_config.json", chat_template=template)
    arguments = ["generate", "-m", model, "hello", "--seed", 1, "--tools", write_file(tmp_path, json.dumps(TOOLS[0]))]
    arguments += ["--tool-choice", "weather", "--logit-bias", "31=-100", *NO_BLANKS_FLAGS]
    output, _ = forecheck(*arguments, "--raw")
    call = json.loads(output)
    jsonschema.validate(call["arguments"], WEATHER)
    assert (call["name"], output.count("\n")) == ("weather", 1)

    arguments[arguments.index("--tools") : arguments.index("--logit-bias")] = ["--template-option", "opens=True"]
    result = json.loads(forecheck(*arguments, "--max-tokens", 9, "--json")[0])
    assert result["reasoning"] and result["text"] == "" and "tool_calls" not in result


def test_how_the_parts_of_an_answer_are_shown(engine, capsys):
    printer = AnswerPrinter(engine, {"show_speculation": False, "show_discarded": False})
    blank = dict.fromkeys(["logprob", "prompt_logprobs", "stats"])
    calls = (ToolCallPart(0, "a", "{"), ToolCallPart(0, None, "}"), ToolCallPart(1, "b", "{}"))
    for fields in ({"reasoning": "Hm\x1b"}, {"text": "Wait."}, {"tool_calls": calls, "finish_reason": "stop"}):
        printer.show(
            Chunk(**{"text": "", "finish_reason": None} | fields, token_id=4, origin="target", discarded=(), **blank)
        )
    assert capsys.readouterr() == (
        'Wait.\n{"name": "a", "arguments": {}}\n{"name": "b", "arguments": {}}\n',
        "Hm\\x1b\n\n",
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1, column 1, is not JSON: .* the file ends"),
        ('{\n"type": "object",\n// a comment\n}', "line 3, column 1, .* found '// a comment'"),
        ('{"type": "object", "type": "array"}', "'type' two values"),
        ("null", "one JSON schema"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_a_bad_schema_file(tmp_path, text, cause):
    with pytest.raises(OptionError, match=cause):
        read_schema(write_file(tmp_path, text))


@pytest.mark.parametrize(
    ("read", "error"), [(read_schema, OptionError), (read_tools, OptionError), (read_prompts, PromptError)]
)
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\r\n  "text": "é",\r\n\r\n}', "line 2, column 14, has a trailing comma"),
        ('[\n{"text": "a"},\n{"turns": ["b",]}\n]', "line 3, column 15, has a trailing comma"),
        ('{"text": ,}', "Expecting value"),
        ('{"text": "a,]', "Unterminated string"),
    ],
    ids=range(4),
)
def test_a_trailing_comma_is_named_where_it_stands(tmp_path, read, error, text, cause):
    with pytest.raises(error, match=f"saved.json.*{cause}"):
        read(write_file(tmp_path, text))


def test_a_tool_copied_out_of_a_list_with_its_comma(tmp_path):
    with pytest.raises(OptionError, match="line 2, column 2, has a trailing comma"):
        read_tools(write_file(tmp_path, '{"name": "a"\n},\n'))


def test_the_shapes_of_a_file_of_tools(tmp_path):
    for shape in (TOOLS[:1], TOOLS[0], {"model": "m", "tools": TOOLS[:1]}):
        assert read_tools(write_file(tmp_path, json.dumps(shape), "utf-8-sig")) == TOOLS[:1]


def test_template_options():
    given = ["a=false", "a=False", "a=3", 'a="3"', "a=26 Jul=x", "a="]
    assert [parse_template_option(text)[1] for text in given] == [False, False, 3, "3", "26 Jul=x", ""]
    with pytest.raises(OptionError, match="a name and a value"):
        parse_template_option("enable_thinking")


def test_a_template_option_with_a_trailing_comma():
    assert [parse_template_option(text)[1] for text in ("a=3,", "a=[x],")] == ["3,", "[x],"]
    with pytest.raises(OptionError, match="tags, line 1, column 5, has a trailing comma"):
        parse_template_option('tags=["x",]')
