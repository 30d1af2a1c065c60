"""The templates that some files give only by llama.cpp's name for them."""

import re

from forecheck.errors import ModelError

_GENERATION = "{%% if add_generation_prompt %%}{{ %r }}{%% endif %%}"


def _turns(opening: str, closing: str, start: str = "") -> str:
    """`opening` has `{}` for the role."""
    turn = f"{{{{ {opening!r}.replace('{{}}', m.role) + m.content + {closing!r} }}}}"
    return f"{start}{{% for m in messages %}}{turn}{{% endfor %}}" + _GENERATION % opening.format("assistant")


def _mistral(blank: str) -> str:
    """A tool's result has no role here, so it is passed over, and comes again as the user's text."""
    return (
        "{{ bos_token }}{% for m in messages %}"
        f"{{% if m.role == 'system' %}}[SYSTEM_PROMPT]{blank}{{{{ m.content }}}}[/SYSTEM_PROMPT]"
        f"{{% elif m.role == 'user' %}}[INST]{blank}{{{{ m.content }}}}[/INST]"
        f"{{% elif m.role == 'assistant' %}}{{{{ {blank!r} + m.content + eos_token }}}}{{% endif %}}{{% endfor %}}"
    )


_TEMPLATES = {
    "chatml": _turns("<|im_start|>{}\n", "<|im_end|>\n"),
    "llama3": _turns("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>", "{{ bos_token }}"),
    "mistral-v7": _mistral(" "),
    "mistral-v7-tekken": _mistral(""),
    "phi3": _turns("<|{}|>\n", "<|end|>\n"),
    "phi4": _turns("<|im_start|>{}<|im_sep|>", "<|im_end|>"),
}


def template_source(given: str) -> str:
    """Text with no Jinja in it could hold no message, so it can only be a name."""
    if re.search("{[{%]", given):
        return given
    if (source := _TEMPLATES.get(given.strip())) is None:
        raise ModelError(
            f"The chat template is only the name {given.strip()!r:.60}, and those known are {', '.join(_TEMPLATES)}. "
            "Supply a Jinja template with --chat-template, or chat_template in Python."
        )
    return source
