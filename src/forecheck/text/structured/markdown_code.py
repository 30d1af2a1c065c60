"""Patterns for where code stands in Markdown, by CommonMark's rules for fenced blocks and inline code.

The patterns serve both Python and llguidance, so they have no lookahead. Each matches a text in one way only, or
Python would take exponential time to refuse one.
"""

import re

_INDENT, _REST = r"[ \t>]*", r"[^\n]*"
# Longer fences count as the longest of these.
_FENCES = ("```", "````", "`````", "~~~", "~~~~")


def _fence_line(fence: str) -> str:
    """The pattern of a line that opens a block. A later backtick on the line would make it inline code."""
    run = fence + (f"{fence[0]}*" if fence + fence[0] not in _FENCES else "")
    return _INDENT + run + (r"[^`\n]*" if fence[0] == "`" else rf"(?:[^~\n]{_REST})?")


def _block_body(fence: str) -> str:
    """The pattern of a block's lines, up to the end of its closing fence."""
    mark, run = fence[0], f"{fence}{fence[0]}*"
    short = rf"{mark}{{1,{len(fence) - 1}}}(?:[^{mark}\n]{_REST})?"
    followed = rf"{run}(?:[^{mark} \t\r\n]|[ \t\r]+[^ \t\r\n]){_REST}"
    return rf"(?:{_INDENT}(?:[^ \t>\n{mark}]{_REST}|{short}|{followed})?\n)*{_INDENT}{run}"


_LINE_END = r"[ \t\r]*\n"
_BLOCK = "|".join(rf"{_fence_line(fence)}\n{_block_body(fence)}" for fence in _FENCES)
_NO_FENCE = rf"[^ \t>\n`~]{_REST}|``?(?:[^`\n]{_REST})?|~~?(?:[^~\n]{_REST})?|````*[^`\n]+`{_REST}"
_WHOLE_LINES = rf"(?:{_INDENT}(?:{_NO_FENCE})?\n|(?:{_BLOCK}){_LINE_END})*"
_SPAN = r"`[^`\n]+`+|``[^`\n](?:[^`\n]|`[^`\n])*``+|````*[^`\n](?:[^`\n]|``?[^`\n])*````*"
# A call may follow a closing fence at once, since some formats put no line break before a call.
_OUTSIDE = rf"{_WHOLE_LINES}(?:(?:[^`\n]|(?:{_SPAN})[^`\n])*(?:{_SPAN})?|{_BLOCK})"


def outside_code(fence: str = "") -> str:
    """The pattern of a text that does not end inside code. With a `fence`, the text begins inside such a block."""
    return f"{_block_body(fence)}(?:{_LINE_END}{_OUTSIDE})?" if fence else _OUTSIDE


def open_fence(text: str) -> str:
    """The fence of the block that the text ends in, if any."""
    first_line = open_tail(text + "\n").partition("\n")[0]
    return next((fence for fence in _FENCES if re.fullmatch(_fence_line(fence), first_line)), "")


def open_tail(text: str) -> str:
    """The part of a text that decides whether what follows is code: its last line, after any open block's fence."""
    first, *others = re.sub(_WHOLE_LINES, "", text, count=1).split("\n")
    return "\n".join([first, *others[-1:]])
