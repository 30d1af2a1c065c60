"""Schemas, tools, and small chat templates in the manner of Qwen and Llama 3."""

from tokenizers import AddedToken

from forecheck.text.structured.markup import TAGS
from support.models import byte_tokenizer

# Bounded throughout, so that a random model comes to its end.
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


def with_tags(kind, make=byte_tokenizer):
    """A tokenizer whose tags are "special" tokens, "added" ones, or "plain" text."""
    tokenizer = make()
    if kind != "plain":
        tokenizer.add_tokens([AddedToken(tag, normalized=False, special=kind == "special") for tag in TAGS])
    return tokenizer
