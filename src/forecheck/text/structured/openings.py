"""Where a call begins inside text or a thought. The grammar and the parser both follow these rules."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from forecheck.text.structured.loose_format import loose_format, opening_tag, wrapping_tags
from forecheck.text.structured.markdown_code import outside_code
from forecheck.text.structured.markup import LLAMA, Markup, fixed_start

# What follows a tag that is the subject of a sentence: punctuation, a space and a word, a closing tag, the next item
# of a list or a new paragraph. It serves Python and llguidance.
PROSE = r"(?:[^ \t\r\nA-Za-z0-9_<{\[]|(?: |\n\n)[^ \t\r\n<{\[]|\n?<\x2f|\n[-*>#])"
UNDECIDED = ("", " ", "<", "\n", "\n\n", "\n<")  # the starts of `PROSE`


class Opening(NamedTuple):
    """A `mark` begins a call if it stands outside code and no `PROSE` follows it."""

    mark: str
    rest: str  # the frame from the mark to the function's name
    # A call that lacks its opening tag needs more evidence: it begins a line, and one of these follows its mark.
    heads: tuple[str, ...] = ()

    def before(self, begins_line: bool, fence: str = "") -> list[str]:
        """The patterns that the text before the mark must all match. That text begins inside any `fence`."""
        return [outside_code(fence)] + [rf"(?:(?s:.*)\n){'?' * begins_line}[ \t]*"] * bool(self.heads)

    def may_follow(self, text: str, begins_line: bool) -> bool:
        return all(re.fullmatch(pattern, text) for pattern in self.before(begins_line))


def openings_in_text(markup: Markup, names: Iterable[str]) -> list[Opening]:
    """There are none where a call can only begin an answer, as in Llama's format, or a part, as with channels."""
    form = markup.calls
    if form == LLAMA or markup.text_openings:
        return []
    pairs = zip(map(opening_tag, form.firsts), loose_format(form).firsts, strict=True)
    found = [Opening(tag, first.removeprefix(tag)) for tag, first in pairs]
    if wrapper := wrapping_tags(form):
        heads = tuple(name + fixed_start(loose_format(form).middles[0]) for name in names)
        found.append(Opening(form.firsts[0].removeprefix(wrapper[0]).lstrip(), "", heads))
    return found


def openings_in_thought(markup: Markup) -> list[Opening]:
    """A thought may well be about a tag, so there a call must begin just as the template writes it."""
    firsts = markup.calls.firsts if openings_in_text(markup, ()) else ()
    return [Opening(mark := fixed_start(first), first.removeprefix(mark)) for first in firsts]
