"""Each family's own calls are allowed, held to the schema, and parsed. The texts here are written out in full."""

import json
import random

import jsonschema
import pytest

from forecheck import Engine, Result
from support import templates
from support.structures import QUESTION, QWEN_STYLE, SCHEMA, named, terse, tool

EDIT = {"type": "object", "properties": {"old": {"type": "string"}, "all": {"type": "boolean"}}}
PROPERTIES = {
    "path": {"type": "string"},
    "offset": {"type": "integer"},
    "limit": {"anyOf": [{"type": "number"}, {"type": "null"}]},
    "note": {"type": ["string", "null"]},
    "edits": {"type": "array", "items": EDIT},
}
TOOLS = [tool("read", {"properties": PROPERTIES, "required": ["path"]}), tool("read_all")]
NOTE = "a \"b\" 'c'\n\\é</parameter>}"
# The arguments are out of the schema's order, at both depths.
CALLS = [("read", {"limit": 9.5, "edits": [{"all": True, "old": "1"}], "path": "12", "note": NOTE, "offset": 40})]
CALLS += [("read_all", {})]
JSON = json.dumps(CALLS[0][1], ensure_ascii=False)
STOP = "<|stop|><|turn|>assistant"
WRITTEN = {
    "hermes": f'<tool_call>\n{{"name": "read", "arguments": {JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "read_all", "arguments": {}}\n</tool_call>',
    "xml": "<tool_call>\n<function=read>\n<parameter=limit>\n9.5\n</parameter>\n"
    '<parameter=edits>\n[{"all": true, "old": "1"}]\n</parameter>\n<parameter=path>\n12\n</parameter>\n'
    f"<parameter=note>\n{NOTE}\n</parameter>\n<parameter=offset>\n40\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=read_all>\n</function>\n</tool_call>",
    "gemma": '<|tool_call>call:read{limit:9.5,edits:[{all:true,old:<|"|>1<|"|>}],path:<|"|>12<|"|>,'
    f'note:<|"|>{NOTE}<|"|>,offset:40}}<tool_call|><|tool_call>call:read_all{{}}<tool_call|>',
    "harmony": "<|channel|>commentary to=functions.read <|constrain|>json<|message|>"
    + json.dumps(CALLS[0][1], separators=(",", ":")),
    "mistral": f"[TOOL_CALLS]read[ARGS]{JSON}[TOOL_CALLS]read_all[ARGS]{{}}",
    "nemo": f'[TOOL_CALLS][{{"name": "read", "arguments": {JSON}, "id": "abcDEF123"}}, '
    '{"name": "read_all", "arguments": {}, "id": "abcDEF124"}]',
    "granite": f'<|tool_call|>[{{"name": "read", "arguments": {JSON}}}, {{"name": "read_all", "arguments": {{}}}}]',
    "pythonic": "<|tool_call_start|>[read(limit=9.5, edits=[{'all': True, \"old\": '1'}], path=\"12\", "
    f"note={NOTE!r}, offset=40), read_all()]<|tool_call_end|>",
}
TEMPLATES = templates.ALL | {"hermes": QWEN_STYLE}
THOUGHTS = {
    "gemma": "<|channel>thought\nHm.\n<channel|>",
    "harmony": f"<|channel|>analysis<|message|>Hm.{STOP}",
    "mistral": "[THINK]Hm.[/THINK]",
}
each_format = pytest.mark.parametrize("family", TEMPLATES)


