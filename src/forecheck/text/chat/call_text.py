"""Writes an assistant's text before its calls, as the model wrote it, for a template that prints only the calls.

The first call's name goes through the template with a marker, which shows where the calls begin in the prompt.
"""

import re
import secrets
from collections.abc import Callable

from forecheck.text.chat.messages import Message
from forecheck.text.structured.markup import Markup, pattern_of

# The key under which a message keeps such text away from the template.
SET_ASIDE = "forecheck_text_before_calls"
_MARKER = f"{secrets.randbits(128):040d}"


def set_aside(messages: list[Message]) -> list[Message]:
    return [
        each | {"content": "", SET_ASIDE: each["content"]} if "tool_calls" in each and each["content"] else each
        for each in messages
    ]


def render_with_text(render: Callable[[list[Message]], str], messages: list[Message], markup: Markup) -> str:
    """A text whose calls cannot be found in the prompt is left out."""
    texts = {index: each[SET_ASIDE] for index, each in enumerate(messages) if SET_ASIDE in each}
    if not texts:
        return render(messages)
    marked = [_marked(each, index) if index in texts else each for index, each in enumerate(messages)]
    *pieces, last = re.split(_MARKER + r"(\d{8})", render(marked))
    start, written = re.compile(pattern_of(markup.calls.firsts[0]) + r"\Z"), []
    for piece, index in zip(pieces[::2], map(int, pieces[1::2]), strict=True):
        # The name may come again, as in the header of its result.
        if index in texts and (found := start.search(piece)):
            piece = _followed_by(piece[: found.start()], texts.pop(index), markup) + found[0]
        written.append(piece)
    return "".join(written) + last


def _marked(message: Message, index: int) -> Message:
    first, *rest = message["tool_calls"]
    function = first["function"] | {"name": f"{_MARKER}{index:08d}{first['function']['name']}"}
    return message | {"tool_calls": [first | {"function": function}, *rest]}


def _followed_by(prompt: str, text: str, markup: Markup) -> str:
    """The blanks that the template puts before calls come after the text too."""
    blanks = prompt[len(prompt.rstrip()) :]
    if not markup.text_openings:
        return prompt + text + blanks
    opening = markup.text_openings[-1]  # In Harmony it is that of a remark, and the first is that of a final answer.
    return (prompt.rstrip() if opening.startswith("<") else prompt) + opening + text + markup.text_closing + blanks
