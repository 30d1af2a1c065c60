"""Made-up messages and tools, which are rendered to find out what a template does with each part."""

from collections.abc import Mapping, Sequence
from typing import Any

from forecheck.errors import PromptError
from forecheck.text.chat.messages import Message
from forecheck.text.chat.template import ChatTemplate
from forecheck.text.structured.keywords import Json

# Each probe is a single word, which no Jinja filter changes. KEYS is sorted, since some templates sort keys.
QUESTION, TEXT, THOUGHT, RESULT, SYSTEM = "probequestion", "probetext", "probethought", "proberesult", "probesystem"
NAMES, IDS, KEYS, VALUE = ("probetoola", "probetoolb"), ("probecala", "probecalb"), ("probea", "probeb"), "probevalue"

_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in KEYS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "A tool.", "parameters": _PARAMETERS}} for n in NAMES
]
USER_TURN = {"role": "user", "content": QUESTION}


def assistant_turn(*arguments: Mapping[str, Any] | str, **fields: Any) -> Message:
    calls = [
        {"id": IDS[index], "type": "function", "function": {"name": NAMES[index], "arguments": given}}
        for index, given in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", **({"tool_calls": calls} if calls else {}), **fields}


def try_render(
    template: ChatTemplate,
    messages: Sequence[Message],
    tools: Sequence[Json] = (),
    variables: Json | None = None,
    add_generation_prompt: bool = True,
) -> str:
    """Renders the messages, or returns "" if the template refuses them."""
    try:
        return template.render(messages, tools, variables or {}, add_generation_prompt)
    except PromptError:
        return ""