def parts(chunks):
    result = Result.from_chunks(chunks)
    assert result.finish_reason == "stop"
    return result.reasoning, result.text, [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def calls_of(family):
    return CALLS[:1] if family == "harmony" else CALLS


@each_format
@pytest.mark.parametrize("kind", ["special", "plain"])
def test_a_thought_some_text_and_calls(scripted_stream, family, kind):
    text = f"<|channel|>commentary<|message|>So.{STOP}" if family == "harmony" else "So.\n"
    whole = THOUGHTS.get(family, "<think>Hm.</think>") + text + WRITTEN[family]
    chunks = scripted_stream(whole, QUESTION, TEMPLATES[family], kind, tools=TOOLS, max_tokens=600)
    assert parts(chunks) == ("Hm.", "So.", calls_of(family))
    assert sum(bool(chunk.tool_calls) for chunk in chunks) > 25


@each_format
def test_a_required_call_has_its_frame_drafted(scripted_stream, family):
    options = {"tools": TOOLS, "tool_choice": "required", "max_tokens": 600}
    chunks = scripted_stream(WRITTEN[family], QUESTION, TEMPLATES[family], "special", **options)
    assert parts(chunks) == ("", "", calls_of(family))
    assert sum(chunk.origin == "grammar" for chunk in chunks) > 20


@pytest.mark.parametrize("family", THOUGHTS)
@pytest.mark.parametrize("options", [{}, {"tools": TOOLS}, {"json_schema": {"type": "integer"}}])
def test_a_thought_and_an_answer(scripted_stream, family, options):
    text = THOUGHTS[family] + "<|channel|>final<|message|>" * (family == "harmony") + "4"
    assert parts(scripted_stream(text, QUESTION, TEMPLATES[family], "special", **options)) == ("Hm.", "4", [])


def test_harmony_as_its_template_writes_it(scripted_stream):
    text = f"{THOUGHTS['harmony'] * 2} to=functions.read<|channel|>commentary json<|message|>{JSON}"
    chunks = scripted_stream(text, QUESTION, templates.HARMONY, "special", tools=TOOLS)
    assert parts(chunks) == ("Hm.Hm.", "", CALLS[:1])


@pytest.mark.parametrize("family", ["hermes", "xml"])
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_ends_a_thought_that_was_not_closed(scripted_stream, family, choice):
    options = {"tools": TOOLS, "tool_choice": choice, "template_options": {"opening": "<think>\n"}, "max_tokens": 600}
    chunks = scripted_stream(
        f"Use <tool_call> now.\n{WRITTEN[family]}", QUESTION, TEMPLATES[family], "plain", **options
    )
    assert parts(chunks) == ("Use <tool_call> now.", "", CALLS)


def test_an_answer_may_end_inside_its_thought(scripted_stream):
    options = {"tools": TOOLS, "template_options": {"opening": "<think>\n"}}
    assert parts(scripted_stream("Hm.", QUESTION, QWEN_STYLE, "plain", **options)) == ("Hm.", "", [])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        *(({"type": "string"}, text, text) for text in ("12", "null", '"a"', "", " a\n", "[1]")),
        *(({"type": ["string", "null"]}, *pair) for pair in [("None", None), ("null", None), ("nulls", "nulls")]),
        *(({}, *pair) for pair in [("12", 12), ("12 b", "12 b"), ('{"a": [1]}', {"a": [1]}), ("[", "["), ("}", "}")]),
        ({}, "[NaN]", "[NaN]"),
        ({"type": "boolean"}, "True", True),
        ({"enum": ["1", 2]}, "2", 2),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": "string", "pattern": "^[0-9]+$", "maxLength": 3}, "123", "123"),
        ({"type": "string", "pattern": "^a|[|]b$"}, "ax", "ax"),
        ({"$ref": "#/$defs/count"}, "7", 7),
    ],
)
def test_an_unquoted_value_gets_its_schemas_type(scripted_stream, schema, text, expected):
    tools = [tool("f", {"properties": {"a": schema}, "$defs": {"count": {"type": "integer"}}})]
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert parts(scripted_stream(call, QUESTION, templates.XML, tools=tools))[2] == [("f", {"a": expected})]


@pytest.mark.parametrize("count", [3, 64, 70])
def test_each_argument_comes_once_and_the_required_ones_must(scripted_stream, count):
    schema = {"properties": {f"p{i}": {"const": i} for i in range(count)}, "required": ["p1"]}

    def answer(*numbers):
        members = ", ".join(f'"p{i}": {i}' for i in numbers)
        text = f'<tool_call>\n{{"name": "f", "arguments": {{{members}}}}}\n</tool_call>'
        options = {"tools": [tool("f", schema)], "max_tokens": 900, "logit_bias": terse(" \t\r\n.eE")}
        (call,) = Result.from_chunks(scripted_stream(text, QUESTION, **options)).tool_calls
        return [int(key[1:]) for key, _ in json.loads(call.arguments, object_pairs_hook=list)]

    assert answer(2, 0, 1) == [2, 0, 1] and answer(1, count - 1) == [1, count - 1]
    assert 1 in answer(2) and answer(1, 2, 2).count(2) == 1


def arguments_of(scripted_stream, text, schema, template=QWEN_STYLE, **function):
    options = {"tools": [tool("f", schema, **function)], "parallel_tool_calls": False}
    return parts(scripted_stream(text, QUESTION, template, "special", **options))[2][0][1]


