"""Schemas, tools, and small chat templates in the manner of Qwen and Llama 3."""

import json
import re

from tokenizers import AddedToken, Tokenizer

from forecheck.text.structured.markup import TAGS
from support.models import byte_tokenizer

# Every part of this schema is bounded, so that even a random model finishes its answer.
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "hello world": {"enum": ["hello", "hold", "<|end|>", "é🙂", None]},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
        "code": {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    },
    "required": ["name", "hello world", "points"],
    "additionalProperties": False,
    "$defs": {"point": {"anyOf": [{"type": "integer", "minimum": -5, "maximum": 40}, {"type": "boolean"}]}},
}


def tool(name, parameters=None, **more):
    return {
        "type": "function",
        "function": {"name": name, **({"parameters": parameters} if parameters else {}), **more},
    }


def named(name):
    return {"type": "function", "function": {"name": name}}


def terse(characters=" \t\r\n"):
    """A `logit_bias` for a random model, which would otherwise write all the whitespace that a grammar allows."""
    return {byte_tokenizer().encode(character, add_special_tokens=False).ids[0]: -12 for character in characters}


WEATHER = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 40}}, "required": ["city"]}
TOOLS = [tool("weather", WEATHER, description="The weather in a city, in °C."), tool("clock.now"), tool("note", SCHEMA)]
QUESTION = [{"role": "user", "content": "hello"}]

_TURN = "<|turn|>{{ m.role }}\n{{ m.content }}"
QWEN_STYLE = (
    "{% if tools %}<|turn|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}Use <tool_call>.<|end|>{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'tool' %}<|turn|>user\n<tool_response>\n{{ m.content }}\n</tool_response>{% else %}"
    "<|turn|>{{ m.role }}\n{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls %}<tool_call>\n"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}'
    "{% endif %}<|end|>{% endfor %}<|turn|>assistant\n{{ opening }}"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)
LLAMA_STYLE = (
    "{{ bos_token }}{% if tools is not none %}{{ tools | tojson(indent=4) }}{% endif %}{% for m in messages %}"
    "{% if 'tool_calls' in m %}{% if m.tool_calls | length != 1 %}{{ raise_exception('One call!') }}{% endif %}"
    "{% set f = m.tool_calls[0].function %}"
    '<|turn|>assistant\n{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
    "{% elif m.role == 'tool' %}<|turn|>ipython\n{{ m.content | tojson }}"
    "{% else %}" + _TURN + "{% endif %}<|end|>{% endfor %}<|turn|>assistant\n"
)


# Tokens that span the parts of a JSON text, as a real vocabulary's do. With them, two strings that differ only in
# what may follow them have different masks.
_SPANNING = [
    *(start + end for start in ('"', 'a"', '."') for end in (",", ":", "]", "}", '","', '":"', '": "', "],", "},")),
    *(
        '": ',
        '":1',
        '"}]',
        '"]}',
        '"}}',
        '"\n',
        '{"',
        '["',
        '[{"',
        ', "',
        ',"',
        ' "',
        "},",
        "],",
        "}}",
        "]]",
        "}]",
        "1,",
    ),
    *("1]", "1}", "12", "true", "null", "name", "person", "city", "\n}", "\n  ", "\n\n", "ab", "é"),
]

_STRINGS = {"type": "array", "items": {"type": "string"}}
_RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "person": {"type": "string"}},
    "additionalProperties": False,
}
_LIST_OR_MAP = {"anyOf": [_STRINGS, {"type": "object", "additionalProperties": {"type": "integer"}}]}
# In most of these schemas, branches that look alike to a lexer go on differently. A list repeats that choice.
BRANCHING_SCHEMAS = [
    _RECORD,
    _LIST_OR_MAP,
    {"type": "array", "items": _RECORD, "minItems": 9},
    {"type": "array", "items": _LIST_OR_MAP, "minItems": 9},
    {"type": "array", "items": {"anyOf": [_LIST_OR_MAP, {"type": "string"}, {"type": "number"}]}},
    {"type": "object"},
    {"type": "integer", "minimum": 10, "maximum": 999},
    {"enum": ["hello world", "hello, name", ["ab", 12], {"name": None}]},
    SCHEMA,
]
BRANCHING_TOOLS = [tool("note", _RECORD), tool("name", {"properties": {"a": _STRINGS, "b": {}}}), tool("now")]


def json_tokenizer():
    """The tiny models' tokenizer, with more tokens after its own."""
    spell, parts = byte_tokenizer().pre_tokenizer, json.loads(byte_tokenizer().to_str())
    vocabulary, merges = parts["model"]["vocab"], parts["model"]["merges"]
    for text in _SPANNING:
        word = "".join(piece for piece, _ in spell.pre_tokenize_str(text))
        for end in range(2, len(word) + 1):
            if word[:end] not in vocabulary:
                vocabulary[word[:end]] = len(vocabulary)
                merges.append([word[: end - 1], word[end - 1]])
    return Tokenizer.from_str(json.dumps(parts))


def with_tags(kind, make=byte_tokenizer, template=""):
    """A tokenizer whose tags are "special" tokens, "added" ones, or "plain" text. A template adds its own."""
    tokenizer = make()
    if kind != "plain":
        own = [tag for tag in re.findall(r"<\|\w+\|>|\[/?[A-Z_]+\]", template) if tokenizer.token_to_id(tag) is None]
        tags = dict.fromkeys([*TAGS, *own])
        tokenizer.add_tokens([AddedToken(tag, normalized=False, special=kind == "special") for tag in tags])
    return tokenizer
