"""A template that prints types in its own notation shows all that the grammar enforces."""

import json
import random

import pytest

from forecheck import OptionError
from forecheck.text.chat.encoder import ChatEncoder
from forecheck.text.chat.jinja_template import JinjaTemplate
from forecheck.text.structured.settings import check_structure
from support import templates
from support.models import byte_tokenizer
from support.structures import QUESTION, tool
from support.templates import transformers_tokenizer

TOKENIZER = byte_tokenizer()


def listing_template(macro):
    """A template that lists each tool's parameters with the `show(schema)` that `macro` defines."""
    each = "{% for f in tools | map(attribute='function') %}{{ f.name }} ({{ f.description }}) "
    return macro + each + "{{ show(f.parameters) }}{% endfor %}|" + templates.XML.replace("if tools", "if false")


# Like Gemma 4's template: only strings have an enum, and names that are keywords are skipped.
CAPITALS = listing_template(
    "{% macro show(s) %}{{ s.type | upper }}{{ '?' if s.nullable }}{{ s.enum if s.type == 'string' and s.enum }}"
    "{% if 'items' in s %} of {{ s['items'] | tojson }}{% endif %}{% if s.type == 'object' %}<"
    "{% for k, p in s.get('properties', s) | items if k not in ('description', 'type', 'required', 'nullable') %}"
    "{{ k }}{{ '!' if k in s.get('required', []) }}: {{ show(p) if p is mapping }}"
    "{{ ' // ' + p.description if p.description }};{% endfor %}>{% endif %}{% endmacro %}"
)
# Like gpt-oss's template: it knows `oneOf` and lists of types, and joins an enum's default as a string.
TYPESCRIPT = listing_template(
    "{% macro show(s) %}{% if s.oneOf %}{% for b in s.oneOf %}{{ show(b) }}{{ '|' if not loop.last }}{% endfor %}"
    "{% elif s.type is not defined %}any{% elif s.type is not string %}{{ s.type | join('|') }}"
    "{% elif s.type == 'string' and s.enum %}{{ s.enum | join('|') }}{{ ' = ' + s.default if s.default is defined }}"
    "{% elif s.type == 'array' %}{{ show(s.get('items', {})) }}[]{% elif s.type == 'object' %}<"
    "{% for k, p in s.get('properties', {}) | items %}{{ k }}{{ '!' if k in s.get('required', []) }}: {{ show(p) }}"
    "{{ ' // ' + p.description if p.description }};{% endfor %}>{% elif s.type == 'null' %}any{% else %}{{ s.type }}"
    "{% endif %}{% endmacro %}"
)
# Like Hermes 3's template: it prints all the JSON, but fails on a parameter that has no type.
NEEDS_TYPES = listing_template(
    "{% macro show(s) %}{% for p in s.properties.values() %}{{ p.type.upper() }}{% endfor %}"
    "{{ s | tojson if s.properties }}{% endmacro %}"
)
ENCODERS = {
    each: ChatEncoder(TOKENIZER, JinjaTemplate(each, {})) for each in (CAPITALS, TYPESCRIPT, NEEDS_TYPES, templates.XML)
}
STRING, NULL, COLOUR = {"type": "string"}, {"type": "null"}, {"$ref": "#/$defs/colour"}
DEFINITIONS = {
    "colour": {"enum": ["red", "blue"]},
    "pen": {"properties": {"type": COLOUR}, "required": ["type"], "description": "A pen."},
}


def prompt(template, parameters):
    structure = check_structure({"tools": [tool("f", parameters, description="Does.")]})
    return TOKENIZER.decode(ENCODERS[template].encode(QUESTION, structure, None)[0], False)


def with_parameter(schema):
    return {"type": "object", "properties": {"x": schema}, "$defs": DEFINITIONS}


@pytest.mark.parametrize(
    ("schema", "capitals", "typescript"),
    [
        (COLOUR, "STRING['red', 'blue']", "red|blue"),
        ({"allOf": [COLOUR], "description": "Ink."}, "STRING['red', 'blue'] // Ink.", "red|blue // Ink."),
        ({"anyOf": [COLOUR, NULL], "default": None}, "STRING?['red', 'blue']", "red|blue|null"),
        ({"anyOf": [{"const": "red"}, {"const": "blue"}]}, "STRING['red', 'blue']", "red|blue"),
        ({"const": "red"}, "STRING['red']", "red"),
        ({"type": ["string", "null"]}, "STRING?", "string|null"),
        ({"type": "integer", "nullable": True}, "INTEGER?", "integer|null"),
        ({"type": ["string", "integer"]}, 'STRING // JSON schema: {"oneOf": [{"type": "string"}, ', "string|integer"),
        ({"$ref": "#/$defs/pen"}, "OBJECT<type!: STRING['red', 'blue'];> // A pen.", "<type!: red|blue;> // A pen."),
        ({"type": "array", "items": COLOUR}, 'ARRAY of {"type": "string", "enum": ["red", "blue"]}', "red|blue[]"),
        ({"type": "object", "additionalProperties": True}, "OBJECT<>", "<>"),
        ({"enum": [1, 2]}, 'INTEGER // JSON schema: {"enum": [1, 2]}', 'integer // JSON schema: {"enum": [1, 2]}'),
        (STRING | {"maxLength": 3, "description": "A."}, 'STRING // A. JSON schema: {"maxLength": 3}', "string // A. "),
    ],
)
def test_a_parameter_is_shown_in_the_templates_own_notation(schema, capitals, typescript):
    assert f"<x: {capitals}" in prompt(CAPITALS, with_parameter(schema))
    assert f"<x: {typescript}" in prompt(TYPESCRIPT, with_parameter(schema))


