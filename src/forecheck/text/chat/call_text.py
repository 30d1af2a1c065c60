"""Keeps the text that an assistant wrote before its tool calls, for a template that prints only the calls.

The first call's name goes through the template with a marker, which shows where the calls begin in the prompt.
"""

import re
import secrets
from collections.abc import Callable

from forecheck.text.chat.messages import Message
from forecheck.text.structured.markup import Markup, pattern_of

# The message key that holds the text while the template runs. No template reads it.
SET_ASIDE_KEY = "forecheck_text_before_calls"
_MARKER = f"{secrets.randbits(128):040d}"


def set_aside(messages: list[Message]) -> list[Message]:
    return [
        each | {"content": "", SET_ASIDE_KEY: each["content"]} if "tool_calls" in each and each["content"] else each
        for each in messages
    ]


def render_with_text(render: Callable[[list[Message]], str], messages: list[Message], markup: Markup) -> str:
    """Renders, and inserts each text that was set aside before its calls. Omits it if the calls are not found."""
    texts = {index: each[SET_ASIDE_KEY] for index, each in enumerate(messages) if SET_ASIDE_KEY in each}
    if not texts:
        return render(messages)
    marked = [_with_marker(each, index) if index in texts else each for index, each in enumerate(messages)]
    *pieces, last = re.split(_MARKER + r"(\d{8})", render(marked))
    start, written = re.compile(pattern_of(markup.calls.prefixes[0]) + r"\Z"), []
    for piece, index in zip(pieces[::2], map(int, pieces[1::2]), strict=True):
        # The function's name may come again, as in the header of its result. Only the first gets the text.
        if index in texts and (found := start.search(piece)):
            piece = _append_text(piece[: found.start()], texts.pop(index), markup) + found[0]
        written.append(piece)
    return "".join(written) + last


def _with_marker(message: Message, index: int) -> Message:
    first, *rest = message["tool_calls"]
    function = first["function"] | {"name": f"{_MARKER}{index:08d}{first['function']['name']}"}
    return message | {"tool_calls": [first | {"function": function}, *rest]}


def _append_text(prompt: str, text: str, markup: Markup) -> str:
    """Appends `text` to the prompt, and repeats after it the whitespace that the template puts before calls."""
    whitespace = prompt[len(prompt.rstrip()) :]
    if not markup.text_openings:
        return prompt + text + whitespace
    opening = markup.text_openings[-1]  # In Harmony the last opens commentary, and the first a final answer.
    return (prompt.rstrip() if opening.startswith("<") else prompt) + opening + text + markup.text_closing + whitespace
