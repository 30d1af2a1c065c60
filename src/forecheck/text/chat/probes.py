"""A made-up exchange, to see what a template does with each part."""

from collections.abc import Mapping, Sequence
from typing import Any

from forecheck.errors import PromptError
from forecheck.text.chat.messages import Message
from forecheck.text.chat.template import ChatTemplate
from forecheck.text.structured.schemas import Json

# Single words, which no filter changes. The keys are in the order to which some templates sort them.
QUESTION, TEXT, THOUGHT, RESULT, SYSTEM = "probequestion", "probetext", "probethought", "proberesult", "probesystem"
NAMES, IDS, KEYS, VALUE = ("probetoola", "probetoolb"), ("probecala", "probecalb"), ("probea", "probeb"), "probevalue"

_PROPERTIES = {key: {"type": "string", "description": "A key."} for key in KEYS}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "A tool.", "parameters": _PARAMETERS}} for n in NAMES
]
ASKED = {"role": "user", "content": QUESTION}


def calling(*arguments: Mapping[str, Any] | str, **fields: Any) -> Message:
    """The assistant's message, with a call for each of `arguments`."""
    calls = [
        {"id": IDS[index], "type": "function", "function": {"name": NAMES[index], "arguments": own}}
        for index, own in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", **({"tool_calls": calls} if calls else {}), **fields}


def attempt(
    template: ChatTemplate,
    messages: Sequence[Message],
    tools: Sequence[Json] = (),
    variables: Json | None = None,
    opens_turn: bool = True,
) -> str:
    """Nothing, if the template refuses."""
    try:
        return template.render(messages, tools, variables or {}, opens_turn)
    except PromptError:
        return ""
