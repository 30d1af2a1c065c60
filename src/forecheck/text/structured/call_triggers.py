"""Where a tool call begins inside text or reasoning. The grammar and the parser both follow these rules."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from forecheck.text.structured.loose_format import loose_format, opening_tag, wrapping_tags
from forecheck.text.structured.markdown_code import outside_code
from forecheck.text.structured.markup import LLAMA, Markup, fixed_prefix

# What follows a tag that a sentence only mentions: punctuation, a space and a word, a closing tag, the next item
# of a list or a new paragraph. The pattern serves both Python and llguidance.
PROSE = r"(?:[^ \t\r\nA-Za-z0-9_<{\[]|(?: |\n\n)[^ \t\r\n<{\[]|\n?<\x2f|\n[-*>#])"
UNDECIDED = ("", " ", "<", "\n", "\n\n", "\n<")  # texts that are too short to tell whether `PROSE` matches


class CallTrigger(NamedTuple):
    """A `mark` begins a call if it stands outside code and no `PROSE` follows it."""

    mark: str
    rest: str  # the frame from the mark to the function's name
    # A call that lacks its opening tag needs more evidence: it begins a line, and one of these follows its mark.
    heads: tuple[str, ...] = ()

    def patterns_before(self, begins_line: bool, fence: str = "") -> list[str]:
        """The patterns that the text before the mark must all match. That text begins inside `fence`, if given."""
        return [outside_code(fence)] + [rf"(?:(?s:.*)\n){'?' * begins_line}[ \t]*"] * bool(self.heads)

    def may_follow(self, text: str, begins_line: bool) -> bool:
        return all(re.fullmatch(pattern, text) for pattern in self.patterns_before(begins_line))


def triggers_in_text(markup: Markup, names: Iterable[str]) -> list[CallTrigger]:
    """The triggers of a call inside text. There are none in Llama's format or with channels."""
    form = markup.calls
    if form == LLAMA or markup.text_openings:
        return []
    pairs = zip(map(opening_tag, form.prefixes), loose_format(form).prefixes, strict=True)
    found = [CallTrigger(tag, first.removeprefix(tag)) for tag, first in pairs]
    if wrapper := wrapping_tags(form):
        heads = tuple(name + fixed_prefix(loose_format(form).name_suffixes[0]) for name in names)
        found.append(CallTrigger(form.prefixes[0].removeprefix(wrapper[0]).lstrip(), "", heads))
    return found


def triggers_in_thought(markup: Markup) -> list[CallTrigger]:
    """The triggers inside reasoning, which may well discuss a tag, so only the template's exact prefix counts."""
    prefixes = markup.calls.prefixes if triggers_in_text(markup, ()) else ()
    return [CallTrigger(mark := fixed_prefix(first), first.removeprefix(mark)) for first in prefixes]