@pytest.mark.parametrize("name", ["description", "type", "properties", "items", "required", "nullable"])
def test_a_parameter_named_as_a_keyword(name):
    parameters = {"type": "object", "properties": {name: STRING}, "required": [name]}
    assert f"OBJECT<{name}!: STRING;>" in prompt(CAPITALS, parameters)
    assert f"<x: OBJECT<{name}!: STRING;>;>" in prompt(CAPITALS, with_parameter(parameters))


def test_a_template_that_fails_on_a_reference_is_shown_its_target():
    assert '{"x": {"type": "string", "enum": ["red", "blue"]}}' in prompt(NEEDS_TYPES, with_parameter(COLOUR))
    assert '"enum": ["red", "blue"]' in prompt(NEEDS_TYPES, {"$ref": "#/$defs/pen", "$defs": DEFINITIONS})


@pytest.mark.parametrize(
    "parameters",
    [
        {"type": "object", "properties": {"x": {"type": "array", "items": {"$ref": "#"}}}},
        {"anyOf": [{"properties": {name: STRING}, "required": [name]} for name in "xy"]},
        {"type": "object", "properties": {"x": STRING}, "additionalProperties": {"type": "integer"}},
    ],
)
def test_what_no_list_of_parameters_can_say_is_in_the_tools_description(parameters):
    for template in (CAPITALS, TYPESCRIPT):
        assert f"f (Does. JSON schema: {json.dumps(parameters)}) " in (text := prompt(template, parameters))
        assert "<x: " in text


def test_references_that_double_at_each_level_are_not_all_written_out():
    levels = {f"d{n}": {"properties": dict.fromkeys("ab", {"$ref": f"#/$defs/d{n + 1}"})} for n in range(30)}  # noqa: RUF024
    parameters = {"type": "object", "properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": levels | {"d30": STRING}}
    text = prompt(TYPESCRIPT, parameters)
    assert json.dumps(parameters) in text and len(text) < 50_000


@pytest.mark.parametrize("template", ENCODERS, ids=["capitals", "typescript", "exacting", "json"])
def test_a_tool_that_is_shown_in_full_stays_as_in_transformers(template):
    inner = {"type": "object", "properties": {"y": {"type": "boolean"}}, "required": ["y"]}
    properties = {"a": STRING | {"enum": ["b"], "title": "A"}, "c": {"type": "array", "items": STRING}, "d": inner}
    parameters = {"type": "object", "properties": properties, "additionalProperties": False}
    parameters = with_parameter({"anyOf": [COLOUR, NULL]}) if template == templates.XML else parameters
    reference = transformers_tokenizer(TOKENIZER, template)
    tools = [tool("f", parameters, description="Does.")]
    expected = reference.apply_chat_template(QUESTION, tools, add_generation_prompt=True, tokenize=False)
    assert prompt(template, parameters) == expected


def test_no_schema_fails_the_prompt():
    rng, served = random.Random(0), 0
    keys = "type enum const $ref anyOf oneOf allOf items properties required nullable description default".split()  # noqa: SIM905
    leaves = [None, True, False, 1, "string", "object", "array", "#", "#/properties/x", [], ["null", "string"], {}]

    def value(depth):
        if not depth or rng.random() < 0.4:
            return rng.choice(leaves)
        return [value(depth - 1), schema(depth - 1)] if rng.random() < 0.3 else schema(depth - 1)

    def schema(depth):
        return {key: value(depth) for key in rng.sample(keys, rng.randint(1, 3))}

    for _ in range(150):
        parameters = schema(2) | {"properties": {"x": schema(3)}}
        for template in (CAPITALS, TYPESCRIPT, NEEDS_TYPES):
            try:
                served += prompt(template, parameters).startswith("f (Does.")
            except OptionError:
                continue
    assert served > 400