A, B = ({"properties": {name: {"type": "integer"}}} for name in "ab")
BOTH = {"properties": A["properties"] | B["properties"], "additionalProperties": False}


@pytest.mark.parametrize(
    ("schema", "strict"),
    [
        (BOTH | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, True),
        ({"allOf": [A, B]}, True),
        (BOTH | {"minProperties": 1}, False),
        (BOTH | {"patternProperties": {"^x": {}}}, False),
    ],
)
def test_no_argument_of_a_compound_schema_is_lost_by_its_order(scripted_stream, schema, strict):
    text = '<tool_call>\n{"name": "f", "arguments": {"b": 1, "a": 2}}\n</tool_call>'
    assert arguments_of(scripted_stream, text, schema, strict=strict) == {"a": 2, "b": 1}


def test_a_closed_part_of_a_strict_schema_stays_closed(scripted_stream):
    text = '<tool_call>\n{"name": "f", "arguments": {"b": 1}}\n</tool_call>'
    tools = [tool("f", {"allOf": [A | {"additionalProperties": False}, B]}, strict=True)]
    arguments = Result.from_chunks(scripted_stream(text, QUESTION, QWEN_STYLE, tools=tools)).tool_calls[0].arguments
    assert list(json.loads(arguments)) == ["a"]


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        ("hermes", r'<tool_call>\n{"name": "f", "arguments": {"m": {"C:\\a": 1}}}\n</tool_call>', {"C:\\a": 1}),
        ("gemma", '<|tool_call>call:f{m:{my città.txt:1,"a:b":2}}<tool_call|>', {"my città.txt": 1, "a:b": 2}),
        ("pythonic", r'<|tool_call_start|>[f(m={"k": "\ud83d\ude42"})]<|tool_call_end|>', {"k": "🙂"}),
    ],
)
def test_an_open_object_takes_any_key(scripted_stream, family, text, expected):
    schema = {"properties": {"m": {"type": "object"}}}
    assert arguments_of(scripted_stream, text.replace("\\n", "\n"), schema, TEMPLATES[family]) == {"m": expected}


def test_no_argument_holds_a_lone_surrogate(scripted_stream):
    text, schema = r'<|tool_call_start|>[f(a="x\ud83d y")]<|tool_call_end|>', {"properties": {"a": {"type": "string"}}}
    chunks = scripted_stream(text, QUESTION, templates.PYTHONIC, "special", tools=[tool("f", schema)], max_tokens=40)
    assert r"\ud83d y" not in Result.from_chunks(chunks).tool_calls[0].arguments


def test_an_empty_unquoted_value_needs_no_line_of_its_own(scripted_stream):
    text = "<tool_call>\n<function=f>\n<parameter=a>\n</parameter>\n"
    text += "<parameter=b>\nv\n</parameter>\n</function>\n</tool_call>"
    schema = {"properties": {name: {"type": "string"} for name in "ab"}}
    assert arguments_of(scripted_stream, text, schema, templates.XML) == {"a": "", "b": "v"}


BOUNDED = {
    "properties": SCHEMA["properties"]
    | {
        "a:b": {"type": ["number", "null"], "minimum": 0, "maximum": 1, "multipleOf": 0.5},
        "day": {"$ref": "#/$defs/day"},
    },
    "required": ["name", "points"],
    "$defs": SCHEMA["$defs"]
    | {
        "day": {
            "type": "object",
            "properties": {"on": {"type": "string", "format": "date"}},
            "additionalProperties": False,
        }
    },
}


@each_format
def test_whatever_a_random_model_writes_fits_the_schema(folder_with, family):
    engine, tools = Engine(folder_with(TEMPLATES[family], "special"), None), [tool("f", BOUNDED, strict=True)]
    # The model must not begin a thought, which it would never end.
    banned = {
        engine.encode(tag)[0]: -100
        for tag in ("<think>", "<|channel>", "[THINK]", "<|channel|>")
        if len(engine.encode(tag)) == 1
    }
    for seed in random.Random(family).sample(range(999), 8):
        options = {"tools": tools, "tool_choice": named("f"), "temperature": 3, "logit_bias": terse() | banned}
        result = engine.generate(QUESTION, seed=seed, max_tokens=900, **options)
        (call,) = result.tool_calls
        jsonschema.validate(json.loads(call.arguments), BOUNDED)
