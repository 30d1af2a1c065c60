"""Small chat templates. Each writes calls as one model family does, and refuses what that family refuses."""

_LISTING = "{% if tools %}<|turn|>system\n{{ tools | tojson }}<|end|>{% endif %}"
_OPENING = "{% if add_generation_prompt %}<|turn|>assistant\n{{ opening }}{% endif %}"

# Qwen3.5
XML = (
    _LISTING + "{% for m in messages %}"
    "{% if m.role not in ('user', 'assistant', 'tool') and not loop.first %}{{ raise_exception('Late') }}{% endif %}"
    "<|turn|>{{ m.role }}\n{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content | trim }}{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}<tool_call>\n"
    "<function={{ c.function.name }}>\n{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n"
    "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n{% endfor %}"
    "</function>\n</tool_call>{% endfor %}<|end|>{% endfor %}" + _OPENING
)
# Gemma 4, which prints each parameter's type in capitals.
GEMMA = (
    """{% macro show(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ '{' }}"""
    "{% for k, each in v | dictsort %}{{ k }}:{{ show(each) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for each in v %}{{ show(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% elif v is boolean %}{{ v | lower }}{% else %}{{ v }}{% endif %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }}"
    "{% for k, p in t.function.parameters.properties.items() %} {{ k }} {{ p.type.upper() }}{% endfor %}{% endfor %}"
    "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content and m.tool_calls %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ show(c.function.arguments) }}<tool_call|>"
    "{% endfor %}{{ m.content }}{{ '<|other_end|>' if m.tool_calls else '<|end|>' }}{% endfor %}" + _OPENING
)
# gpt-oss. The tiny models' `<|end|>` ends a turn, so `<|stop|>` stands for Harmony's.
HARMONY = (
    "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('Not both') }}{% endif %}"
    "{% if m.thinking or (m.tool_calls and m.content) %}"
    "<|turn|>assistant<|channel|>analysis<|message|>{{ m.thinking or m.content }}<|stop|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|turn|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|other_end|>"
    "{% else %}<|turn|>assistant<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% elif m.role != 'system' or loop.first %}<|turn|>{{ m.role }}<|message|>{{ m.content }}<|stop|>{% endif %}"
    "{% endfor %}{{ '<|turn|>assistant' if add_generation_prompt }}{# <|constrain|> #}"
)
_ALTERNATING = (
    "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
    "{% for m in rest if m.role != 'tool' and not m.tool_calls %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Alternate!') }}{% endif %}{% endfor %}"
)
# Ministral, which takes a thought only as a part.
MISTRAL = (
    _ALTERNATING + "{{ tools | tojson if tools }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '[THINK]' + p.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    "<|end|>{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
# Mistral Nemo, which shows the system message only while the user's is the last.
NEMO = (
    _ALTERNATING + "{% for m in rest %}{% if m.role == 'user' %}"
    "{{ tools | tojson if tools and m == rest | selectattr('role', 'eq', 'user') | list | last }}[INST]"
    "{{ messages[0].content + '\n\n' if loop.last and rest != messages }}{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('Nine!') }}{% endif %}"
    "{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]<|end|>"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }} {{ m.tool_call_id }}[/TOOL_RESULTS]"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
)
_TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}" + _OPENING
# Granite 3 and LFM2: both list the tools, and write no calls.
GRANITE = "{% if tools %}Answer with <|tool_call|> and a list. {{ tools | tojson }}{% endif %}" + _TURNS
PYTHONIC = "{{ 'List of tools: ' + tools | tojson if tools }}{# <|tool_call_start|><|tool_call_end|> #}" + _TURNS

ALL = {"xml": XML, "gemma": GEMMA, "harmony": HARMONY, "mistral": MISTRAL, "nemo": NEMO}
ALL |= {"granite": GRANITE, "pythonic": PYTHONIC}


def transformers_tokenizer(tokenizer, template, **named_tokens):
    """The reference for rendering a template. transformers is slow to import, so only its callers pay for that."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **named_tokens)
