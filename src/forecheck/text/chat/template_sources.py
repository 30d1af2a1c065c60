"""Finds the Jinja source of a template that is given by llama.cpp's name for it, or inside a JSON file."""

import json
import re
from typing import Any

from forecheck.errors import ModelError
from forecheck.files import describe_json_error

_GENERATION_PROMPT = "{%% if add_generation_prompt %%}{{ %r }}{%% endif %%}"
_GO_ACTION = re.compile(r"\{\{-?\s*(?:\.[A-Z]|\$|(?:if|range|with)\s)")


def _turn_template(opening: str, closing: str, start: str = "") -> str:
    """Builds a template that wraps each message in `opening` and `closing`. `opening` has `{}` for the role."""
    turn = f"{{{{ {opening!r}.replace('{{}}', m.role) + m.content + {closing!r} }}}}"
    return f"{start}{{% for m in messages %}}{turn}{{% endfor %}}" + _GENERATION_PROMPT % opening.format("assistant")


def _mistral_template(space: str) -> str:
    """Builds Mistral's v7 template. It skips tool results, which a repair then turns into user messages."""
    return (
        "{{ bos_token }}{% for m in messages %}"
        f"{{% if m.role == 'system' %}}[SYSTEM_PROMPT]{space}{{{{ m.content }}}}[/SYSTEM_PROMPT]"
        f"{{% elif m.role == 'user' %}}[INST]{space}{{{{ m.content }}}}[/INST]"
        f"{{% elif m.role == 'assistant' %}}{{{{ {space!r} + m.content + eos_token }}}}{{% endif %}}{{% endfor %}}"
    )


_TEMPLATES = {
    "chatml": _turn_template("<|im_start|>{}\n", "<|im_end|>\n"),
    "llama3": _turn_template("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", "{{ bos_token }}"),
    "mistral-v7": _mistral_template(" "),
    "mistral-v7-tekken": _mistral_template(""),
    "phi3": _turn_template("<|{}|>\n", "<|end|>\n"),
    "phi4": _turn_template("<|im_start|>{}<|im_sep|>", "<|im_end|>"),
}


def template_source(given: str) -> str:
    """The Jinja source for a template, a template's name, or a tokenizer_config.json or chat_template.json."""
    given = _extract_from_json(given)
    if re.search("{[{%]", given):
        return given
    # Text with no Jinja in it could hold no message, so it can only be a name.
    if (source := _TEMPLATES.get(given.strip())) is None:
        raise ModelError(
            f"The chat template is only the name {given.strip()!r:.60}, and those known are {', '.join(_TEMPLATES)}. "
            "Supply a Jinja or Go template with --chat-template, or chat_template in Python."
        )
    return source


def is_go_source(source: str) -> bool:
    """Whether a template is in Go's language. Jinja cannot begin an expression with a dot, and loops with `{%`."""
    return "{%" not in source and bool(_GO_ACTION.search(source))


def _extract_from_json(given: str) -> str:
    """The template inside JSON. Any other text is returned as it is."""
    try:
        stored = json.loads(given)
    except json.JSONDecodeError as cause:
        # Broken JSON would pass for Jinja, and become part of every prompt.
        if re.search(r'"(chat_)?template"\s*:\s*(\[|".*{[{%])', given):
            raise ModelError(describe_json_error("The chat template's file", cause)) from None
        return given
    except (ValueError, RecursionError):
        return given
    found = stored.get("chat_template", stored.get("template")) if isinstance(stored, dict) else stored
    if isinstance(found, list):
        found = {str(each.get("name")): each.get("template") for each in found if isinstance(each, dict)}
    if found and isinstance(found, dict):
        found = _join_named(found)
    if not (found and isinstance(found, str)):
        raise ModelError(
            'The chat template is JSON with no "chat_template" in it. '
            "Many models keep theirs in chat_template.jinja, so pass that file."
        )
    return found


def _join_named(templates: dict[str, Any]) -> object:
    """Joins named templates into one. As in transformers, "tool_use" serves requests with tools, else "default"."""
    default, tool_use = templates.get("default"), templates.get("tool_use")
    if default is None and len(templates) == 1:
        return next(iter(templates.values()))
    if not isinstance(default, str):
        raise ModelError(
            f'The chat templates are named {", ".join(templates):.200}, and none is "default". '
            "Put the one that you want in a file of its own."
        )
    if not isinstance(tool_use, str):
        return default
    # Each must render as it would alone. Jinja drops a template's last line break and the one after a tag, and
    # without the + it would drop the spaces before a tag.
    with_tools, without = (source.removesuffix("\n") for source in (tool_use, default))
    return "{% if tools %}\n" + with_tools + "{%+ else %}\n" + without + "{%+ endif %}"
